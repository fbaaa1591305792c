"""The block types whose codes pick several weights at once: grids, and ternary digits.

Their weights take few values, so each can have a code of its own and lose nothing. The grids stand
in the `gguf` package, which expands the blocks; the codes are then read back from its floats.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from snugllm.arrays import Array, Floats
from snugllm.graph.weights import WeightFormat
from snugllm.weights.gguf.blocks import Layout, Parts, fields, half

_Scales = Callable[[Array], tuple[Floats, Array]]
"""From blocks to their scales and each subgroup's `n`. Its multiplier is `2 * n + 1`."""


def _floats(name: str, blocks: Array) -> Floats:
    import gguf

    floats: Floats = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    return floats


def _levels(floats: Floats, steps: Floats) -> Array:
    """Where a step is 0, any level serves."""
    return np.asarray(np.nan_to_num(np.rint(floats / steps), nan=0, posinf=0, neginf=0))


def _ternary(name: str, blocks: Array) -> Parts:
    """TQ2_0 can also hold twice its scale, and our two bits reach that only below 0."""
    scales = -half(blocks, blocks.shape[1] - 2)
    codes = _levels(_floats(name, blocks), scales) + 2
    return {"values": codes.clip(0, 3).astype(np.uint8), "scales": scales}


def _grid(name: str, table: tuple[int, ...], scales_of: _Scales, blocks: Array) -> Parts:
    scales, counts = scales_of(blocks)
    times = 2 * counts + np.uint8(1)
    floats = _floats(name, blocks).reshape(*times.shape, -1)
    codes = np.searchsorted(table, _levels(floats, (scales * times)[:, :, None])).clip(max=15)
    return {"values": codes.astype(np.uint8), "scales": scales, "multipliers": times}


def _in_last_bytes(count: int, unit: float) -> _Scales:
    return lambda blocks: (half(blocks, 0) * unit, fields(blocks[:, -count:], 4))


def _in_top_bits(first: int, step: int, mask: int, unit: float) -> _Scales:
    return lambda blocks: (half(blocks, 0) * unit, blocks[:, first::step] >> 4 & mask)


def _iq1_m(blocks: Array) -> tuple[Floats, Array]:
    """Each of the last four words has four counts, and then a quarter of the scale."""
    words = blocks[:, -8:].view("<u2")[:, :, None]
    places = np.arange(4, dtype="<u2")
    bits = np.bitwise_or.reduce(words[:, :, 0] >> 12 << 4 * places, axis=1, keepdims=True)
    counts = (words >> 3 * places & 7).astype(np.uint8).reshape(len(blocks), -1)
    return np.asarray(bits.view("<f2"), np.float32) * np.float32(1 / 8), counts


def _layout(name: str, sizes: tuple[int, ...], subgroup_size: int, scales_of: _Scales) -> Layout:
    levels = sorted({sign * size for size in sizes for sign in (-1, 1)})
    table = (*levels, *levels[-1:] * (16 - len(levels)))
    form = WeightFormat("table4", 256, subgroup_size=subgroup_size, table=table)
    return Layout(form, partial(_grid, name, table, scales_of))


_GRIDS: dict[str, tuple[tuple[int, ...], int, _Scales]] = {
    "IQ1_S": ((1, 7, 9), 32, _in_top_bits(35, 2, 7, 1 / 8)),
    "IQ1_M": ((1, 7, 9), 16, _iq1_m),
    "IQ2_XXS": ((8, 25, 43), 32, _in_top_bits(9, 8, 15, 1 / 8)),
    "IQ2_XS": ((8, 25, 43), 16, _in_last_bytes(8, 1 / 8)),
    "IQ2_S": ((8, 25, 43), 16, _in_last_bytes(8, 1 / 8)),
    "IQ3_XXS": ((*range(4, 53, 8), 62), 32, _in_top_bits(69, 4, 15, 1 / 4)),
    "IQ3_S": (tuple(range(1, 16, 2)), 32, _in_last_bytes(4, 1)),
}
WIDENED = {name: _layout(name, *grid) for name, grid in _GRIDS.items()} | {
    name: Layout(WeightFormat("int2", 256, "float16"), partial(_ternary, name))
    for name in ("TQ1_0", "TQ2_0")
}
