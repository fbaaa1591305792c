# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""`x @ weight.T` for quantized weights, which are expanded only in registers."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import fp8, row_matmul
from snugllm.backends.torch.kernels.grids import grid_arguments, read_grid
from snugllm.backends.torch.storage.matrix import Matrix

# With few rows the product is bound by reading the weights, and the outputs alone make too few
# programs to keep the memory busy. The inputs are then split too, and the shares summed.
_TARGET_PROGRAMS = 512
_MOST_SPLITS = 8


def quantized_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    if row_matmul.suits(x, matrix):
        return row_matmul.row_matmul(x, matrix)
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
        **matrix_arguments(matrix, inputs),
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
    return out[0] if num_splits == 1 else out.sum(0).to(x.dtype)


def matrix_arguments(matrix: Matrix, tile_inputs: int) -> dict[str, object]:
    """What a kernel hands on to `weight_tile`."""
    run = math.gcd(matrix.form.subgroup_size or matrix.form.group_size, tile_inputs)
    return {"codes": matrix.values, "table": matrix.table, "RUN": run, **grid_arguments(matrix)}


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
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    outputs = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64)
    split = tl.program_id(2)
    real_rows, real_outputs = rows[:, None] < num_rows, outputs[:, None] < num_outputs
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for tile in range(split, (NUM_INPUTS + INPUTS - 1) // INPUTS, tl.num_programs(2)):
        inputs = tile * INPUTS + tl.arange(0, INPUTS)[None, :]
        real_inputs = inputs < NUM_INPUTS
        a = tl.load(x + rows[:, None] * x_stride + inputs, mask=real_rows & real_inputs, other=0.0)
        b = weight_tile(
            codes, scales, zeros, offsets, multipliers, table, outputs, real_outputs, tile, KIND,
            BITS, IS_EXPONENT, HAS_ZEROS, HAS_OFFSETS, NUM_INPUTS, GROUP, SUBGROUP, RUN,
            OUTPUTS, INPUTS,
        )  # fmt: skip
        total = tl.dot(a, tl.trans(b.to(a.dtype)), total, input_precision="ieee")
    targets = out + (split * num_rows + rows[:, None]) * num_outputs + outputs[None, :]
    real_targets = real_rows & (outputs[None, :] < num_outputs)
    tl.store(targets, total.to(out.dtype.element_ty), mask=real_targets)


@triton.jit
def weight_tile(
    codes,
    scales,
    zeros,
    offsets,
    multipliers,
    table,
    outputs,
    real_outputs,
    tile,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    IS_EXPONENT: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SUBGROUP: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    """`[OUTPUTS, INPUTS]` floats. The inputs fall into runs of `RUN`, each within one group."""
    inputs = tile * INPUTS + tl.arange(0, INPUTS)[None, :]
    real_inputs = inputs < NUM_INPUTS
    if BITS == 4:
        pairs = tile * (INPUTS // 2) + tl.arange(0, INPUTS // 2)[None, :]
        sources = codes + outputs[:, None] * ((NUM_INPUTS + 1) // 2) + pairs
        real = real_outputs & (pairs < (NUM_INPUTS + 1) // 2)
        packed = tl.load(sources, mask=real, other=0)
        code = tl.interleave(packed & 15, packed >> 4)
    else:
        sources = codes + outputs[:, None] * ((NUM_INPUTS * BITS + 7) // 8) + inputs * BITS // 8
        code = tl.load(sources, mask=real_outputs & real_inputs, other=0)
        if BITS < 8:
            shift = inputs * BITS % 8
            spills = real_outputs & real_inputs & (shift + BITS > 8)
            rest = tl.load(sources + 1, mask=spills, other=0).to(tl.int32)
            code = (code.to(tl.int32) | rest << 8) >> shift & (1 << BITS) - 1
    if KIND == "table4":
        w = tl.load(table + code.to(tl.int32))
    else:
        w = fp8.decode_e4m3(code) if KIND == "fp8" else code.to(tl.float32)
    w = tl.reshape(w, (OUTPUTS, INPUTS // RUN, RUN))

    run_starts = tile * INPUTS + RUN * tl.arange(0, INPUTS // RUN)[None, :]
    scale, zero, offset = read_grid(
        scales, zeros, offsets, multipliers, outputs[:, None], 0, run_starts,
        real_outputs & (run_starts < NUM_INPUTS),
        KIND, BITS, IS_EXPONENT, HAS_ZEROS, HAS_OFFSETS, NUM_INPUTS, GROUP, SUBGROUP,
    )  # fmt: skip
    w = (w - zero[:, :, None]) * scale[:, :, None]
    if HAS_OFFSETS:
        w += offset[:, :, None]
    return tl.reshape(w, (OUTPUTS, INPUTS))
