# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Rotates queries and keys by their positions, in place."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.kernels.launching import launch, take_turn

_HEADS = 8


def rope(heads: Tensor, table: Tensor) -> None:
    """Has the signature of `elementwise.rope`."""
    num_rows, num_heads, width = heads.shape
    launch(
        _rope, (num_rows, launching.count_tiles(num_heads, _HEADS)),
        heads, table, heads.stride(0), heads.stride(1), table.stride(0), num_heads, width // 2,
        launching.padded(width // 2), _HEADS, num_warps=2,
    )  # fmt: skip


@triton.jit
def _rope(
    x,
    table,
    row_stride,
    head_stride,
    table_stride,
    NUM_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    real = (heads < NUM_HEADS) & (dims < HALF)
    places = x + row * row_stride + heads * head_stride + dims
    angles = table + row * table_stride + dims
    cosines, sines = tl.load(angles, mask=dims < HALF), tl.load(angles + HALF, mask=dims < HALF)
    low = tl.load(places, mask=real).to(tl.float32)
    high = tl.load(places + HALF, mask=real).to(tl.float32)
    # A small tile is held by several warps at once, and all must read it before one writes.
    tl.debug_barrier()
    tl.store(places, (low * cosines - high * sines).to(x.dtype.element_ty), mask=real)
    tl.store(places + HALF, (high * cosines + low * sines).to(x.dtype.element_ty), mask=real)
