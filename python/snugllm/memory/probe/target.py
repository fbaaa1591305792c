"""Chooses the device and the backend, and finds how much memory a plan may use there."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Literal

from snugllm.config import EngineArgs
from snugllm.config.sizes import format_size
from snugllm.errors import ConfigError
from snugllm.memory.estimate import Estimate
from snugllm.memory.probe.machine import Machine
from snugllm.record import record

if TYPE_CHECKING:
    from snugllm.backends.torch.probe import Gpu

# Part of a plan is estimated, and a desktop or another process may grow meanwhile.
_LEAST_GPU_SLACK_BYTES, _GPU_SLACK_SHARE = 256 << 20, 0.03
_GPU_UTILIZATION = 0.92


@record
class Site:
    """The machine that a plan is made on."""

    machine: Machine
    starting: bool
    """Whether an engine will start here. If not, a budget may describe another machine."""
    _probed: dict[int, Sequence[Gpu]] = field(default_factory=dict, compare=False)

    def gpus(self, count: int) -> Sequence[Gpu]:
        """The first `count` visible GPUs, or as many as there are."""
        if max(self._probed, default=0) < count:
            from snugllm.backends.torch.probe import probe_gpus

            self._probed[count] = probe_gpus(count)
        return self._probed[max(self._probed)][:count]


@record
class Target:
    device: str
    backend: Literal["native", "torch"]
    limit_bytes: int
    limit_source: str
    """Where the limit comes from, as a phrase."""
    budget_bytes: int | None
    """What the user allowed, if anything."""
    available_bytes: int | None
    """What the device has free. None in a plan for another machine."""
    pooled: bool
    """Whether the limit covers all ranks together, as it does for local ranks on a CPU."""
    host_limit_bytes: int | None = None
    """Beside a GPU: the RAM that is available to all ranks."""
    context_bytes: int | None = None
    """A CUDA context, where there was a GPU to measure one on."""
    notes: tuple[str, ...] = ()

    @property
    def on_cuda(self) -> bool:
        return self.device != "cpu"

    def needed_bytes(self, ranks: Sequence[Estimate]) -> int:
        """The figure that the limit applies to."""
        peaks = [rank.peak_bytes for rank in ranks]
        return sum(peaks) if self.pooled else max(peaks)

    def spare_host_bytes(self, ranks: Sequence[Estimate]) -> float:
        if not self.on_cuda:
            return self.limit_bytes - self.needed_bytes(ranks)
        if self.host_limit_bytes is None:
            return float("inf")
        return self.host_limit_bytes - sum(rank.host_bytes for rank in ranks)

    def holds(self, ranks: Sequence[Estimate], host_margin: int = 0) -> bool:
        within = self.needed_bytes(ranks) <= self.limit_bytes
        return within and self.spare_host_bytes(ranks) >= host_margin


def count_local_ranks(args: EngineArgs) -> int:
    """How many ranks share this machine. Ray may give each its own."""
    return 1 if args.distributed_executor_backend == "ray" else args.tensor_parallel_size


def choose_target(args: EngineArgs, site: Site) -> Target:
    if args.device == "cpu" or args.backend == "native":
        return _cpu_target(args, site)
    elsewhere = args.device != "auto" and not site.starting and not args.gpu_memory_utilization
    if elsewhere and args.memory_budget:
        return _distant_gpu(args.device, args.memory_budget)
    first = int(args.device.partition(":")[2] or 0)
    gpus = site.gpus(first + args.tensor_parallel_size)
    if args.device == "auto" and not gpus:
        return _cpu_target(args, site)
    return _cuda_target(args, site, first, gpus)


def _cpu_target(args: EngineArgs, site: Site) -> Target:
    machine = site.machine
    free = "what the cgroup limit leaves" if machine.in_cgroup else "the available RAM"
    budget, source = _budget(args, machine.total_bytes)
    available: int | None = machine.available_bytes
    limit, notes = budget or machine.available_bytes, []
    if budget is not None and budget > machine.available_bytes:
        excess = f"{source} allows {format_size(budget)}, which is more than {free}"
        notes.append(f"{excess} here ({format_size(machine.available_bytes)}).")
        if site.starting or args.memory_budget is None:
            limit = machine.available_bytes
        else:
            available = None
    if args.cpu_offload_gb:
        notes.append("cpu_offload_gb has no effect on a CPU.")
    if args.backend != "torch" and (args.enforce_eager or args.compilation_config):
        notes.append("enforce_eager and compilation_config have no effect on the native backend.")
    if args.backend == "torch":
        notes += _check_torch(site, 'backend="torch"', "leave backend unset")
    return Target(
        device="cpu",
        backend="torch" if args.backend == "torch" else "native",
        limit_bytes=limit,
        limit_source=source if limit == budget else free,
        budget_bytes=budget,
        available_bytes=available,
        pooled=count_local_ranks(args) > 1,
        notes=tuple(notes),
    )


def _cuda_target(args: EngineArgs, site: Site, first: int, visible: Sequence[Gpu]) -> Target:
    gpus = visible[first:]
    on_ray = args.distributed_executor_backend == "ray"
    if on_ray and not gpus and args.memory_budget:
        return _distant_gpu(args.device, args.memory_budget)
    if len(gpus) < count_local_ranks(args):
        raise ConfigError(_explain_missing_gpus(args, site, first, len(visible)))
    notes = _check_torch(site, "Running on this machine's NVIDIA GPU", 'set device="cpu"')
    total, free = min(gpu.total_bytes for gpu in gpus), min(gpu.free_bytes for gpu in gpus)
    usable = max(0, free - max(_LEAST_GPU_SLACK_BYTES, int(_GPU_SLACK_SHARE * free)))
    allowed, source = _budget(args, total)
    sized = args.kv_cache_memory_bytes or args.num_gpu_blocks_override
    limit = allowed or (free if sized else int(_GPU_UTILIZATION * total))
    if allowed is None:
        source = f"{_GPU_UTILIZATION:.0%} of {gpus[0].name}"
    elif allowed > free:
        notes.append(
            f"{source} allows {format_size(allowed)}, but only {format_size(free)} of the GPU's "
            f"{format_size(total)} is free."
        )
    return Target(
        device="cuda" if args.device == "auto" else args.device,
        backend="torch",
        limit_bytes=min(limit, usable),
        limit_source=source if limit < usable else f"the free memory of {gpus[0].name}, less slack",
        budget_bytes=allowed,
        available_bytes=free,
        pooled=False,
        host_limit_bytes=None if on_ray else site.machine.available_bytes,
        context_bytes=max(gpu.context_bytes for gpu in gpus),
        notes=tuple(notes),
    )


def _distant_gpu(device: str, budget: int) -> Target:
    """One that we cannot ask, and know only by its budget."""
    return Target(device, "torch", budget, "memory_budget", budget, None, pooled=False)


def _budget(args: EngineArgs, total_bytes: int) -> tuple[int | None, str]:
    """The smaller of the two ways to give one, and its name."""
    share = args.gpu_memory_utilization
    if share and (args.memory_budget is None or share * total_bytes < args.memory_budget):
        return int(share * total_bytes), f"{share * 100:g}% of {format_size(total_bytes)}"
    return args.memory_budget, "memory_budget"


def _check_torch(site: Site, subject: str, other_cure: str) -> list[str]:
    """An engine cannot start without torch, but a plan can be made."""
    if importlib.util.find_spec("torch") is not None:
        return []
    message = (
        f"{subject} needs torch, which is not installed. Install it with "
        f'pip install "snugllm[torch]", or {other_cure}.'
    )
    if site.starting:
        raise ConfigError(message)
    return [message]


def _explain_missing_gpus(args: EngineArgs, site: Site, first: int, num_visible: int) -> str:
    cure = "lower tensor_parallel_size" if num_visible > first else 'set device="cpu"'
    if not site.starting or args.distributed_executor_backend == "ray":
        cure = "to plan for another machine, give each GPU's memory as memory_budget alone"
    return (
        f"device={args.device!r} with tensor_parallel_size={args.tensor_parallel_size} needs "
        f"{first + count_local_ranks(args)} NVIDIA GPU(s), but {num_visible} can be seen. Check "
        f"the driver and CUDA_VISIBLE_DEVICES; or {cure}."
    )
