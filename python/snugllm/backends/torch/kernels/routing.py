# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Chooses each row's experts, sorts the choices, and sums their outputs, as `ops/experts.py`."""

from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.kernels.launching import launch, take_turn
from snugllm.backends.torch.ops import experts as plain
from snugllm.graph.experts import Route

_COLUMNS = 256


class Groups(plain.Groups):
    @cached_property
    def runs(self) -> tuple[Tensor, Tensor]:
        chosen = self.chosen
        choices = chosen.new_empty(chosen.numel(), dtype=torch.int32)
        starts = chosen.new_empty(self.num_held + 1, dtype=torch.int32)
        launch(
            _sort, (self.num_held + 1,),
            starts, choices, chosen, chosen.numel(), chosen.stride(0), self.first, chosen.shape[1],
            2048, num_warps=8,
        )  # fmt: skip
        return choices, starts


def route(op: Route, logits: Tensor, bias: Tensor | None, expert_scales: Tensor | None) -> Tensor:
    num_rows, num_experts = logits.shape
    out = logits.new_empty((num_rows, 2 * op.top_k), dtype=torch.float32)
    launch(
        _route,
        (num_rows,),
        out,
        logits,
        bias,
        expert_scales,
        float(op.eps),
        float(op.scale),
        logits.stride(0),
        SOFTMAX=op.scoring == "softmax",
        RENORMALISE=op.renormalise,
        EXPERTS=num_experts,
        PADDED=launching.padded(num_experts),
        TOP_K=op.top_k,
        PADDED_K=launching.padded(op.top_k),
        num_warps=1,
    )
    return out


def mix(outs: Tensor, weights: Tensor) -> Tensor:
    num_rows, top_k, width = outs.shape
    out = outs.new_empty((num_rows, width))
    launch(
        _mix, (num_rows, launching.count_tiles(width, _COLUMNS)),
        out, outs, weights, weights.stride(0), top_k, width, _COLUMNS, num_warps=1,
    )  # fmt: skip
    return out


@triton.jit
def _route(
    out,
    logits,
    bias,
    expert_scales,
    eps,
    scale,
    stride,
    SOFTMAX: tl.constexpr,
    RENORMALISE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    row, ids, places = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED), tl.arange(0, PADDED_K)
    real = ids < EXPERTS
    keys = tl.load(logits + row * stride + ids, mask=real, other=float("-inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(keys - tl.max(keys, 0))
        scores /= tl.sum(scores, 0)
    else:
        scores = tl.sigmoid(keys)
    if bias is not None:
        keys = scores + tl.load(bias + ids, mask=real, other=0.0)
    # Integers that order as the keys do, so that even NaNs give experts that exist.
    bits = keys.to(tl.int32, bitcast=True)
    TAKEN: tl.constexpr = -(2**31)
    ranks = tl.where(
        real, tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), TAKEN + 1), TAKEN
    )
    experts = tl.zeros((PADDED_K,), tl.int32)
    for place in tl.static_range(TOP_K):
        best = tl.min(tl.where(ranks == tl.max(ranks, 0), ids, PADDED), 0)
        experts = tl.where(places == place, best, experts)
        ranks = tl.where(ids == best, TAKEN, ranks)
    weights = tl.where(places < TOP_K, tl.gather(scores, experts, 0), 0.0)
    if RENORMALISE:
        weights /= tl.sum(weights, 0) + eps
    if expert_scales is not None:
        weights *= tl.load(expert_scales + experts)
    targets = out + row * 2 * TOP_K + places
    tl.store(targets, weights * scale, mask=places < TOP_K)
    tl.store(targets + TOP_K, experts.to(tl.float32), mask=places < TOP_K)


@triton.jit(do_not_specialize=["count"])
def _sort(
    starts,
    choices,
    chosen,
    count,
    stride,
    first,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    """A program counts the choices of lower experts, and then places its own expert's."""
    take_turn(EARLY)
    expert, lower = first + tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for base in range(0, count, BLOCK):
        at = base + tl.arange(0, BLOCK)
        ids = tl.load(chosen + at // TOP_K * stride + at % TOP_K, mask=at < count, other=1e9)
        lower += (ids < expert).to(tl.int32)
    place = tl.sum(lower, 0)
    tl.store(starts + tl.program_id(0), place)
    for base in range(0, count, BLOCK):
        at = base + tl.arange(0, BLOCK)
        ids = tl.load(chosen + at // TOP_K * stride + at % TOP_K, mask=at < count, other=1e9)
        own = (ids == expert).to(tl.int32)
        tl.store(choices + place + tl.cumsum(own, 0) - 1, at, mask=own > 0)
        place += tl.sum(own, 0)


@triton.jit
def _mix(
    out,
    outs,
    weights,
    stride,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for place in tl.static_range(TOP_K):
        values = tl.load(outs + (row * TOP_K + place) * WIDTH + columns, mask=columns < WIDTH)
        total += tl.load(weights + row * stride + place) * values.to(tl.float32)
    tl.store(out + row * WIDTH + columns, total.to(out.dtype.element_ty), mask=columns < WIDTH)
