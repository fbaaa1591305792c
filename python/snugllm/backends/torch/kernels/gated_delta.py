# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The gated delta rule. A program holds some columns of one head's state, for one sequence.

A short run of rows goes row by row. A long one goes a chunk at a time on the tensor cores, by the
algebra of `recurrent._advance`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.kernels.launching import (
    admit_next,
    await_previous,
    launch,
    leave,
    prefetch,
)
from snugllm.backends.torch.step.recurrence import Recurrence
from snugllm.graph.recurrent import DeltaHeads

_MOST_SINGLE_ROWS = 4
# Rows of a chunk, columns of a program, warps.
_BY_ROW, _BY_CHUNK = (1, 32, 2), (16, 32, 4)


def gated_delta(
    x: Tensor,
    gates: Tensor,
    log_rates: Tensor,
    step_bias: Tensor,
    heads: DeltaHeads,
    states: Tensor,
    recurrence: Recurrence,
) -> Tensor:
    out = x.new_empty((x.shape[0], heads.widths[2]))
    num_sequences = recurrence.starts.shape[0] - 1
    # In float32 a chunk would not fit the registers.
    most_single = 1 << 30 if x.dtype == torch.float32 else _MOST_SINGLE_ROWS
    has_chunks = x.shape[0] > max(num_sequences, most_single)
    for rows, columns, num_warps in [_BY_ROW, _BY_CHUNK] if has_chunks else [_BY_ROW]:
        num_parts = launching.count_tiles(heads.value_size, columns)
        launch(
            _gated_delta, (num_sequences, heads.num_value_heads, num_parts),
            out, x, gates, log_rates, step_bias, states, recurrence.starts, recurrence.sources,
            recurrence.writes, x.stride(0), gates.stride(0), states.stride(0), *heads,
            max(16, launching.padded(heads.key_size)), most_single, rows, columns,
            num_warps=num_warps,
        )  # fmt: skip
    return out


@triton.jit
def _gated_delta(
    out,
    x,
    gates,
    log_rates,
    step_bias,
    states,
    starts,
    sources,
    writes,
    x_stride,
    gate_stride,
    slot_stride,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    MOST_SINGLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):
    admit_next(EARLY)
    sequence, head = tl.program_id(0), tl.program_id(1)
    row, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
    if (row == end) | ((end - row <= MOST_SINGLE) != (ROWS == 1)):
        leave(EARLY)
        return
    dims, columns = tl.arange(0, PADDED_KEY), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = dims < KEY, columns < VALUE
    real = in_key[:, None] & in_value[None, :]
    held = states + (head * KEY + dims[:, None]) * VALUE + columns[None, :]
    queries = x + head // (VALUE_HEADS // KEY_HEADS) * KEY + dims
    keys, vals = queries + KEY_HEADS * KEY, x + 2 * KEY_HEADS * KEY + head * VALUE + columns
    targets = out + head * VALUE + columns
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + head)
    source = tl.load(sources + row).to(tl.int64)
    state = tl.zeros((PADDED_KEY, COLUMNS), tl.float32)
    prefetch(held + tl.maximum(source, 0) * slot_stride, real & (columns % 8 == 0)[None, :], EARLY)
    await_previous(EARLY)
    if source >= 0:
        state = tl.load(held + source * slot_stride, mask=real, other=0.0)
    while row < end:
        if ROWS == 1:
            q, k = _unit(queries + row * x_stride, in_key), _unit(keys + row * x_stride, in_key)
            v = tl.load(vals + row * x_stride, mask=in_value, other=0.0).to(tl.float32)
            decay, strength = _gates(gates + row * gate_stride + head, rate, bias, VALUE_HEADS)
            state *= tl.exp(decay)
            state += k[:, None] * ((v - tl.sum(state * k[:, None], 0)) * strength)[None, :]
            mixed = tl.sum(state * q[:, None], 0) * KEY**-0.5
            tl.store(targets + row * VALUE_HEADS * VALUE, mixed, mask=in_value)
            row += 1
        else:
            # A chunk ends where a slot is written. Its other lanes leave the state as it is.
            lanes = row + tl.arange(0, ROWS)
            slots = tl.load(writes + lanes, mask=lanes < end, other=0)
            row = tl.minimum(tl.min(tl.where(slots >= 0, lanes + 1, row + ROWS), 0), end)
            rows, used = tl.minimum(lanes, row - 1)[:, None], lanes[:, None] < row
            q = _unit(queries[None, :] + rows * x_stride, in_key[None, :])
            k = _unit(keys[None, :] + rows * x_stride, in_key[None, :])
            v = tl.load(vals[None, :] + rows * x_stride, mask=in_value[None, :], other=0.0)
            decay, strength = _gates(gates + rows * gate_stride + head, rate, bias, VALUE_HEADS)
            mixed, state = _advance(
                state, q.to(v.dtype), k.to(v.dtype), v, tl.where(used, decay, 0.0),
                tl.where(used, strength, 0.0),
            )  # fmt: skip
            places = targets[None, :] + rows * VALUE_HEADS * VALUE
            tl.store(places, mixed * KEY**-0.5, mask=used & in_value[None, :])
        slot = tl.load(writes + row - 1).to(tl.int64)
        if slot >= 0:
            tl.store(held + slot * slot_stride, state, mask=real)


@triton.jit
def _unit(pointers, real):
    heads = tl.load(pointers, mask=real, other=0.0).to(tl.float32)
    return heads * tl.rsqrt(tl.sum(heads * heads, -1, keep_dims=True) + 1e-6)


@triton.jit
def _gates(pointers, rate, bias, VALUE_HEADS: tl.constexpr):
    """The logarithm of the decay, and the strength of the change."""
    step = tl.load(pointers).to(tl.float32) + bias
    softplus = tl.maximum(step, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(step)))
    # A stronger decay leaves no less, and would cost a chunk's sums their precision.
    decay = -tl.minimum(rate * softplus, 32.0, tl.PropagateNan.ALL)
    return decay, tl.sigmoid(tl.load(pointers + VALUE_HEADS).to(tl.float32))


@triton.jit
def _advance(state, q, k, v, log_decays, strengths):
    """A chunk's outputs, and the state after it."""
    lanes = tl.arange(0, q.shape[0])
    later, earlier = lanes[:, None], lanes[None, :]
    totals = tl.sum(tl.where(later >= earlier, tl.trans(log_decays), 0.0), 1)
    whole, since_start = tl.sum(log_decays), tl.exp(totals)[:, None]
    between = tl.exp(tl.where(later >= earlier, totals[:, None] - totals[None, :], float("-inf")))
    system = strengths * between * tl.dot(k, tl.trans(k))
    rounded = state.to(k.dtype)
    wanted = strengths * (v - since_start * tl.dot(k, rounded))
    changes = tl.dot(_inverse(system), wanted)
    scores = (between * tl.dot(q, tl.trans(k))).to(k.dtype)
    mixed = since_start * tl.dot(q, rounded)
    mixed = tl.dot(scores, changes.to(k.dtype), mixed)
    state *= tl.exp(whole)
    kept = (changes * tl.exp(whole - totals)[:, None]).to(k.dtype)
    return mixed, tl.dot(tl.trans(k), kept, state)


@triton.jit
def _inverse(system):
    """Of the matrix with ones on its diagonal and `system` below, by blocks that double."""
    lanes = tl.arange(0, system.shape[0])
    later, earlier = lanes[:, None], lanes[None, :]
    level = tl.where(later > earlier, later ^ earlier, 0)
    inverse = tl.where(later == earlier, 1.0, tl.where(level == 1, -system, 0.0))
    for power in tl.static_range(1, 6):
        if 1 << power < system.shape[0]:
            corners = tl.where(level >> power == 1, system, 0.0)
            corners = tl.dot(inverse, corners)
            inverse -= tl.dot(corners, inverse)
    return inverse
