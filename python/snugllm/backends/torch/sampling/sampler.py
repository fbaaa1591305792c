"""The device's half of sampling. It reads nothing back, so it never waits for the step."""

from collections.abc import Mapping
from math import inf

import torch
from torch import Tensor

from snugllm.arrays import Array

# Probabilities are summed as integers, in units of 2**-40 of the largest. A GPU's float sums
# vary from run to run, which could move the edge of the nucleus.
_UNITS = float(1 << 40)


def sample(
    logits: Tensor,
    given: Mapping[str, Tensor],
    on_host: Mapping[str, Array],
    previous: Tensor,
    with_triton: bool = False,
) -> Tensor:
    """An int32 token for each row, or -1. `logits` is left as it is.

    `given` is `history.sampling_arrays` on the device, and `previous` the last step's tokens.
    """
    if given:
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if "masks" in given:
        _mask(logits, given["mask_rows"], given["masks"])
    if "biases" in given:
        logits.view(-1).index_add_(0, given["bias_places"], given["biases"])
    if "bans" in given:
        sources, triggers, places = given["bans"]
        banned = previous.index_select(0, sources) == triggers
        logits.view(-1).index_add_(
            0, places, logits.new_zeros(len(places)).masked_fill_(banned, -inf)
        )
    if "penalties" in given:
        _penalise(logits, given, previous)
    if "pool_starts" in given:
        _pool(logits, given["pool_starts"])
    if with_triton:
        from snugllm.backends.torch.kernels import draw as kernels
    peaks, tokens = (kernels.peak if with_triton else peak)(logits)
    if "shaping" in given:
        drawn = (kernels.draw if with_triton else draw)(logits, given, on_host, peaks)
        tokens = torch.where((given["shaping"].select(0, 0) > 0) & (tokens >= 0), drawn, tokens)
    return tokens


def peak(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest logit, and its first token, or -1 if that logit is not finite."""
    peaks, tokens = logits.max(1)
    return peaks, tokens.masked_fill_(~peaks.isfinite(), -1).int()


def top_logprobs(
    logits: Tensor, tokens: Tensor, count: int, listed: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Ids and logprobs of each row's token, its `count` likeliest and its `listed`; its rank."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    # Keys that order as the logits do, with lower ids first among equals.
    bits = (logits.float() + 0).view(torch.int32)
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long().mul_(1 << 32)
    keys.sub_(torch.arange(logits.shape[1], device=logits.device))
    ids = tokens.clamp_min(0).long().unsqueeze(1)
    ranks = (keys > keys.gather(1, ids)).sum(1) + 1
    if count:
        ids = torch.cat((ids, keys.topk(min(count, logits.shape[1])).indices), 1)
    if listed is not None:
        ids = torch.cat((ids, listed.long()), 1)
    return ids.int(), logprobs.gather(1, ids), ranks


def _mask(logits: Tensor, rows: Tensor, words: Tensor) -> None:
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    bits = ((words.unsqueeze(2) >> shifts) & 1).flatten(1).narrow(1, 0, logits.shape[1])
    logits.index_copy_(0, rows.long(), logits.index_select(0, rows).masked_fill_(bits == 0, -inf))


def _penalise(logits: Tensor, given: Mapping[str, Tensor], previous: Tensor) -> None:
    tallies = torch.zeros_like(logits)
    tallies.view(-1).index_add_(0, given["tally_places"], given["tallies"])
    if "unread" in given:
        sources, bases = given["unread"]
        places = bases + previous.index_select(0, sources).clamp_min(0)
        tallies.view(-1).index_add_(0, places, tallies.new_ones(len(places)))
    repetition, frequency, presence = given["penalties"].unsqueeze(2)
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    torch.where(tallies > 0, repeated, logits, out=logits)
    counts = tallies.floor_()
    logits.sub_(counts * frequency).sub_(counts.clamp_max_(1).mul_(presence))


def _pool(logits: Tensor, starts: Tensor) -> None:
    others = torch.arange(logits.shape[1], device=logits.device) < starts.unsqueeze(1)
    best = logits.masked_fill(~others, -inf).amax(1, keepdim=True)
    pooled = logits.masked_fill(others, -inf).logsumexp(1, keepdim=True)
    logits.masked_fill_(others & (pooled > best), -inf)


def draw(
    logits: Tensor, given: Mapping[str, Tensor], on_host: Mapping[str, Array], peaks: Tensor
) -> Tensor:
    """The token whose random time is least for its weight. It may overwrite `logits`."""
    temperature, min_p, top_p = given["shaping"].unsqueeze(2)
    weights = logits.sub_(peaks.unsqueeze(1)).div_(temperature.clamp_min(1e-30)).exp_()
    weights.masked_fill_(weights < min_p, 0)
    vocab_size = weights.shape[1]
    top_ks, nucleus = on_host["top_k"], on_host["shaping"][2] < 1
    if num_ranked := vocab_size if (nucleus & (top_ks == 0)).any() else int(top_ks.max()):
        _keep_top(weights, num_ranked, given["top_k"].long().unsqueeze(1), top_p)
    bits = _mix(
        _mix(torch.arange(vocab_size, device=weights.device)) + given["random"].unsqueeze(1)
    )
    share = bits.float().add_(0.5).mul_(2.0**-32)
    times = torch.where(share < 2.0**-12, share, -(1 - share).clamp_min_(2.0**-25).log_())
    return times.div_(weights).argmin(1).int()


def _mix(bits: Tensor) -> Tensor:
    """A hash of the low 32 bits."""
    bits &= 0xFFFFFFFF
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits.bitwise_xor_(bits >> shift).mul_(factor).bitwise_and_(0xFFFFFFFF)
    return bits.bitwise_xor_(bits >> 15)


def _keep_top(weights: Tensor, num_ranked: int, top_k: Tensor, top_p: Tensor) -> None:
    """Applies top-k, then top-p. No row that uses either keeps more than `num_ranked` tokens."""
    whole = num_ranked == weights.shape[1]
    ranked = (weights.sort(1, descending=True) if whole else weights.topk(num_ranked)).values
    last = top_k.masked_fill(top_k == 0, num_ranked) - 1
    running = (ranked * _UNITS).long().cumsum_(1)
    wanted = (running.gather(1, last).double() * top_p).ceil().long()
    last = torch.where(top_p < 1, torch.searchsorted(running, wanted).minimum(last), last)
    least = ranked.gather(1, last) * ((top_k > 0) | (top_p < 1))
    # 16-bit logits often tie. Lower ids go first, so that top_k=1 is the greedy token.
    room = last + 1 - (ranked > least).sum(1, keepdim=True)
    tied = weights == least
    weights.masked_fill_((weights < least) | (tied & (tied.cumsum(1) > room)), 0)
