"""The manifest of packed weights. docs/packing.md has the format.

Folders of every version up to `VERSION` must load for good.
"""

import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from snugllm._native import matrix_bytes
from snugllm.config.files import read_versioned_json
from snugllm.errors import ModelError
from snugllm.graph.model import Model
from snugllm.graph.weights import Extent, FloatType, WeightFormat, WeightSpec
from snugllm.record import record

VERSION = 1
CURE = "Copy the folder again, or write it anew with `snugllm pack` or `snugllm shard`."

_FORMAT = "snugllm-packed"


class Entry(NamedTuple):
    """One rank's part of one weight, or its column order."""

    extent: int
    start: int
    format: WeightFormat | None
    cut: list[Any]


def cut_of(spec: WeightSpec) -> list[Any]:
    """Its shape, and which rows and columns of its tensor it is."""
    rows = None if spec.rows is None else [[run.start, run.stop] for run in spec.rows]
    columns = None if spec.columns is None else [spec.columns.start, spec.columns.stop]
    return [list(spec.shape), rows, columns]


def order_name(spec: WeightSpec) -> str:
    return f"{spec.name}.order"


@record
class Rank:
    file_sizes: dict[str, int]
    extents: list[Extent]
    weights: dict[str, Entry]


@record
class Manifest:
    model: str
    """What it was made from."""
    dtype: FloatType
    quantization: str | None
    column_alignment: int | None
    expert_parallel: bool
    ranks: Sequence[Rank]

    def write(self, path: Path) -> None:
        used = (each.format for rank in self.ranks for each in rank.weights.values())
        formats = {form: index for index, form in enumerate(dict.fromkeys(filter(None, used)))}
        ranks = [
            {
                "file_sizes": rank.file_sizes,
                "extents": rank.extents,
                "weights": {
                    name: (each.extent, each.start, each.format and formats[each.format], each.cut)
                    for name, each in rank.weights.items()
                },
            }
            for rank in self.ranks
        ]
        content = {"format": _FORMAT, "version": VERSION, "tensor_parallel_size": len(ranks)}
        content |= vars(self) | {"formats": list(map(dataclasses.asdict, formats)), "ranks": ranks}
        text = json.dumps(content | {"crc32": _checksum(content)}, separators=(",", ":"))
        path.write_text(text + "\n", encoding="utf-8")

    def rank_for(self, model: Model, title: str) -> Rank:
        """The one whose cuts the model asks for."""
        cuts = {name: cut_of(spec) for name, spec in model.weights.items()}

        def mismatches(rank: Rank) -> list[str]:
            found = rank.weights
            return [
                name for name, cut in cuts.items() if name not in found or found[name].cut != cut
            ]

        wrong, nearest = min(
            ((mismatches(each), each) for each in self.ranks), key=lambda it: len(it[0])
        )
        if wrong:
            problem = "has another shape" if wrong[0] in nearest.weights else "is missing"
            raise ModelError(
                f"The weights in {title} do not suit these settings: {wrong[0]} {problem}. "
                "Open it with the hf_overrides, runner and speculative_config that it was packed "
                "with, or run `snugllm pack` on the original model with those that you need."
            )
        return nearest


def read_manifest(path: Path) -> Manifest:
    content = read_versioned_json(path, VERSION, "pack the original model again")
    try:
        if content.pop("crc32") != _checksum(content):
            raise ValueError("it fails its checksum")
        formats = list(map(_format, content["formats"]))
        ranks = [_rank(each, formats) for each in content["ranks"]]
        settings = {field.name: content[field.name] for field in dataclasses.fields(Manifest)}
        manifest = dataclasses.replace(Manifest(**settings), ranks=ranks)
        if content["format"] != _FORMAT or manifest.dtype not in get_args(FloatType) or not ranks:
            raise ValueError("its fields contradict each other")
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ModelError(f"{path} is damaged ({type(error).__name__}: {error}). {CURE}") from None
    return manifest


def _checksum(content: Mapping[str, Any]) -> int:
    """Of the values, however they were laid out."""
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def _format(fields: Mapping[str, Any]) -> WeightFormat:
    form = WeightFormat(**{**fields, "table": fields["table"] and tuple(fields["table"])})
    matrix_bytes(form, (1, 1))  # Refuses a format that it does not know.
    return form


def _rank(content: Mapping[str, Any], formats: Sequence[WeightFormat]) -> Rank:
    sizes = {name: int(size) for name, size in content["file_sizes"].items()}
    extents = [Extent(*each) for each in content["extents"]]
    weights = {
        name: Entry(extent, start, None if form is None else formats[form], cut)
        for name, (extent, start, form, cut) in content["weights"].items()
    }
    ends = list(sizes.values())
    if not all(0 <= each.offset <= ends[each.file] - each.num_bytes for each in extents):
        raise ValueError("an extent lies outside its file")
    if not all(0 <= each.start < extents[each.extent].num_bytes for each in weights.values()):
        raise ValueError("a weight lies outside its extent")
    return Rank(sizes, extents, weights)
