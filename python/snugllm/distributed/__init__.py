"""Tensor parallelism: one process for each rank, on this machine or on a Ray cluster.

The driver holds the scheduler and the media cache. It runs no rank and never imports torch, so a
rank that fails can always be stopped and named, whatever state its collectives are in.
"""

from __future__ import annotations

import gc
import importlib.util
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from snugllm.distributed.group import RankGroup
from snugllm.distributed.local import start_local
from snugllm.distributed.messages import Job
from snugllm.distributed.supervisor import Deadlines, Supervisor
from snugllm.errors import ConfigError, EngineError

if TYPE_CHECKING:
    from snugllm.config import EngineArgs, ModelConfig
    from snugllm.memory import MemoryPlan

__all__ = ["cleanup_dist_env_and_memory", "start_ranks"]


def cleanup_dist_env_and_memory() -> None:
    """vLLM's scripts call it after `del llm`. It closes the engines that only a cycle kept."""
    gc.collect()


def start_ranks(
    args: EngineArgs,
    config: ModelConfig,
    plan: MemoryPlan,
    on_failure: Callable[[EngineError], None] = lambda error: None,
) -> RankGroup:
    """A backend whose ranks have met, but hold no weights until `load`.

    `on_failure` is called once, from any thread, when the group can serve no more.
    """
    size, on_ray = args.tensor_parallel_size, args.distributed_executor_backend == "ray"
    if on_ray:
        _require("ray", 'distributed_executor_backend="ray"')
    elif size > 1:
        _require("torch", f"tensor_parallel_size={size}")
    if config.files.is_local:
        args = args.replace(model=os.path.abspath(os.path.expanduser(args.model)))
    deadlines = Deadlines.of(args.distributed_timeout_seconds)
    settings = [plan.backend_settings(rank) for rank in range(size)]
    if on_ray:
        from snugllm.distributed.ray_ranks import start_on_ray

        crew = start_on_ray(settings, deadlines.placement)
    else:
        crew = start_local(settings)
    group = RankGroup(Supervisor(crew, deadlines, on_failure))
    level = logging.getLogger("snugllm").getEffectiveLevel()
    sharing = not on_ray and os.environ.get("SNUGLLM_SHARED_MEMORY") != "0"
    try:
        group.join(
            Job(
                rank,
                args,
                plan.model(rank),
                settings[rank],
                link.address,
                deadlines.beat,
                level,
                sharing,
            )
            for rank, link in enumerate(crew.links)
        )
    except BaseException:
        group.close()
        raise
    return group


def _require(package: str, setting: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ConfigError(
            f"{setting} needs {package}, which is not installed. "
            f'Install it with pip install "snugllm[{package}]".'
        )
