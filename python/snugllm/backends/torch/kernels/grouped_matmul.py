# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Multiplies each choice's row by its expert's matrix, with a grid that no routing changes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import row_matmul
from snugllm.backends.torch.kernels.quantized_matmul import matrix_arguments, weight_tile
from snugllm.backends.torch.ops.experts import Groups
from snugllm.backends.torch.storage.weights import Bank


def grouped_matmul(x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
    matrix, num_outputs = bank.matrix, out.shape[1]
    # With so few, experts seldom share rows, and sorting the choices would be most of the work.
    are_few = groups.chosen.numel() <= groups.num_held
    if are_few and matrix.order is None and row_matmul.suits(x, matrix, num_outputs):
        row_matmul.multiply_choices(x, bank, groups, out)
        return
    outputs, inputs = (32, 32) if x.dtype == torch.float32 else (64, 64)
    (choices, starts), (tile_experts, tile_starts) = groups.runs, groups.tiles
    _grouped_matmul[len(tile_experts), triton.cdiv(num_outputs, outputs)](
        out,
        x,
        **matrix_arguments(matrix),
        order=matrix.order,
        bias=bank.bias,
        slots=bank.slots,
        choices=choices,
        starts=starts,
        tile_experts=tile_experts,
        tile_starts=tile_starts,
        num_experts=len(bank.slots),
        num_outputs=num_outputs,
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        CHOICES_A_ROW=len(out) // len(x),
        QUANTIZED=matrix.form.quantized,
        REORDERED=matrix.order is not None,
        HAS_BIAS=bank.bias is not None,
        ROWS=groups.tile_rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        num_warps=4,
        num_stages=3,
        enable_fp_fusion=True,
    )


@triton.jit
def _grouped_matmul(
    out,
    x,
    codes,
    scales,
    zeros,
    offsets,
    multipliers,
    table,
    order,
    bias,
    slots,
    choices,
    starts,
    tile_experts,
    tile_starts,
    num_experts,
    num_outputs,
    x_stride,
    out_stride,
    CHOICES_A_ROW: tl.constexpr,
    QUANTIZED: tl.constexpr,
    REORDERED: tl.constexpr,
    HAS_BIAS: tl.constexpr,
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
    expert = tl.load(tile_experts + tl.program_id(0))
    slot = tl.load(slots + expert, mask=expert < num_experts, other=-1).to(tl.int64)
    if slot < 0:
        return
    places = tl.load(tile_starts + tl.program_id(0)) + tl.arange(0, ROWS)
    real_rows = places[:, None] < tl.load(starts + expert + 1)
    own = tl.load(choices + places[:, None], mask=real_rows, other=0)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    first = slot * num_outputs + tl.program_id(1) * OUTPUTS
    stacked, real_outputs = slot * num_outputs + outputs, outputs < num_outputs
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for tile in range((NUM_INPUTS + INPUTS - 1) // INPUTS):
        inputs = tile * INPUTS + tl.arange(0, INPUTS)[None, :]
        real_inputs = inputs < NUM_INPUTS
        if QUANTIZED:
            b = weight_tile(
                codes, scales, zeros, offsets, multipliers, table, first, (slot + 1) * num_outputs,
                tile, KIND, BITS, IS_EXPONENT, HAS_ZEROS, HAS_OFFSETS, NUM_INPUTS, GROUP, SUBGROUP,
                OUTPUTS, INPUTS,
            )  # fmt: skip
        else:
            sources = codes + stacked[:, None] * NUM_INPUTS + inputs
            b = tl.load(sources, mask=real_outputs[:, None] & real_inputs, other=0.0)
        columns = inputs
        if REORDERED:
            columns = tl.load(order + slot * NUM_INPUTS + inputs, mask=real_inputs, other=0)
        rows = x + own // CHOICES_A_ROW * x_stride
        a = tl.load(rows + columns, mask=real_rows & real_inputs, other=0.0)
        total = tl.dot(a, tl.trans(b.to(a.dtype)), total, input_precision="ieee")
    if HAS_BIAS:
        total += tl.load(bias + stacked, mask=real_outputs, other=0.0).to(tl.float32)[None, :]
    targets = out + own * out_stride + outputs[None, :]
    tl.store(targets, total.to(out.dtype.element_ty), mask=real_rows & real_outputs[None, :])
