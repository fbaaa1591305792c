# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Chooses each row's experts, and sums their outputs. The signatures are `ops/experts.py`'s."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.graph.experts import Route

_COLUMNS = 256


def route(op: Route, logits: Tensor, bias: Tensor | None, expert_scales: Tensor | None) -> Tensor:
    num_rows, num_experts = logits.shape
    out = logits.new_empty((num_rows, 2 * op.top_k), dtype=torch.float32)
    _route[(num_rows,)](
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
        PADDED=triton.next_power_of_2(num_experts),
        TOP_K=op.top_k,
        PADDED_K=triton.next_power_of_2(op.top_k),
        num_warps=1,
        enable_fp_fusion=True,
    )
    return out


def mix(outs: Tensor, weights: Tensor) -> Tensor:
    num_rows, top_k, width = outs.shape
    out = outs.new_empty((num_rows, width))
    _mix[(num_rows, triton.cdiv(width, _COLUMNS))](
        out, outs, weights, weights.stride(0), top_k, width, _COLUMNS, num_warps=1,
        enable_fp_fusion=True,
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
):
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


@triton.jit
def _mix(
    out,
    outs,
    weights,
    stride,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for place in tl.static_range(TOP_K):
        values = tl.load(outs + (row * TOP_K + place) * WIDTH + columns, mask=columns < WIDTH)
        total += tl.load(weights + row * stride + place) * values.to(tl.float32)
    tl.store(out + row * WIDTH + columns, total.to(out.dtype.element_ty), mask=columns < WIDTH)
