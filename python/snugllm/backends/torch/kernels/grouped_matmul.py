# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Multiplies each choice's row by its expert's matrix, with a grid that no routing changes."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import few_rows, launching, tile_matmul
from snugllm.backends.torch.kernels.launching import launch, take_turn
from snugllm.backends.torch.kernels.tile_matmul import multiply_tile
from snugllm.backends.torch.ops.experts import Groups
from snugllm.backends.torch.storage.weights import Bank

# Float weights pass through shared memory, a tile of these many bytes from each row at a time.
_FLOAT_TILE_BYTES = 128


def grouped_matmul(x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
    matrix, (num_choices, num_outputs) = bank.matrix, out.shape
    # With so few, experts seldom share rows.
    are_few = num_choices <= groups.num_held // 2 or num_choices == groups.chosen.shape[1]
    if are_few and matrix.order is None and few_rows.suits(x, matrix, num_outputs, 1):
        few_rows.multiply_choices(x, bank, groups, out)
        return
    # A busier expert's programs take several turns.
    expected = launching.count_tiles(5 * num_choices, 4 * groups.num_held)
    tiling = tile_matmul.tiling_for(min(expected, 256), x)
    if matrix.form.quantized and matrix.order is None:
        x = tile_matmul.arrange(x)
    row_tiles = launching.count_tiles(expected, tiling.rows)
    grid = (row_tiles, launching.count_tiles(num_outputs, tiling.outputs), groups.num_held)
    launch(
        _grouped_matmul, grid,
        out, x, matrix.parts, matrix.order, bank.bias, bank.slots, *groups.runs, num_outputs,
        x.stride(0), out.stride(0), num_choices // x.shape[0], matrix.form, matrix.num_inputs,
        tiling.rows, tiling.outputs, _FLOAT_TILE_BYTES // x.element_size(), tiling.num_warps,
        num_warps=tiling.num_warps, num_stages=tiling.num_stages,
    )  # fmt: skip


@triton.jit
def _grouped_matmul(
    out,
    x,
    matrix,
    order,
    bias,
    slots,
    choices,
    starts,
    num_outputs,
    x_stride,
    out_stride,
    CHOICES_A_ROW: tl.constexpr,
    FORM: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FLOAT_INPUTS: tl.constexpr,
    WARPS: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    expert = tl.program_id(2)
    slot = tl.load(slots + expert).to(tl.int64)
    start, stop = tl.load(starts + expert), tl.load(starts + expert + 1)
    if slot < 0:
        return
    if order is not None:
        order += slot * NUM_INPUTS
    first = tl.program_id(1) * OUTPUTS
    outputs = first + tl.arange(0, OUTPUTS)[:, None]
    stacked, real_outputs = slot * num_outputs + outputs, outputs < num_outputs
    for base in range(start + tl.program_id(0) * ROWS, stop, tl.num_programs(0) * ROWS):
        places = base + tl.arange(0, ROWS)[None, :]
        own = tl.load(choices + places, mask=places < stop, other=0).to(tl.int64)
        sources = x + own // CHOICES_A_ROW * x_stride
        if FORM.quantized:
            total = multiply_tile(
                sources, places < stop, order, matrix, slot * num_outputs + first,
                (slot + 1) * num_outputs, 0, tl.cdiv(NUM_INPUTS, tile_matmul.INPUTS),
                FORM, NUM_INPUTS, OUTPUTS, WARPS, False,
            )  # fmt: skip
        else:
            weights = matrix.elements + stacked * NUM_INPUTS
            total = _float_tile(
                sources, places < stop, weights, real_outputs, NUM_INPUTS, FLOAT_INPUTS
            )
        if bias is not None:
            total += tl.load(bias + stacked, mask=real_outputs, other=0.0)
        real = (places < stop) & real_outputs
        tl.store(out + own * out_stride + outputs, total.to(out.dtype.element_ty), mask=real)


@triton.jit
def _float_tile(
    sources, real_rows, weights, real_outputs, NUM_INPUTS: tl.constexpr, INPUTS: tl.constexpr
):
    total = tl.zeros((weights.shape[0], sources.shape[1]), tl.float32)
    for base in range(0, NUM_INPUTS, INPUTS):
        inputs = base + tl.arange(0, INPUTS)
        real = inputs < NUM_INPUTS
        w = tl.load(weights + inputs[None, :], mask=real_outputs & real[None, :], other=0.0)
        x = tl.load(sources + inputs[:, None], mask=real_rows & real[:, None], other=0.0)
        total = tl.dot(w, x, total, input_precision="ieee")
    return total
