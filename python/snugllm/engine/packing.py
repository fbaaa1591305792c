"""Writes a complete model in the kernels' layout: one rank after another, with no backend."""

import json
import logging
import os
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np

from snugllm.backends.cpu.lowering import Lowered
from snugllm.config import EngineArgs, ModelConfig, load_model_config
from snugllm.config.sharded import PACKED, PROGRAMS
from snugllm.config.sizes import format_size, parse_size
from snugllm.errors import ConfigError
from snugllm.graph.model import Model, Shard
from snugllm.heap import resident_bytes
from snugllm.models import build_model
from snugllm.weights import find_source, open_weights
from snugllm.weights.packed.folder import copy_small_files, staged
from snugllm.weights.packed.manifest import Manifest
from snugllm.weights.packed.writer import MAX_FILE_BYTES, RankWriter, panels_from, vectors_from
from snugllm.weights.sources import STAGING_BYTES
from snugllm.weights.tied_head import untie_trained_head

logger = logging.getLogger(__name__)

PROGRAMS_VERSION = 1
"""Unlike the weights' format, that of the programs may change with any release."""
# Every encoder is saved, whatever the limits of the engine that saves it.
_MODALITIES = frozenset({"image", "video", "audio"})


def pack_model(
    args: EngineArgs,
    config: ModelConfig,
    path: str | os.PathLike[str],
    *,
    max_file_size: int | str | None = None,
    overwrite: bool = False,
    num_threads: int = 1,
    budget_bytes: int | None = None,
) -> None:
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
    needed_bytes = resident_bytes() + 3 * STAGING_BYTES
    if budget_bytes is not None and budget_bytes < needed_bytes:
        raise ConfigError(
            f"Packing takes {format_size(needed_bytes)}, and memory_budget is "
            f"{format_size(budget_bytes)}. Raise it, or leave it out."
        )
    with staged(target, overwrite) as folder:
        ranks = []
        for rank, model in enumerate(models):
            logger.info("Writing rank %d of %d.", rank, size)
            with (
                open_weights(model, config, args, num_threads, "Packing weights") as reader,
                closing(RankWriter(folder, rank, max_file_bytes, forgets=True)) as writer,
            ):
                writer.add_vectors(vectors_from(reader, model))
                writer.add_matrices(model, reader.formats, panels_from(reader))
                ranks.append(writer.finish())
        copy_small_files(folder, config, args)
        if size == 1:
            _write_programs(folder / PROGRAMS, build_model(config))
        manifest = Manifest(
            config.name, config.dtype, source.quantization, alignment, by_expert, ranks
        )
        manifest.write(folder / PACKED)
    num_bytes = sum(sum(rank.file_sizes.values()) for rank in ranks)
    logger.info("Wrote %s of weights to %s.", format_size(num_bytes), target)


def _file_limit(max_file_size: int | str | None) -> int:
    try:
        limit = MAX_FILE_BYTES if max_file_size is None else parse_size(max_file_size)
    except ValueError:
        limit = 0
    if limit <= 0:
        raise ConfigError(f"max_file_size is {max_file_size!r}. Give a size such as '2GiB'.")
    return limit


def _write_programs(path: Path, model: Model) -> None:
    """The text model, for a reader that has no model code. Weights are numbered as listed."""
    names: dict[bool, list[str]] = {False: [], True: []}
    ids = {}
    for name, spec in model.weights.items():
        ids[name] = len(listed := names[spec.role == "vector"])
        listed.append(name)
    programs = {
        name: {"inputs": [list(each.float_inputs), list(each.index_inputs)]}
        | json.loads(Lowered(each, ids).json)
        for name, each in (("decoder", model.decoder), ("head", model.head))
    }
    content = {
        "version": PROGRAMS_VERSION,
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "matrices": names[False],
        "vectors": names[True],
        "kv_groups": list(map(asdict, model.kv_groups)),
        "rotaries": {name: vars(each) for name, each in model.rotaries.items()},
    }
    text = json.dumps(content | programs, separators=(",", ":"), default=np.ndarray.tolist)
    path.write_text(text + "\n", encoding="utf-8")
