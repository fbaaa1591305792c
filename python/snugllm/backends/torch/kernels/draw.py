# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Temperature, min-p, top-k, top-p and the draw in one launch, with no sort.

A pass over a row races the tokens that precede a cut, and weighs them. If the winner proves to lie
outside the nucleus it becomes the cut, so top-p takes two or three passes on average.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.arrays import Array
from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.kernels.launching import launch, take_turn


def peak(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Has the signature of `sampler.peak`."""
    num_rows, vocab_size = logits.shape
    tokens = logits.new_empty(num_rows, dtype=torch.int32)
    peaks = logits.new_empty(num_rows, dtype=torch.float32)
    launch(
        _peak, (num_rows,),
        tokens, peaks, logits, logits.stride(0), vocab_size,
        min(8192, launching.padded(vocab_size)), num_warps=32,
    )  # fmt: skip
    return peaks, tokens


def draw(
    logits: Tensor, given: Mapping[str, Tensor], on_host: Mapping[str, Array], peaks: Tensor
) -> Tensor:
    """Has the signature of `sampler.draw`, whose token it gives."""
    num_rows, vocab_size = logits.shape
    most = int(on_host["top_k"].max())
    out = logits.new_empty(num_rows, dtype=torch.int32)
    launch(
        _draw,
        (num_rows,),
        out,
        logits,
        peaks,
        given["shaping"],
        given["random"],
        given["top_k"],
        logits.topk(most).values if most else peaks,
        most,
        VOCAB=vocab_size,
        BLOCK=min(4096, launching.padded(vocab_size)),
        num_warps=16,
    )
    return out


@triton.jit
def _peak(
    tokens, peaks, logits, stride, VOCAB: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    take_turn(EARLY)
    row = tl.program_id(0).to(tl.int64)
    best, starts = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * stride + ids, mask=ids < VOCAB).to(tl.float32)
        values = tl.where(ids < VOCAB, tl.where(values == values, values, float("inf")), best)
        starts = tl.where(values > best, start, starts)
        best = tl.maximum(values, best)
    most = tl.max(best, 0)
    token = tl.min(tl.where(best == most, starts + tl.arange(0, BLOCK), VOCAB), 0)
    tl.store(peaks + row, most)
    tl.store(tokens + row, tl.where(tl.abs(most) < float("inf"), token, -1))


@triton.jit(do_not_specialize=["num_ranked"])
def _draw(
    out,
    logits,
    peaks,
    shaping,
    keys,
    top_ks,
    ranked,
    num_ranked,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    row, num_rows = tl.program_id(0), tl.num_programs(0)
    logits += row.to(tl.int64) * VOCAB
    peak, key, top_k = tl.load(peaks + row), tl.load(keys + row), tl.load(top_ks + row)
    temperature = tl.maximum(tl.load(shaping + row), 1e-30)
    min_p, top_p = tl.load(shaping + num_rows + row), tl.load(shaping + 2 * num_rows + row)
    cut, cut_id = tl.full((), float("-inf"), tl.float32), tl.full((), 0, tl.int32)
    if top_k > 0:
        cut = tl.load(ranked + row.to(tl.int64) * num_ranked + top_k - 1)
        cut_id = _after_ties(logits, cut, top_k, VOCAB, BLOCK)
    weight, winner = _race(logits, peak, temperature, min_p, key, cut, cut_id, VOCAB, BLOCK)
    nucleus = weight.to(tl.float64) * top_p
    is_open = (top_p < 1) & (weight > 0)
    while is_open:
        value = tl.load(logits + winner)
        before, other = _race(logits, peak, temperature, min_p, key, value, winner, VOCAB, BLOCK)
        is_open = (before.to(tl.float64) >= nucleus) & (before > 0)
        winner = tl.where(is_open, other, winner)
    tl.store(out + row, winner)


@triton.jit
def _after_ties(logits, value, count, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The id after the `count`th token, whose logit is `value`. Lower ids go first among equals."""
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        count -= tl.sum(
            (tl.load(logits + ids, mask=ids < VOCAB, other=value) > value).to(tl.int32), 0
        )
    end = tl.full((), 0, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        tied = (tl.load(logits + ids, mask=ids < VOCAB, other=float("nan")) == value).to(tl.int32)
        end += tl.sum((tl.cumsum(tied, 0) - tied < count).to(tl.int32), 0)
        count -= tl.sum(tied, 0)
    return end


@triton.jit
def _race(
    logits, peak, temperature, min_p, key, cut, cut_id, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """Of the tokens that precede the cut: their weight, in units of 2^-40, and their winner."""
    total = tl.zeros((BLOCK,), tl.int64)
    best = tl.full((BLOCK,), float("inf"), tl.float32)
    winners = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(logits + ids, mask=ids < VOCAB, other=float("-inf"))
        weights = tl.exp((values - peak) / temperature)
        kept = ((values > cut) | (values == cut) & (ids < cut_id)) & (weights >= min_p)
        total += (tl.where(kept, weights, 0.0) * 2.0**40).to(tl.int64)
        bits = _mix(_mix(ids.to(tl.uint32)) + key.to(tl.uint32))
        share = (bits.to(tl.float32) + 0.5) * 2.0**-32
        times = (
            tl.where(share < 2.0**-12, share, -tl.log(tl.maximum(1 - share, 2.0**-25))) / weights
        )
        winners = tl.where(kept & (times < best), ids, winners)
        best = tl.where(kept & (times < best), times, best)
    winner = tl.min(tl.where(best == tl.min(best, 0), winners, VOCAB - 1), 0)
    return tl.sum(total, 0), winner


@triton.jit
def _mix(bits):
    bits = (bits ^ bits >> 16) * 0x21F0AAAD
    bits = (bits ^ bits >> 15) * 0x735A2D97
    return bits ^ bits >> 15
