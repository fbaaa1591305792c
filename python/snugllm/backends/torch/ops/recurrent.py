"""The recurrent ops in plain torch. They are the reference for their Triton kernels."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from snugllm.backends.torch.footprint import PLAIN_DELTA_ROWS
from snugllm.backends.torch.ops.elementwise import activate
from snugllm.backends.torch.step.recurrence import Recurrence
from snugllm.graph.ops import Activation
from snugllm.graph.recurrent import DeltaHeads


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
    states: Tensor,
    recurrence: Recurrence,
) -> Tensor:
    """`weight` is `[width or 1, taps]`, and `states` `[slots, taps - 1, width]`."""
    total = _filter(x, weight, states, recurrence)
    if bias is not None:
        total.add_(bias)
    return (activate(total, activation) if activation else total).to(x.dtype)


def _filter(x: Tensor, weight: Tensor, states: Tensor, recurrence: Recurrence) -> Tensor:
    x, num_kept, writers = x.float(), states.shape[1], recurrence.writers
    ages, sources = recurrence.ages, recurrence.sources
    total = x * weight.select(1, num_kept)
    kept = [x.index_select(0, writers)]
    for delay in range(1, num_kept + 1):
        stored = states[sources.clamp_min(0), (ages + (num_kept - delay)).clamp_max(num_kept - 1)]
        stored.masked_fill_((sources < 0).unsqueeze(1), 0)
        seen = torch.where((ages < delay).unsqueeze(1), stored, x.roll(delay, 0))
        total.addcmul_(seen, weight.select(1, num_kept - delay))
        kept.insert(0, seen.index_select(0, writers))
    if num_kept:
        states.index_put_((recurrence.writes.index_select(0, writers),), torch.stack(kept[1:], 1))
    return total


def gated_delta(
    x: Tensor,
    gates: Tensor,
    log_rates: Tensor,
    step_bias: Tensor,
    heads: DeltaHeads,
    states: Tensor,
    recurrence: Recurrence,
) -> Tensor:
    """`states` is `[slots, value heads, key size, value size]`."""
    out = x.new_empty((len(x), heads.widths[2]))
    ages, sources, writes = (
        each.tolist() for each in (recurrence.ages, recurrence.sources, recurrence.writes)
    )
    # A chunk ends where a slot is written.
    ends = [
        row + 1
        for row, age in enumerate(ages)
        if writes[row] >= 0 or (age + 1) % PLAIN_DELTA_ROWS == 0
    ]
    for first, end in pairwise([0, *ends]):
        if ages[first] == 0:
            state = states[sources[first]] if sources[first] >= 0 else torch.zeros_like(states[0])
        steps, strengths = gates[first:end].float().T.chunk(2)
        log_decays = -log_rates.exp()[:, None] * functional.softplus(steps + step_bias[:, None])
        qkv = _by_head(x[first:end].float(), heads)
        mixed, state = _advance(state, *qkv, log_decays, strengths.sigmoid())
        out[first:end] = mixed.transpose(0, 1).flatten(1)
        if writes[end - 1] >= 0:
            states[writes[end - 1]] = state
    return out


def _by_head(x: Tensor, heads: DeltaHeads) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each as `[value heads, rows, size]`."""

    def unit(part: Tensor) -> Tensor:
        part = torch.unflatten(part, 1, (-1, heads.key_size)).transpose(0, 1)
        part = part * (part.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        return part.repeat_interleave(heads.num_value_heads // heads.num_key_heads, 0)

    queries, keys, vals = torch.split(x, list(heads.widths), 1)
    vals = torch.unflatten(vals, 1, (-1, heads.value_size)).transpose(0, 1)
    return unit(queries) * heads.key_size**-0.5, unit(keys), vals


def _advance(
    state: Tensor,
    queries: Tensor,
    keys: Tensor,
    vals: Tensor,
    log_decays: Tensor,
    strengths: Tensor,
) -> tuple[Tensor, Tensor]:
    """A chunk's outputs, and the state after it.

    Each row's change to the state is linear in the changes before, so one triangular system gives
    them all.
    """
    # Differences of these sums would cancel badly in float32.
    totals = log_decays.double().cumsum(1).unsqueeze(2)
    since_start, strengths = totals.exp().float(), strengths.unsqueeze(2)
    between = (totals - totals.mT).exp().tril().float()
    changes = torch.linalg.solve_triangular(
        strengths * between * (keys @ keys.mT),
        strengths * (vals - since_start * (keys @ state)),
        upper=False,
        unitriangular=True,
    )
    mixed = since_start * (queries @ state) + (between * (queries @ keys.mT)) @ changes
    return mixed, since_start[:, -1:] * state + (keys * between[:, -1:].mT).mT @ changes
