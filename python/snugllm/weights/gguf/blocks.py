"""Takes GGUF's quantized blocks apart into codes and scales. No weight is rounded again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from snugllm.arrays import Array, Floats, Ints
from snugllm.config.gguf.header import BlockType
from snugllm.graph.weights import CodeType, Slab, WeightFormat, WeightSpec, scale_values
from snugllm.weights import storage
from snugllm.weights.schemes.mxfp4 import MXFP4
from snugllm.weights.storage import StoredMatrix, TensorSpec

Parts = dict[str, Array]
"""The arrays of a `Slab`, with a row for each block."""

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Layout:
    form: WeightFormat
    take_apart: Callable[[Array], Parts]
    """From uint8 `[blocks, bytes]`."""


@dataclass(frozen=True)
class Blocks:
    """A `Storage` whose one tensor is each row's blocks, as bytes."""

    form: WeightFormat
    type: BlockType
    take_apart: Callable[[Array], Parts]

    def parts(self, spec: WeightSpec) -> dict[str, TensorSpec]:
        outputs, inputs = storage.whole_shape(spec)
        shape = (outputs, inputs // self.type.num_weights * self.type.num_bytes)
        return {"blocks": TensorSpec(spec.tensor, ("U8",), (shape,))}

    def slabs(self, matrix: StoredMatrix, rows: range, order: Ints | None) -> Iterator[Slab]:
        """Columns stay in the order in which they are stored."""
        tensor, width, size = matrix.tensors["blocks"], matrix.spec.shape[1], self.type.num_bytes
        kept = storage.kept_groups(matrix.spec, self.form)
        for batch in storage.row_batches(rows, width):
            data = tensor.read(batch, range(kept.start * size, kept.stop * size), matrix.staging)
            with np.errstate(all="ignore"):
                parts = self.take_apart(data.reshape(-1, size))
            parts = {name: each.reshape(len(batch), -1) for name, each in parts.items()}
            if not all(np.isfinite(parts.get(name, 0)).all() for name in ("scales", "offsets")):
                raise storage.bad_tensor(tensor, "holds scales that are not finite")
            yield Slab(batch.start, **parts)


def fields(data: Array, bits: int, run: int = 1) -> Array:
    """Splits bytes into codes: of each `run` of bytes, first all the lowest, then the next."""
    # Several bytes are shifted at once, and the mask keeps them apart.
    word = np.dtype(f"<u{min(run & -run, 8)}")
    words = np.ascontiguousarray(data).view(word).reshape(-1, run // word.itemsize)
    codes = np.empty((len(words), 8 // bits, words.shape[1]), word)
    for index in range(8 // bits):
        np.right_shift(words, word.type(index * bits), out=codes[:, index])
    codes &= word.type(int.from_bytes(bytes([(1 << bits) - 1]) * word.itemsize, "little"))
    return codes.view(np.uint8).reshape(len(data), -1)


def half(blocks: Array, start: int) -> Floats:
    return blocks[:, start : start + 2].view("<f2").astype(np.float32)


def _joined(low: Array, high: Array, low_bits: int) -> Array:
    """A multiplication, since numpy shifts single bytes far more slowly."""
    high *= np.uint8(1 << low_bits)
    low |= high
    return low


def _nibbles(blocks: Array) -> Parts:
    return {"values": fields(blocks[:, -16:], 4, 16), "scales": half(blocks, 0)}


def _fives(blocks: Array) -> Parts:
    parts, tops = _nibbles(blocks), np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little")
    return parts | {"values": _joined(parts["values"], tops, 4)}


def _with_offsets(take_apart: Callable[[Array], Parts]) -> Callable[[Array], Parts]:
    return lambda blocks: take_apart(blocks) | {"offsets": half(blocks, 2)}


def _q8_0(blocks: Array) -> Parts:
    return {"values": blocks[:, 2:] ^ np.uint8(128), "scales": half(blocks, 0)}


def _mxfp4(blocks: Array) -> Parts:
    return {"values": fields(blocks[:, 1:], 4, 16), "scales": scale_values(blocks[:, :1])}


def _q2_k(blocks: Array) -> Parts:
    return {
        "values": fields(blocks[:, 16:80], 2, 32),
        "scales": half(blocks, 80),
        "offsets": -half(blocks, 82),
        "multipliers": blocks[:, :16].copy(),
    }


def _q3_k(blocks: Array) -> Parts:
    times = _joined(fields(blocks[:, 96:104], 4, 8), fields(blocks[:, 104:108], 2, 4), 4)
    return {
        "values": _joined(fields(blocks[:, 32:96], 2, 32), fields(blocks[:, :32], 1, 32), 2),
        "scales": half(blocks, 108),
        "multipliers": times - np.uint8(32),
    }


def _q4_k(blocks: Array) -> Parts:
    """Its multipliers have 6 bits. The last four pairs borrow the top bits of the first four."""
    early, late = blocks[:, 4:12], fields(blocks[:, 12:16], 4, 4)
    times = np.stack((early & 63, _joined(late, early // 64, 4)), 1).reshape(-1, 2, 2, 4)
    return {
        "values": fields(blocks[:, -128:], 4, 32),
        "scales": half(blocks, 0),
        "offsets": -half(blocks, 2),
        "multipliers": times.swapaxes(2, 3).reshape(len(blocks), -1),
    }


def _q5_k(blocks: Array) -> Parts:
    parts = _q4_k(blocks)
    return parts | {"values": _joined(parts["values"], fields(blocks[:, 16:48], 1, 32), 4)}


def _q6_k(blocks: Array) -> Parts:
    return {
        "values": _joined(fields(blocks[:, :128], 4, 64), fields(blocks[:, 128:192], 2, 32), 4),
        "scales": half(blocks, 208),
        "multipliers": blocks[:, 192:208].copy(),
    }


def _iq4_xs(blocks: Array) -> Parts:
    times = _joined(fields(blocks[:, 4:8], 4), fields(blocks[:, 2:4], 2), 4)
    return {
        "values": fields(blocks[:, 8:], 4, 16),
        "scales": half(blocks, 0),
        "multipliers": times - np.uint8(32),
    }


def _flat(kind: CodeType, has_offsets: bool = False) -> WeightFormat:
    table = _NONLINEAR if kind == "table4" else None
    return WeightFormat(kind, 32, "float16", has_offsets=has_offsets, table=table)


def _nested(kind: CodeType, size: int, has_offsets: bool = False) -> WeightFormat:
    table = _NONLINEAR if kind == "table4" else None
    return WeightFormat(
        kind, 256, "float16", has_offsets=has_offsets, subgroup_size=size, table=table
    )


LAYOUTS = {
    "Q4_0": Layout(_flat("int4"), _nibbles),
    "Q4_1": Layout(_flat("int4", has_offsets=True), _with_offsets(_nibbles)),
    "Q5_0": Layout(_flat("int5"), _fives),
    "Q5_1": Layout(_flat("int5", has_offsets=True), _with_offsets(_fives)),
    "Q8_0": Layout(_flat("int8"), _q8_0),
    "Q2_K": Layout(_nested("int2", 16, has_offsets=True), _q2_k),
    "Q3_K": Layout(_nested("int3", 16), _q3_k),
    "Q4_K": Layout(_nested("int4", 32, has_offsets=True), _q4_k),
    "Q5_K": Layout(_nested("int5", 32, has_offsets=True), _q5_k),
    "Q6_K": Layout(_nested("int6", 16), _q6_k),
    "IQ4_NL": Layout(_flat("table4"), _nibbles),
    "IQ4_XS": Layout(_nested("table4", 32), _iq4_xs),
    "MXFP4": Layout(MXFP4, _mxfp4),
}
