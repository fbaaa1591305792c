# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""`x @ weight.T` for quantized weights, which are expanded a tile at a time on the chip."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels.grids import grid_arguments, read_grid
from snugllm.backends.torch.kernels.unpacking import UNIT, gain, raw_level, read_chunks, read_table
from snugllm.backends.torch.storage.matrix import Matrix

# With few rows the product is bound by reading the weights, and the outputs alone make too few
# programs to keep the memory busy. The inputs are then split too, and the shares summed.
_TARGET_PROGRAMS = 512
_MOST_SPLITS = 8


def quantized_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    num_rows, num_inputs = x.shape
    num_outputs = len(matrix.values)
    if x.dtype == torch.float32:
        rows, outputs, inputs = 16, 32, 32
    elif num_rows <= 16:
        rows, outputs, inputs = 16, 64, 128
    elif num_rows <= 128:
        rows, outputs, inputs = 64, 64, 128
    else:
        rows, outputs, inputs = 128, 128, 64
    grid = (triton.cdiv(num_rows, rows), triton.cdiv(num_outputs, outputs))
    wanted = _TARGET_PROGRAMS // math.prod(grid) if rows < 128 else 1
    num_splits = max(1, min(wanted, _MOST_SPLITS, triton.cdiv(num_inputs, 2 * inputs)))
    out_type = x.dtype if num_splits == 1 else torch.float32
    out = x.new_empty((num_splits, num_rows, num_outputs), dtype=out_type)
    _quantized_matmul[(*grid, num_splits)](
        out,
        x,
        **matrix_arguments(matrix),
        num_rows=num_rows,
        num_outputs=num_outputs,
        x_stride=x.stride(0),
        ROWS=rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        num_warps=8 if rows == 128 else 4,
        num_stages=3,
        enable_fp_fusion=True,
    )
    if num_splits == 1:
        return out[0]
    total = x.new_empty((num_rows, num_outputs))
    _sum_shares[(triton.cdiv(total.numel(), 512),)](
        total, out, num_rows, num_splits, num_outputs, _MOST_SPLITS, 512, enable_fp_fusion=True
    )
    return total


def matrix_arguments(matrix: Matrix) -> dict[str, object]:
    """What a kernel hands on to `weight_tile`."""
    return {"codes": matrix.values, "table": matrix.table, **grid_arguments(matrix)}


@triton.jit(do_not_specialize=["num_rows"])
def _quantized_matmul(
    out,
    x,
    codes,
    scales,
    zeros,
    offsets,
    multipliers,
    table,
    num_rows,
    num_outputs,
    x_stride,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    IS_EXPONENT: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SUBGROUP: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    first = tl.program_id(1) * OUTPUTS
    outputs = first + tl.arange(0, OUTPUTS)
    split = tl.program_id(2)
    real_rows = rows[:, None] < num_rows
    TILES: tl.constexpr = (NUM_INPUTS + INPUTS - 1) // INPUTS
    share = tl.cdiv(TILES, tl.num_programs(2))
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for tile in range(split * share, tl.minimum((split + 1) * share, TILES)):
        inputs = tile * INPUTS + tl.arange(0, INPUTS)[None, :]
        real_inputs = inputs < NUM_INPUTS
        a = tl.load(x + rows[:, None] * x_stride + inputs, mask=real_rows & real_inputs, other=0.0)
        b = weight_tile(
            codes, scales, zeros, offsets, multipliers, table, first, num_outputs, tile, KIND,
            BITS, IS_EXPONENT, HAS_ZEROS, HAS_OFFSETS, NUM_INPUTS, GROUP, SUBGROUP,
            OUTPUTS, INPUTS,
        )  # fmt: skip
        total = tl.dot(a, tl.trans(b.to(a.dtype)), total, input_precision="ieee")
    targets = out + (split * num_rows + rows[:, None]) * num_outputs + outputs[None, :]
    real_targets = real_rows & (outputs[None, :] < num_outputs)
    tl.store(targets, total.to(out.dtype.element_ty), mask=real_targets)


@triton.jit(do_not_specialize=["num_rows", "num_splits"])
def _sum_shares(
    out,
    shares,
    num_rows,
    num_splits,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    places, count = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), num_rows * WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        real = places < tl.where(split < num_splits, count, 0)
        total += tl.load(shares + split * count + places, mask=real, other=0.0)
    tl.store(out + places, total.to(out.dtype.element_ty), mask=places < count)


@triton.jit
def weight_tile(
    codes,
    scales,
    zeros,
    offsets,
    multipliers,
    table,
    first,
    stop,
    tile,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    IS_EXPONENT: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SUBGROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    """`[OUTPUTS, INPUTS]` floats from row `first` on. Past `stop` or a row's end, they repeat."""
    RUN: tl.constexpr = 16 if SUBGROUP == 16 else 32
    CHUNKS: tl.constexpr = INPUTS // 32
    lanes = tl.arange(0, OUTPUTS * CHUNKS)
    rows = tl.minimum(first + lanes // CHUNKS, stop - 1).to(tl.int64)
    chunks = tl.minimum(tile * CHUNKS + lanes % CHUNKS, (NUM_INPUTS - 1) // 32)
    words = read_chunks(codes, rows, chunks, NUM_INPUTS, BITS)
    levels = read_table(table, OUTPUTS * CHUNKS)
    columns = ()  # type: tuple[tl.tensor, ...]
    for run in tl.static_range(32 // RUN):
        scale, zero, offset = read_grid(
            scales, zeros, offsets, multipliers, rows, 0, chunks * 32 + run * RUN,
            KIND, BITS, IS_EXPONENT, HAS_ZEROS, HAS_OFFSETS, NUM_INPUTS, GROUP, SUBGROUP,
        )  # fmt: skip
        step, base = scale * UNIT, offset - zero * scale
        for column in tl.static_range(run * RUN, (run + 1) * RUN):
            level = raw_level(words, levels, column, BITS, KIND) * gain(column, BITS, KIND)
            columns = columns + (level * step + base,)  # noqa: RUF005
    # Joining keeps a lane's weights in its own registers.
    for depth in tl.static_range(5):
        joined = ()  # type: tuple[tl.tensor, ...]
        for index in tl.static_range(16 >> depth):
            joined = joined + (tl.join(columns[index], columns[index + (16 >> depth)]),)  # noqa: RUF005
        columns = joined
    return tl.reshape(columns[0], (OUTPUTS, INPUTS))
