# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Products of one row at a time, in few enough instructions to wait on memory alone.

A program takes some outputs for one row, or for one choice of an expert. A quantized weight costs
one AND and one multiply-add: the gains go into the inputs, and a lane applies a scale and a zero
once to its sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels.grids import grid_arguments, read_grid
from snugllm.backends.torch.kernels.unpacking import UNIT, gain, raw_level, read_table, read_words
from snugllm.backends.torch.ops.experts import Groups
from snugllm.backends.torch.storage.matrix import Matrix
from snugllm.backends.torch.storage.weights import Bank

OUTPUTS = 16
"""Of one program. They share the reading and scaling of its inputs."""
_FLOAT_OUTPUTS, _FLOAT_INPUTS = 4, 1024


def suits(x: Tensor, matrix: Matrix, num_outputs: int) -> bool:
    is_whole = matrix.num_inputs % 32 == 0 and x.element_size() == 2
    return num_outputs >= OUTPUTS and (is_whole or not matrix.form.quantized)


def multiply_rows(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    out = x.new_empty((len(x), len(matrix.values)))
    _launch(out, x, matrix, bias)
    return out


def multiply_choices(x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
    """Has the signature of `experts.grouped_matmul`."""
    routing = (groups.chosen.shape[1], groups.chosen.stride(0), groups.first, groups.num_held)
    _launch(out, x, bank.matrix, bank.bias, groups.chosen, bank.slots, routing)


def _launch(
    out: Tensor,
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    chosen: Tensor | None = None,
    slots: Tensor | None = None,
    routing: tuple[int, ...] | None = None,
) -> None:
    if x.storage_offset() % 8 or not x.is_contiguous():
        x = x.clone(memory_format=torch.contiguous_format)
    num_rows, num_outputs = out.shape
    shared = {
        "bias": bias,
        "chosen": chosen,
        "slots": slots,
        "out_stride": out.stride(0),
        "num_outputs": num_outputs,
        "SHARING": num_rows // len(x),
        "ROUTING": routing,
        "enable_fp_fusion": True,
    }
    if matrix.form.quantized:
        warps = _count_warps(matrix.num_inputs)
        _row_matmul[_grid(out, OUTPUTS)](
            out,
            x.view(torch.int32),
            matrix.values.view(torch.int32),
            **grid_arguments(matrix),
            table=matrix.table,
            IS_BFLOAT=x.dtype == torch.bfloat16,
            OUTPUTS=OUTPUTS,
            WARPS=warps,
            num_warps=warps,
            **shared,
        )
    else:
        _float_row_matmul[_grid(out, _FLOAT_OUTPUTS)](
            out,
            x,
            matrix.values,
            NUM_INPUTS=matrix.num_inputs,
            OUTPUTS=_FLOAT_OUTPUTS,
            INPUTS=min(_FLOAT_INPUTS, triton.next_power_of_2(matrix.num_inputs)),
            **shared,
        )


def _count_warps(num_inputs: int) -> int:
    """A warp takes 1,024 inputs in a pass. As many as leave at most a fifth of them idle."""
    needed = triton.cdiv(num_inputs, 1024)
    return next(count for count in (16, 8, 4, 2, 1) if 4 * (-needed % count) <= needed)


def _grid(out: Tensor, outputs: int) -> tuple[int, int, int]:
    """Rows vary fastest, so that they find each other's weights in the cache."""
    num_tiles = triton.cdiv(out.shape[1], outputs)
    # CUDA's limit for a grid's second axis.
    num_planes = triton.cdiv(num_tiles, 65_535)
    return len(out), triton.cdiv(num_tiles, num_planes), num_planes


@triton.jit
def _float_row_matmul(
    out,
    x,
    weights,
    bias,
    chosen,
    slots,
    out_stride,
    num_outputs,
    SHARING: tl.constexpr,
    ROUTING: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    row, output, first = _locate(chosen, slots, num_outputs, ROUTING, OUTPUTS)
    if first < 0:
        return
    x += row // SHARING * NUM_INPUTS
    own = tl.arange(0, OUTPUTS)
    total = tl.zeros((OUTPUTS, INPUTS), tl.float32)
    for start in tl.range(0, NUM_INPUTS, INPUTS, loop_unroll_factor=4):
        inputs = start + tl.arange(0, INPUTS)[None, :]
        real = inputs < NUM_INPUTS
        sources = weights + (first + own[:, None]) * NUM_INPUTS + inputs
        tile = tl.load(sources, mask=real, other=0.0, eviction_policy="evict_first")
        total += tile.to(tl.float32) * tl.load(x + inputs, mask=real, other=0.0).to(tl.float32)
    _finish(out + row * out_stride + output, tl.sum(total, 1), bias, first, own, OUTPUTS)


@triton.jit
def _row_matmul(
    out,
    x,
    codes,
    scales,
    zeros,
    offsets,
    multipliers,
    table,
    bias,
    chosen,
    slots,
    out_stride,
    num_outputs,
    SHARING: tl.constexpr,
    ROUTING: tl.constexpr,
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
    WARPS: tl.constexpr,
):
    RUN: tl.constexpr = 16 if SUBGROUP == 16 else 32
    CHUNKS: tl.constexpr = NUM_INPUTS // 32
    row, output, first = _locate(chosen, slots, num_outputs, ROUTING, OUTPUTS)
    if first < 0:
        return
    x += row // SHARING * CHUNKS * 16
    codes += first * CHUNKS * BITS

    lanes, levels = tl.arange(0, 32), read_table(table, WARPS * 32)
    results = tl.zeros((WARPS, 32), tl.float32)
    for start in tl.range(0, CHUNKS, WARPS * 32, num_stages=1):
        # The last lanes repeat work rather than mask it, and count for nothing.
        chunks = start + tl.arange(0, WARPS * 32)
        is_real, chunks = chunks < CHUNKS, tl.minimum(chunks, CHUNKS - 1)
        pairs = read_words(x + chunks * 16, 16)
        inputs = ()  # type: tuple[tl.tensor, ...]
        sums = ()  # type: tuple[tl.tensor, ...]
        for run in tl.static_range(32 // RUN):
            total = tl.zeros((WARPS * 32,), tl.float32)
            for column in tl.static_range(run * RUN, (run + 1) * RUN):
                value = _widen(pairs[column // 2] >> column % 2 * 16, IS_BFLOAT)
                total += value
                inputs = inputs + (value * gain(column, BITS, KIND),)  # noqa: RUF005
            sums = sums + (total,)  # noqa: RUF005

        for later in tl.static_range(OUTPUTS):
            words = read_words(codes + chunks * BITS + later * CHUNKS * BITS, BITS)
            result = tl.zeros((WARPS * 32,), tl.float32)
            for run in tl.static_range(32 // RUN):
                dot = raw_level(words, levels, run * RUN, BITS, KIND) * inputs[run * RUN]
                for column in tl.static_range(run * RUN + 1, (run + 1) * RUN):
                    dot += raw_level(words, levels, column, BITS, KIND) * inputs[column]
                scale, zero, offset = read_grid(
                    scales, zeros, offsets, multipliers, first, later, chunks * 32 + run * RUN,
                    KIND, BITS, IS_EXPONENT, HAS_ZEROS, HAS_OFFSETS, NUM_INPUTS, GROUP, SUBGROUP,
                )  # fmt: skip
                result += (dot * UNIT - zero * sums[run]) * scale
                if HAS_OFFSETS:
                    result += offset * sums[run]
            by_warp = tl.sum(tl.reshape(tl.where(is_real, result, 0.0), (WARPS, 32)), 1)
            results += tl.where(lanes[None, :] == later, by_warp[:, None], 0.0)
    _finish(out + row * out_stride + output, tl.sum(results, 0), bias, first, lanes, OUTPUTS)


@triton.jit
def _locate(chosen, slots, num_outputs, ROUTING: tl.constexpr, OUTPUTS: tl.constexpr):
    """A program's row, its first output, and that one's row of the matrix.

    The last is negative for an expert that lies elsewhere. Programs past the end repeat outputs.
    """
    row, tile = tl.program_id(0), tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    output = tl.minimum(tile * OUTPUTS, num_outputs - OUTPUTS)
    first = output.to(tl.int64)
    if chosen is not None:
        top_k, stride, first_expert, num_held = ROUTING[0], ROUTING[1], ROUTING[2], ROUTING[3]
        expert = tl.load(chosen + row // top_k * stride + row % top_k).to(tl.int32) - first_expert
        slot = tl.load(slots + expert, mask=(expert >= 0) & (expert < num_held), other=-1)
        first += slot.to(tl.int64) * num_outputs
    return row, output, first


@triton.jit
def _finish(targets, totals, bias, first, lanes, OUTPUTS: tl.constexpr):
    if bias is not None:
        totals += tl.load(bias + first + lanes, mask=lanes < OUTPUTS).to(tl.float32)
    tl.store(targets + lanes, totals.to(targets.dtype.element_ty), mask=lanes < OUTPUTS)


@triton.jit
def _widen(bits, IS_BFLOAT: tl.constexpr):
    """The float in the low 16 bits."""
    if IS_BFLOAT:
        value = (bits << 16).to(tl.float32, bitcast=True)
    else:
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return value
