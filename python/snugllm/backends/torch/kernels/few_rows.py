# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Products of so few rows that they should wait on memory alone.

A program takes some outputs and all their inputs, so nothing is arranged before or summed after.
One launch serves all of an op's matrices, whatever their formats, or all choices of experts.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import launching, row_matmul, warp_matmul
from snugllm.backends.torch.kernels.launching import admit_next, await_previous, launch
from snugllm.backends.torch.ops.experts import Groups
from snugllm.backends.torch.storage.matrix import Matrix
from snugllm.backends.torch.storage.weights import Bank, Product
from snugllm.record import record

MOST_PRODUCTS = 3


@record
class Tiling:
    rows: int
    """1 is for `row_matmul`, and 8 for `warp_matmul`."""
    outputs: int
    num_warps: int
    depth: int = 1
    """How many passes ahead the weights are read."""


class _Part(NamedTuple):
    """A product. It begins as `Parts` does, and serves as that."""

    elements: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    offsets: Tensor | None
    multipliers: Tensor | None
    table: Tensor | None
    bias: Tensor | None
    x: Tensor
    num_outputs: int


class _Routing(NamedTuple):
    chosen: Tensor
    slots: Tensor
    top_k: int
    stride: int
    first: int
    num_held: int


def suits(x: Tensor, matrix: Matrix, num_outputs: int, num_rows: int) -> bool:
    """With more rows, cuBLAS or `tile_matmul` is as a rule quicker."""
    most_rows, step = (8, 32) if matrix.form.quantized else (1, 8)
    is_whole = matrix.num_inputs % step == 0 and num_outputs >= 8
    return num_rows <= most_rows and is_whole and x.element_size() == 2


def multiply(x: Tensor, products: Sequence[Product]) -> Tensor:
    """Their results, side by side. All are quantized, or none."""
    widths = [each.matrix.values.shape[0] for each in products]
    out = x.new_empty((x.shape[0], sum(widths)))
    _launch(out, x, products, widths)
    return out


def multiply_choices(x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
    """Has the signature of `experts.grouped_matmul`."""
    chosen = groups.chosen
    routing = (chosen, bank.slots, chosen.shape[1], chosen.stride(0), groups.first, groups.num_held)
    _launch(out, x, [bank], [out.shape[1]], _Routing(*routing))


@cache
def tiling_for(num_rows: int, num_outputs: int, num_inputs: int, quantized: bool) -> Tiling:
    if num_rows == 1:
        return Tiling(1, *row_matmul.shape_for(num_inputs, quantized))
    if num_outputs >= 6144:
        outputs, num_warps, depth = 32, 4, 1 if num_outputs >= 16384 else 2
    else:
        outputs, num_warps, depth = 16, 8, 2 if num_inputs > 4096 else 1
    # Each warp gets two passes or more.
    most_warps = launching.padded(num_inputs // 256 + 1) // 2 or 1
    return Tiling(8, outputs, min(num_warps, most_warps), depth)


def _launch(
    out: Tensor,
    x: Tensor,
    products: Sequence[Product],
    widths: Sequence[int],
    routing: _Routing | None = None,
) -> None:
    """With `routing`, each row of `out` is a run of its own."""
    if x.storage_offset() % 8 or not x.is_contiguous():
        x = x.new_empty(x.shape).copy_(x)
    num_runs, num_rows = (out.shape[0], 1) if routing else (1, out.shape[0])
    tiling = tiling_for(num_rows, out.shape[1], x.shape[1], products[0].matrix.form.quantized)
    described: list[object] = [None] * (2 * MOST_PRODUCTS)
    for at, (product, width) in enumerate(zip(products, widths, strict=True)):
        matrix = product.matrix
        own = x if matrix.order is None else x.index_select(1, matrix.order)
        described[2 * at : 2 * at + 2] = _Part(*matrix.parts, product.bias, own, width), matrix.form
    num_tiles = sum(launching.count_tiles(each, tiling.outputs) for each in widths)
    # CUDA's limit for a grid's second axis. Runs vary fastest, and so share weights in the cache.
    num_planes = launching.count_tiles(num_tiles, 65_535)
    launch(
        _few_rows, (num_runs, launching.count_tiles(num_tiles, num_planes), num_planes), out,
        *described, routing, num_rows, out.stride(0), out.shape[0] // x.shape[0], x.shape[1],
        tiling, num_warps=tiling.num_warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def _few_rows(
    out,
    first,
    FIRST: tl.constexpr,
    second,
    SECOND: tl.constexpr,
    third,
    THIRD: tl.constexpr,
    routing,
    num_rows,
    out_stride,
    SHARING: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    TILING: tl.constexpr,
    EARLY: tl.constexpr,
):
    admit_next(EARLY)
    run, tile = tl.program_id(0), tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    slot = tl.zeros((), tl.int64)
    if routing is not None:
        await_previous(EARLY)
        slot = _slot_of(routing, run)
        if slot < 0:
            return
    rest = (out + run * out_stride, tile * TILING.outputs)
    shared = (out_stride, num_rows, run // SHARING * NUM_INPUTS, slot)
    rest = _take_part(rest, shared, first, FIRST, NUM_INPUTS, TILING, EARLY)
    if SECOND is not None:
        rest = _take_part(rest, shared, second, SECOND, NUM_INPUTS, TILING, EARLY)
    if THIRD is not None:
        _take_part(rest, shared, third, THIRD, NUM_INPUTS, TILING, EARLY)


@triton.jit
def _take_part(
    rest,
    shared,
    part,
    FORM: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    TILING: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Computes the program's outputs if they lie in this part. `rest` is counted from its start."""
    out, first = rest
    out_stride, num_rows, x_start, slot = shared
    x, above, count = part.x + x_start, slot * part.num_outputs, part.num_outputs
    if (first >= 0) & (first < count):
        if TILING.rows == 1:
            outputs, totals = row_matmul.multiply(
                x, part, above, first, count, FORM, NUM_INPUTS, TILING, EARLY
            )
            rows = tl.zeros((1, 1), tl.int32)
        else:
            totals = warp_matmul.multiply(
                x, part, above, first, count, num_rows, FORM, NUM_INPUTS, TILING, EARLY
            )
            outputs = first + tl.arange(0, TILING.outputs)[:, None]
            rows = tl.arange(0, TILING.rows)[None, :]
        if part.bias is not None:
            totals += tl.load(part.bias + above + outputs, mask=outputs < count).to(tl.float32)
        real = (outputs < count) & (rows < num_rows)
        tl.store(out + rows * out_stride + outputs, totals.to(out.dtype.element_ty), mask=real)
    return out + count, first - tl.cdiv(count, TILING.outputs) * TILING.outputs


@triton.jit
def _slot_of(routing, choice):
    """Negative for an expert that lies elsewhere."""
    place = choice // routing.top_k * routing.stride + choice % routing.top_k
    expert = tl.load(routing.chosen + place).to(tl.int32) - routing.first
    is_held = (expert >= 0) & (expert < routing.num_held)
    return tl.load(routing.slots + expert, mask=is_held, other=-1).to(tl.int64)
