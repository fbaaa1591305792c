# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""`x @ weight.T` for several rows, on the tensor cores.

Quantized weights go from memory to registers and are expanded there, each lane's from a chunk of
its own. The tensor cores expect a lane's inputs to interleave with its neighbours', so `arrange`
first puts the columns of `x` in the order that makes up for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.footprint import SPLIT_BYTES
from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.kernels.launching import admit_next, await_previous, launch, take_turn
from snugllm.backends.torch.kernels.unpacking import expand_for_tile, fetch, read_table, unit_of
from snugllm.backends.torch.storage.weights import Product

INPUTS = tl.constexpr(128)
"""Of a tile: a chunk for each of the four lanes that share an output."""
_MOST_SPLITS = 8


class Tiling(NamedTuple):
    rows: int
    outputs: int
    num_warps: int
    num_programs: int
    """That fill a large GPU. Where the outputs make fewer, the inputs are split too."""
    num_stages: int = 3


def tiling_for(num_rows: int, x: Tensor) -> Tiling:
    if num_rows <= 16 or x.dtype == torch.float32:
        return Tiling(16, 64, 4, 512)
    if num_rows <= 32:
        # On the others, Triton would put two of 8 warps on each weight.
        return Tiling(32, 128, 8 if launching.is_hopper(x.device) else 4, 256)
    if num_rows <= 64:
        return Tiling(64, 128, 4, 256)
    if not launching.is_hopper(x.device):
        # The others may have only 99 KiB of shared memory.
        return Tiling(128, 128, 8, 128, 2)
    is_wasteful = num_rows <= 640 and 0 < num_rows % 256 <= 128
    return Tiling(128 if is_wasteful else 256, 128, 8, 128)


def arrange(x: Tensor, order: Tensor | None = None) -> Tensor:
    """The columns in the order of a tile's weights, with zeros up to a whole tile."""
    num_rows, width = x.shape
    padded = launching.count_tiles(width, INPUTS.value) * INPUTS.value
    out = x.new_empty((num_rows, padded))
    launch(
        _arrange, (num_rows, launching.count_tiles(padded, 1024)),
        out, x, order, x.stride(0), width, padded, 1024,
    )  # fmt: skip
    return out


def multiply_tiles(x: Tensor, products: Sequence[Product]) -> Tensor:
    """The results of quantized matrices, side by side."""
    widths = [each.matrix.values.shape[0] for each in products]
    num_rows, width = x.shape[0], sum(widths)
    tiling = tiling_for(num_rows, x)
    row_tiles = launching.count_tiles(num_rows, tiling.rows)
    wanted = tiling.num_programs // (row_tiles * launching.count_tiles(max(widths), tiling.outputs))
    room = SPLIT_BYTES // (4 * num_rows * width)
    num_splits = max(1, min(wanted, room, _MOST_SPLITS, x.shape[1] // (2 * INPUTS.value)))
    out = x.new_empty((num_rows, width))
    shares = x.new_empty(
        (num_splits, num_rows if num_splits > 1 else 0, width), dtype=torch.float32
    )
    arranged, order, start = None, None, 0
    for product, num_outputs in zip(products, widths, strict=True):
        matrix = product.matrix
        if arranged is None or matrix.order is not order:
            del arranged
            arranged, order = arrange(x, matrix.order), matrix.order
        grid = (row_tiles, launching.count_tiles(num_outputs, tiling.outputs), num_splits)
        launch(
            _tile_matmul, grid,
            out, shares, arranged, matrix.parts, product.bias, num_rows, start, num_outputs, width,
            matrix.form, matrix.num_inputs, tiling.rows, tiling.outputs, tiling.num_warps,
            num_warps=tiling.num_warps, num_stages=tiling.num_stages,
        )  # fmt: skip
        start += num_outputs
    if num_splits > 1:
        grid = (launching.count_tiles(num_rows * width, 512), 1, 1)
        launch(_sum_shares, grid, out, shares, num_rows, num_splits, width, _MOST_SPLITS, 512)
    return out


@triton.jit
def source_columns(places):
    """The input that belongs at each place of an arranged row."""
    return places // INPUTS * INPUTS + places // 2 % 4 * 32 + places % 2 * 16 + places % INPUTS // 8


@triton.jit
def _arrange(
    out,
    x,
    order,
    x_stride,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    row, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns, real = places, places < WIDTH
    if order is not None:
        columns = tl.load(order + places, mask=real, other=0)
    values = tl.load(x + row * x_stride + columns, mask=real, other=0.0)
    # As `source_columns` has it.
    values = tl.permute(tl.reshape(values, (BLOCK // INPUTS, 8, 16)), (0, 2, 1))
    values = tl.reshape(values, (BLOCK,))
    tl.store(out + row * PADDED + places, values, mask=places < PADDED)


@triton.jit(do_not_specialize=["num_rows"])
def _tile_matmul(
    out,
    shares,
    x,
    matrix,
    bias,
    num_rows,
    start,
    num_outputs,
    width,
    FORM: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WARPS: tl.constexpr,
    EARLY: tl.constexpr,
):
    admit_next(EARLY)
    TILES: tl.constexpr = (NUM_INPUTS + INPUTS - 1) // INPUTS
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]).to(tl.int64)
    first, split, num_splits = tl.program_id(1) * OUTPUTS, tl.program_id(2), tl.num_programs(2)
    total = multiply_tile(
        x + rows * TILES * INPUTS, rows < num_rows, None, matrix, first, num_outputs,
        split * TILES // num_splits, (split + 1) * TILES // num_splits,
        FORM, NUM_INPUTS, OUTPUTS, WARPS, EARLY,
    )  # fmt: skip
    outputs = first + tl.arange(0, OUTPUTS)[:, None]
    if bias is not None:
        total += tl.load(
            bias + outputs, mask=outputs < tl.where(split > 0, 0, num_outputs), other=0
        )
    row, real = tl.program_id(0) * ROWS, outputs < num_outputs
    if num_splits == 1:
        _store(out + start + outputs, total.to(out.dtype.element_ty), real, row, num_rows, width)
    else:
        _store(
            shares + split * num_rows * width + start + outputs, total, real, row, num_rows, width
        )


@triton.jit
def _store(targets, tile, real, row, num_rows, stride):
    """A wide tile goes in halves, since all its addresses at once would not fit the registers."""
    ROWS: tl.constexpr = tile.shape[1]
    if ROWS > 64:
        low, high = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, ROWS // 2)), (0, 2, 1)))
        _store(targets, low, real, row, num_rows, stride)
        if row + ROWS // 2 < num_rows:
            _store(targets, high, real, row + ROWS // 2, num_rows, stride)
    else:
        rows = row + tl.arange(0, ROWS)[None, :]
        tl.store(targets + rows.to(tl.int64) * stride, tile, mask=real & (rows < num_rows))


@triton.jit
def multiply_tile(
    sources,
    real_rows,
    order,
    matrix,
    first,
    stop,
    first_tile,
    stop_tile,
    FORM: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WARPS: tl.constexpr,
    EARLY: tl.constexpr,
):
    """`[OUTPUTS, rows]`, from the matrix's row `first` on. Past `stop` they repeat.

    `sources` points to each row of `x`, which is arranged unless there is an `order`.
    """
    # A warp takes runs of 16 outputs, of which each lane has two that lie 8 apart.
    lanes = tl.arange(0, 4 * OUTPUTS)
    turn, warp = lanes // (32 * WARPS), lanes // 32 % WARPS
    own = first + (turn // 2 * WARPS + warp) * 16 + turn % 2 * 8 + lanes // 4 % 8
    own = tl.minimum(own, stop - 1).to(tl.int64)
    LAST: tl.constexpr = (NUM_INPUTS - 1) // 32
    fetched = fetch(matrix, own, tl.minimum(4 * first_tile + lanes % 4, LAST), FORM, NUM_INPUTS)
    table = read_table(matrix, 4 * OUTPUTS)
    await_previous(EARLY)
    TYPE: tl.constexpr = sources.dtype.element_ty
    total = tl.zeros((OUTPUTS, sources.shape[1]), tl.float32)
    for tile in range(first_tile, stop_tile):
        chunks = 4 * tl.minimum(tile + 1, stop_tile - 1) + lanes % 4
        if NUM_INPUTS % INPUTS.value:
            chunks = tl.minimum(chunks, LAST)
        following = fetch(matrix, own, chunks, FORM, NUM_INPUTS)
        weights = expand_for_tile(fetched, table, TYPE, FORM, sources.shape[1])
        weights = tl.reshape(weights, (OUTPUTS // 16 // WARPS, 2, WARPS, 8, 4, 16, 2))
        weights = tl.reshape(tl.permute(weights, (0, 2, 1, 3, 5, 4, 6)), (OUTPUTS, INPUTS))
        columns, real = tl.arange(0, INPUTS) + tile * INPUTS, real_rows
        if order is not None:
            columns = source_columns(columns)
            real = real & (columns < NUM_INPUTS)[:, None]
            columns = tl.load(order + columns, mask=columns < NUM_INPUTS, other=0)
        x = tl.load(sources + columns[:, None], mask=real, other=0.0)
        total = tl.dot(weights, x, total, input_precision="ieee")
        fetched = following
    return total * unit_of(TYPE)


@triton.jit(do_not_specialize=["num_rows", "num_splits"])
def _sum_shares(
    out,
    shares,
    num_rows,
    num_splits,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    places, count = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), num_rows * WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        real = places < tl.where(split < num_splits, count, 0)
        total += tl.load(shares + split * count + places, mask=real, other=0.0)
    tl.store(out + places, total.to(out.dtype.element_ty), mask=places < count)
