# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The gated delta rule. A program holds some columns of one head's state, for one sequence."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.step.recurrence import Recurrence
from snugllm.graph.recurrent import DeltaHeads

_COLUMNS = 32


def gated_delta(
    x: Tensor,
    gates: Tensor,
    log_rates: Tensor,
    step_bias: Tensor,
    heads: DeltaHeads,
    states: Tensor,
    recurrence: Recurrence,
) -> Tensor:
    out = x.new_empty((len(x), heads.widths[2]))
    num_sequences = len(recurrence.starts) - 1
    _gated_delta[(num_sequences, heads.num_value_heads, triton.cdiv(heads.value_size, _COLUMNS))](
        x,
        gates,
        log_rates,
        step_bias,
        states,
        recurrence.starts,
        recurrence.sources,
        recurrence.writes,
        out,
        x.stride(0),
        gates.stride(0),
        states.stride(0),
        KEY_HEADS=heads.num_key_heads,
        KEY=heads.key_size,
        VALUE_HEADS=heads.num_value_heads,
        VALUE=heads.value_size,
        PADDED_KEY=triton.next_power_of_2(heads.key_size),
        COLUMNS=_COLUMNS,
        QUERY_SCALE=heads.key_size**-0.5,
        num_warps=2,
        enable_fp_fusion=True,
    )
    return out


@triton.jit
def _gated_delta(
    x,
    gates,
    log_rates,
    step_bias,
    states,
    starts,
    sources,
    writes,
    out,
    x_stride,
    gate_stride,
    slot_stride,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
):
    sequence, head = tl.program_id(0), tl.program_id(1)
    dims = tl.arange(0, PADDED_KEY)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    real = (dims < KEY)[:, None] & (columns < VALUE)[None, :]
    held = states + (head * KEY + dims)[:, None] * VALUE + columns[None, :]
    queries = x + head // (VALUE_HEADS // KEY_HEADS) * KEY + dims
    vals = x + 2 * KEY_HEADS * KEY + head * VALUE + columns
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + head)

    row = tl.load(starts + sequence).to(tl.int64)
    end = tl.load(starts + sequence + 1)
    source = tl.load(sources + row).to(tl.int64)
    state = tl.zeros((PADDED_KEY, COLUMNS), tl.float32)
    if source >= 0:
        state = tl.load(held + source * slot_stride, mask=real, other=0.0)
    while row < end:
        query = _unit(queries + row * x_stride, dims < KEY) * QUERY_SCALE
        key = _unit(queries + row * x_stride + KEY_HEADS * KEY, dims < KEY)
        val = tl.load(vals + row * x_stride, mask=columns < VALUE, other=0.0).to(tl.float32)
        step = tl.load(gates + row * gate_stride + head).to(tl.float32) + bias
        strength = tl.load(gates + row * gate_stride + VALUE_HEADS + head).to(tl.float32)
        softplus = tl.maximum(step, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(step)))
        state *= tl.exp(-rate * softplus)
        change = (val - tl.sum(state * key, 0)) / (1.0 + tl.exp(-strength))
        state += key * change[None, :]
        mixed = tl.sum(state * query, 0).to(out.dtype.element_ty)
        tl.store(out + (row * VALUE_HEADS + head) * VALUE + columns, mixed, mask=columns < VALUE)
        slot = tl.load(writes + row).to(tl.int64)
        if slot >= 0:
            tl.store(held + slot * slot_stride, state, mask=real)
        row += 1


@triton.jit
def _unit(pointers, real):
    """One head at unit length, as a column."""
    head = tl.load(pointers, mask=real, other=0.0).to(tl.float32)
    return (head / tl.sqrt(tl.sum(head * head, 0) + 1e-6))[:, None]
