"""Writes sharded state: one rank after another, one slab at a time, with no backend."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from snugllm.arrays import Array
from snugllm.config import EngineArgs, ModelConfig, load_model_config
from snugllm.config.sharded import MANIFEST
from snugllm.config.sizes import format_size, parse_size
from snugllm.errors import ConfigError
from snugllm.graph.model import Model, Shard
from snugllm.graph.weights import WeightReader, WeightSpec
from snugllm.models import build_model
from snugllm.weights import find_source, open_weights
from snugllm.weights.sharded.folder import copy_small_files, shard_name, staged
from snugllm.weights.sharded.manifest import (
    Entry,
    Manifest,
    SavedTensor,
    checksum,
    cut_of,
    parts_of,
)
from snugllm.weights.tensor_file import NUMPY_TYPES
from snugllm.weights.tied_head import untie_trained_head

logger = logging.getLogger(__name__)

_MAX_FILE_BYTES = 5 << 30
# Every encoder is saved, whatever the limits of the engine that saves it.
_MODALITIES = frozenset({"image", "video", "audio"})
# More than a tensor's entry in a header takes beside its name, and than the header's own frame.
_ENTRY_BYTES = 128

_Layout = Mapping[str, Mapping[str, SavedTensor]]
"""The parts of some weights, by the weight's name."""


def save_sharded_state(
    args: EngineArgs,
    config: ModelConfig,
    path: str | os.PathLike[str],
    *,
    max_file_size: int | str | None = None,
    overwrite: bool = False,
    num_threads: int = 1,
) -> None:
    """A weight is never split over files, so one that exceeds `max_file_size` gets its own."""
    max_file_bytes = _file_limit(max_file_size)
    if not os.fspath(path):
        raise ConfigError("The output path is empty. Give a new folder for the sharded state.")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if (untied := untie_trained_head(args, config, build_model(config))) is not args:
        args, config = untied, load_model_config(untied)
    source = find_source(config, args)
    size, alignment = args.tensor_parallel_size, source.column_alignment
    dealt = args.enable_expert_parallel or source.expert_parallel
    models = [
        build_model(config, Shard(i, size, alignment, dealt), _MODALITIES) for i in range(size)
    ]
    with staged(target, overwrite) as folder:
        ranks = []
        for rank, model in enumerate(models):
            logger.info("Writing rank %d of %d.", rank, size)
            with open_weights(model, config, args, num_threads) as reader:
                ranks.append(_write_rank(folder, rank, model, reader, max_file_bytes))
        sizes = {each.name: each.stat().st_size for each in sorted(folder.iterdir())}
        copy_small_files(folder, config, args)
        manifest = Manifest(config.dtype, source.quantization, alignment, sizes, ranks, dealt)
        manifest.write(folder / MANIFEST)
    logger.info("Wrote %s of weights to %s.", format_size(sum(sizes.values())), target)


def _file_limit(max_file_size: int | str | None) -> int:
    try:
        limit = _MAX_FILE_BYTES if max_file_size is None else parse_size(max_file_size)
    except ValueError:
        limit = 0
    if limit <= 0:
        raise ConfigError(f"max_file_size is {max_file_size!r}. Give a size such as '2GiB'.")
    return limit


def _write_rank(
    folder: Path, rank: int, model: Model, reader: WeightReader, max_file_bytes: int
) -> dict[str, Entry]:
    formats, entries = reader.formats, {}
    layout = {name: parts_of(spec, formats.get(name)) for name, spec in model.weights.items()}
    for number, names in enumerate(_fill_files(layout, max_file_bytes)):
        file_name = shard_name(rank, number)
        header, offsets = _header({name: layout[name] for name in names})
        with open(folder / file_name, "wb") as file:
            file.write(header)
            for name in names:
                spec, parts = model.weights[name], layout[name]
                sums = dict.fromkeys(parts, 0)
                for part, first_row, rows in _pieces(spec, reader):
                    data = np.ascontiguousarray(rows, NUMPY_TYPES[parts[part].dtype])
                    file.seek(offsets[f"{name}.{part}"] + first_row * parts[part].row_bytes)
                    file.write(data.data)
                    sums[part] = checksum(data, sums[part])
                entries[name] = Entry(cut_of(spec), formats.get(name), file_name, sums)
    return entries


def _fill_files(layout: _Layout, max_file_bytes: int) -> Sequence[Sequence[str]]:
    files: list[list[str]] = []
    room = 0
    for name, parts in layout.items():
        size = sum(part.num_bytes + len(name) + _ENTRY_BYTES for part in parts.values())
        if size > room:
            files.append([])
            room = max_file_bytes - _ENTRY_BYTES
        files[-1].append(name)
        room -= size
    return files


def _header(layout: _Layout) -> tuple[bytes, dict[str, int]]:
    """A safetensors header, and where each tensor starts in the file.

    The library's own writer wants every tensor in memory at once.
    """
    tensors = {
        f"{name}.{key}": part for name, parts in layout.items() for key, part in parts.items()
    }
    entries, starts, end = {}, {}, 0
    # Wider types come first, so that every tensor is aligned without padding, which is forbidden.
    for name, part in sorted(tensors.items(), key=lambda item: -item[1].value_bytes):
        starts[name], end = end, end + part.num_bytes
        entries[name] = part._asdict() | {"data_offsets": (starts[name], end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


def _pieces(spec: WeightSpec, reader: WeightReader) -> Iterator[tuple[str, int, Array]]:
    """A part's name, a first row, and the rows from there. Each part comes from top to bottom."""
    if spec.role == "vector":
        yield "values", 0, reader.vector(spec)
        return
    form = reader.formats[spec.name]
    if form.reordered:
        order = reader.column_order(spec)
        yield "order", 0, np.arange(spec.shape[1]) if order is None else order
    for slab in reader.slabs(spec):
        for part, rows in slab.packed(form).items():
            yield part, slab.first_row, rows
