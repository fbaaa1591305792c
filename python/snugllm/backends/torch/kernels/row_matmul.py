# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""One row times integer weights, in few enough instructions to wait on memory alone.

A code that is masked where it lies in its word is a subnormal float: the code times a power of two.
So a weight costs one AND and one multiply-add, by an input that was scaled to undo that power. Each
lane takes 32 inputs, and applies a scale and a zero once to their sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels.grids import grid_arguments, read_grid
from snugllm.backends.torch.storage.matrix import Matrix

OUTPUTS = 16
"""Of one program, which is one warp. They share the reading and scaling of its inputs."""
INPUTS = 32 * 32


def suits(x: Tensor, matrix: Matrix) -> bool:
    is_whole = matrix.num_inputs % 32 == 0 and len(matrix.values) >= OUTPUTS
    return len(x) == 1 and x.element_size() == 2 and matrix.form.coding.middle_code > 0 and is_whole


def row_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    num_outputs, num_splits = len(matrix.values), triton.cdiv(matrix.num_inputs, INPUTS)
    out = x.new_empty((num_splits, 1, num_outputs), dtype=torch.float32)
    row = x.flatten() if x.storage_offset() % 4 == 0 else x.flatten().clone()
    _row_matmul[(triton.cdiv(num_outputs, OUTPUTS), num_splits)](
        out,
        row.view(torch.int64),
        matrix.values.view(torch.int32 if matrix.form.coding.bits % 2 else torch.int64),
        **grid_arguments(matrix),
        num_outputs=num_outputs,
        IS_BFLOAT=x.dtype == torch.bfloat16,
        OUTPUTS=OUTPUTS,
        num_warps=1,
        enable_fp_fusion=True,
    )
    return (out.select(0, 0) if num_splits == 1 else out.sum(0)).to(x.dtype)


@triton.jit
def _row_matmul(
    out,
    x,
    codes,
    scales,
    zeros,
    offsets,
    multipliers,
    num_outputs,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    IS_EXPONENT: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SUBGROUP: tl.constexpr,
    IS_BFLOAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    RUN: tl.constexpr = 16 if SUBGROUP == 16 else 32
    LOADS: tl.constexpr = BITS if BITS % 2 else BITS // 2
    lanes = tl.arange(0, 32)
    # The last lanes and programs repeat work rather than mask it, and count for nothing.
    is_real = tl.program_id(1) * 32 + lanes < NUM_INPUTS // 32
    chunks = tl.minimum(tl.program_id(1) * 32 + lanes, NUM_INPUTS // 32 - 1)
    first = tl.minimum(tl.program_id(0) * OUTPUTS, num_outputs - OUTPUTS).to(tl.int64)

    inputs = ()  # type: tuple[tl.tensor, ...]
    sums = ()  # type: tuple[tl.tensor, ...]
    for run in tl.static_range(32 // RUN):
        total = tl.zeros((32,), tl.float32)
        for quad in tl.static_range(run * RUN // 4, (run + 1) * RUN // 4):
            four = tl.load(x + chunks * 8 + quad)
            for at in tl.static_range(4):
                value = _widen((four >> 16 * at).to(tl.int32), IS_BFLOAT)
                total += value
                inputs = inputs + (value * _gain(4 * quad + at, BITS),)  # noqa: RUF005
        sums = sums + (total,)  # noqa: RUF005

    source = codes + (first * (NUM_INPUTS // 32) + chunks) * LOADS
    results = tl.zeros((32,), tl.float32)
    for output in tl.static_range(OUTPUTS):
        words = ()  # type: tuple[tl.tensor, ...]
        for index in tl.static_range(LOADS):
            loaded = tl.load(source + (output * (NUM_INPUTS // 32) * LOADS + index))
            words = words + (loaded.to(tl.uint32),)  # noqa: RUF005
            if BITS % 2 == 0:
                words = words + ((loaded >> 32).to(tl.uint32),)  # noqa: RUF005
        result = tl.zeros((32,), tl.float32)
        for run in tl.static_range(32 // RUN):
            dot = _code(words, run * RUN, BITS) * inputs[run * RUN]
            for column in tl.static_range(run * RUN + 1, (run + 1) * RUN):
                dot += _code(words, column, BITS) * inputs[column]
            scale, zero, offset = read_grid(
                scales, zeros, offsets, multipliers, first, output, chunks * 32 + run * RUN, None,
                KIND, BITS, IS_EXPONENT, HAS_ZEROS, HAS_OFFSETS, NUM_INPUTS, GROUP, SUBGROUP,
            )  # fmt: skip
            result += (dot * 2.0**69 - zero * sums[run]) * scale
            if HAS_OFFSETS:
                result += offset * sums[run]
        results = tl.where(lanes == output, tl.sum(tl.where(is_real, result, 0.0), 0), results)
    tl.store(out + tl.program_id(1) * num_outputs + first + lanes, results, mask=lanes < OUTPUTS)


@triton.jit
def _widen(bits, IS_BFLOAT: tl.constexpr):
    """The float in the low 16 bits."""
    if IS_BFLOAT:
        value = (bits << 16).to(tl.float32, bitcast=True)
    else:
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return value


@triton.constexpr_function
def _place(column, bits):
    """The 32 bits from a multiple of 16 that hold a code, and its lowest bit within those."""
    start = column * bits // 16 * 16
    # A float's bits count as an integer only below 2^24.
    if start % 32 and column * bits - start + 16 + bits <= 24:
        start -= 16
    return start, column * bits - start


@triton.constexpr_function
def _gain(column, bits):
    """Makes a product 2^-69 times the code's with the input, which is far from both ends."""
    return 2.0 ** (80 - _place(column, bits)[1])


@triton.constexpr_function
def _window(column, bits):
    return _place(column, bits)[0]


@triton.jit
def _code(words, COLUMN: tl.constexpr, BITS: tl.constexpr):
    START: tl.constexpr = _window(COLUMN, BITS)
    word = words[START // 32]
    if START % 32:
        word = word >> 16
        if COLUMN * BITS + BITS > START + 16:
            word = word | words[START // 32 + 1] << 16
    return (word & ((1 << BITS) - 1) << COLUMN * BITS - START).to(tl.float32, bitcast=True)
