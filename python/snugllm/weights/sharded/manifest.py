"""The format of sharded state: its manifest, and how a weight is laid out in safetensors.

Such folders must load for good. docs/distributed.md has the format.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from snugllm._native import crc32, matrix_bytes
from snugllm.arrays import Array
from snugllm.config.files import read_versioned_json
from snugllm.errors import ModelError
from snugllm.graph.model import Model
from snugllm.graph.weights import FloatType, WeightFormat, WeightSpec
from snugllm.weights.tensor_file import NUMPY_TYPES

VERSION = 1
CURE = "Copy the folder again, or write it anew with `snugllm shard`."

_FORMAT = "snugllm-sharded-state"
_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint8": "U8"}


class SavedTensor(NamedTuple):
    """One of the safetensors tensors that hold a weight."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def value_bytes(self) -> int:
        return int(NUMPY_TYPES[self.dtype][-1])

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.value_bytes

    @property
    def num_bytes(self) -> int:
        return self.shape[0] * self.row_bytes


def parts_of(spec: WeightSpec, form: WeightFormat | None) -> dict[str, SavedTensor]:
    """By the suffix that each adds to the weight's name. A vector has no format."""
    if form is None:
        return {"values": SavedTensor("F32", spec.shape)}
    rows, columns = spec.shape
    layout = form.row_layout(columns).items()
    parts = {part: SavedTensor(_TYPES[dtype], (rows, width)) for part, (width, dtype) in layout}
    if form.reordered:
        parts["order"] = SavedTensor("I32", (columns,))
    return parts


def checksum(values: Array, so_far: int = 0) -> int:
    return crc32(values.reshape(-1).view(np.uint8), so_far)


def cut_of(spec: WeightSpec) -> dict[str, Any]:
    """Which part of which published tensor a weight is."""
    return {
        "source": spec.tensor,
        "shape": list(spec.shape),
        "rows": None if spec.rows is None else [[run.start, run.stop] for run in spec.rows],
        "columns": None if spec.columns is None else [spec.columns.start, spec.columns.stop],
    }


@dataclass(frozen=True)
class Entry:
    """One rank's part of one weight."""

    cut: Mapping[str, Any]
    format: WeightFormat | None
    file: str
    crc32: Mapping[str, int]
    """By part."""


@dataclass(frozen=True)
class Manifest:
    dtype: FloatType
    quantization: str | None
    column_alignment: int | None
    file_sizes: Mapping[str, int]
    """Of the safetensors files."""
    ranks: Sequence[Mapping[str, Entry]]

    def entries_for(self, model: Model, title: str) -> Mapping[str, Entry]:
        """Those of the rank whose cuts the model asks for."""
        cuts = {name: cut_of(spec) for name, spec in model.weights.items()}

        def mismatches(entries: Mapping[str, Entry]) -> list[str]:
            return [n for n, cut in cuts.items() if n not in entries or entries[n].cut != cut]

        nearest = min(self.ranks, key=lambda entries: len(mismatches(entries)))
        if wrong := mismatches(nearest):
            problem = "has another shape" if wrong[0] in nearest else "is missing"
            raise ModelError(
                f"The sharded state in {title} does not match its config.json: {wrong[0]} "
                f"{problem}. Remove any hf_overrides that change the model's sizes. {CURE}"
            )
        return nearest


def read_manifest(path: Path) -> Manifest:
    content = read_versioned_json(path, VERSION, "run `snugllm shard` on the original model")
    try:
        manifest = Manifest(
            dtype=content["dtype"],
            quantization=content["quantization"],
            column_alignment=content["column_alignment"],
            file_sizes={name: int(size) for name, size in content["file_sizes"].items()},
            ranks=[{n: _entry(each) for n, each in rank.items()} for rank in content["ranks"]],
        )
        alignment, ranks = manifest.column_alignment, manifest.ranks
        if not (
            (content["format"], content.get("version")) == (_FORMAT, VERSION)
            and manifest.dtype in get_args(FloatType)
            and (alignment is None or (isinstance(alignment, int) and alignment > 0))
            and len(ranks) == content["tensor_parallel_size"] > 0
            and all(e.file in manifest.file_sizes for rank in ranks for e in rank.values())
        ):
            raise ValueError("its fields contradict each other")
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ModelError(f"{path} is damaged ({type(error).__name__}: {error}). {CURE}") from None
    return manifest


def _entry(content: Mapping[str, Any]) -> Entry:
    is_matrix = len(content["cut"]["shape"]) == 2
    form = WeightFormat(**content["format"]) if is_matrix else None
    if form:
        matrix_bytes(form, content["cut"]["shape"])  # Refuses a format that it does not know.
    return Entry(content["cut"], form, content["file"], dict(content["crc32"]))
