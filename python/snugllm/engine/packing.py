"""Writes a complete model in the kernels' layout: one rank after another, with no backend."""

import logging
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugllm.config import EngineArgs, ModelConfig, load_model_config
from snugllm.config.sharded import PACKED
from snugllm.config.sizes import format_size, parse_size
from snugllm.engine.programs import describe_text, write_programs
from snugllm.errors import ConfigError, ModelError, RequestError
from snugllm.graph.model import Shard
from snugllm.heap import trim_heap
from snugllm.memory.memory_plan import MemoryPlan
from snugllm.memory.pricing.tokenizer import reserve_for_tokenizer
from snugllm.models import build_model
from snugllm.text.chat_template import read_template
from snugllm.text.tokenizer import load_tokenizer
from snugllm.weights import find_source, open_weights
from snugllm.weights.packed.folder import copy_small_files, staged
from snugllm.weights.packed.manifest import Manifest
from snugllm.weights.packed.writer import MAX_FILE_BYTES, RankWriter, panels_from, vectors_from
from snugllm.weights.sources import STAGING_BYTES
from snugllm.weights.tied_head import untie_trained_head

logger = logging.getLogger(__name__)

# Every encoder is saved, whatever the limits of the engine that saves it.
_MODALITIES = frozenset({"image", "video", "audio"})
_COMMITTED_ON_USE = ("weights_bytes", "kv_cache_bytes", "activation_bytes")


def pack_model(
    args: EngineArgs,
    config: ModelConfig,
    path: str | os.PathLike[str],
    *,
    max_file_size: int | str | None = None,
    overwrite: bool = False,
    num_threads: int = 1,
    held_bytes: int | None = None,
    before_ending: Callable[[], None] = lambda: None,
) -> None:
    """With the `held_bytes` that are in use already, it keeps to the arguments' memory budget."""
    max_file_bytes = _file_limit(max_file_size)
    if not os.fspath(path):
        raise ConfigError("The output path is empty. Give a new folder for the packed model.")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if (untied := untie_trained_head(args, config, build_model(config))) is not args:
        args, config = untied, load_model_config(untied)
    source, size = find_source(config, args), args.tensor_parallel_size
    alignment, by_expert = (
        source.column_alignment,
        args.enable_expert_parallel or source.expert_parallel,
    )
    shards = [Shard(rank, size, alignment, by_expert) for rank in range(size)]
    models = [build_model(config, shard, _MODALITIES) for shard in shards]
    # Beside the staging buffer are the manifest, and the hub's client.
    reserve = reserve_for_tokenizer(args, config, models[0].vocab_size)
    has_programs = size == 1 and config.continues_text
    parsing_bytes = STAGING_BYTES + reserve.loading_bytes * has_programs
    if held_bytes is not None and args.memory_budget is not None:
        _require_room(held_bytes, max(3 * STAGING_BYTES, parsing_bytes), args.memory_budget)
    template = None if args.chat_template is None else read_template(args.chat_template)
    with staged(target, overwrite) as folder:
        ranks, text = [], _describe_text(folder, config, args) if has_programs else None
        trim_heap()
        for rank, model in enumerate(models):
            logger.info("Writing rank %d of %d.", rank, size)
            with (
                open_weights(model, config, args, num_threads, "Packing weights") as reader,
                closing(RankWriter(folder, rank, max_file_bytes, forgets=True)) as writer,
            ):
                writer.add_vectors(vectors_from(reader, model))
                writer.add_matrices(model, reader.formats, panels_from(reader))
                ranks.append(writer.finish())
        copy_small_files(folder, config, args, template)
        for name in config.pooling.files if config.pooling else ():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(config.files.fetch([name])[0], folder / name)
        if text:
            model = build_model(replace(config, predicts_ahead=False))
            write_programs(folder, config, model, ranks[0], text, reserve)
        manifest = Manifest(
            config.name, config.dtype, source.quantization, alignment, by_expert, ranks
        )
        manifest.write(folder / PACKED)
        before_ending()
    num_bytes = sum(sum(rank.file_sizes.values()) for rank in ranks)
    logger.info("Wrote %s of weights to %s.", format_size(num_bytes), target)


def bytes_in_use(plan: MemoryPlan, usage: Mapping[str, int]) -> int | None:
    """The RAM that counts against a running engine's limit, by its `memory_usage`."""
    if plan.device != "cpu":
        return None
    # Experts that borrow make the weights' part negative.
    idle: int = sum(getattr(plan, name) - usage[name] for name in _COMMITTED_ON_USE)
    return plan.needed_bytes - idle - plan.loading_bytes


def _require_room(held_bytes: int, needed_bytes: int, budget_bytes: int) -> None:
    if held_bytes + needed_bytes > budget_bytes:
        raise ConfigError(
            f"Packing takes {format_size(needed_bytes)} beside the {format_size(held_bytes)} in "
            f"use, and memory_budget is {format_size(budget_bytes)}. Raise it, or leave it out. "
            "In Python, an engine can also sleep() while it is saved."
        )


def _file_limit(max_file_size: int | str | None) -> int:
    try:
        limit = MAX_FILE_BYTES if max_file_size is None else parse_size(max_file_size)
    except ValueError:
        limit = 0
    if limit <= 0:
        raise ConfigError(f"max_file_size is {max_file_size!r}. Give a size such as '2GiB'.")
    return limit


def _describe_text(folder: Path, config: ModelConfig, args: EngineArgs) -> dict[str, Any]:
    """It comes first, so that the tokenizer's memory is free again for the weights."""
    try:
        tokenizer = None if args.skip_tokenizer_init else load_tokenizer(args, config)
        return describe_text(folder, config, tokenizer)
    except (ModelError, RequestError) as error:
        logger.warning("Rust programs must give this model token ids: %s", error)
        return describe_text(folder, config, None)
