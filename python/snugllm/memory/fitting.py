"""Chooses the sizes that the user left unset, so that they fit. Given ones are never changed."""

import os
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from snugllm.config.multimodal import parse_cache_bytes
from snugllm.config.sizes import format_size
from snugllm.errors import ConfigError
from snugllm.memory.estimate import Sizes
from snugllm.memory.pricing.costs import Costs
from snugllm.memory.pricing.kv_pools import KV_SPACE, Pools, find_ceiling
from snugllm.memory.pricing.runtime import EXTRA_CONSTRAINT_BYTES, MIB

_MEDIA_CACHE_BYTES = 4096 * MIB
_SMALLEST_STEP = 32
# An engine with less context than this would start only to refuse ordinary prompts.
_SHORTEST_LENGTH = 128
# When memory is short, a larger step and the media cache may each take this share of the cache's.
_STEP_SHARE = 1 / 4
_MEDIA_CACHE_SHARE = 1 / 8
# What structured outputs get of the room, beyond the least that they need.
_CONSTRAINT_SHARE = 1 / 16


class Fitter:
    """Searches three things: a rung, which halves the step each time; the length; the KV level."""

    def __init__(self, costs: Costs) -> None:
        self.costs, self._args = costs, costs.args
        self.ceiling = find_ceiling(costs)
        self._media_cache = parse_cache_bytes(self._args.mm_processor_cache_gb)
        self._lengths = self._allowed_lengths()
        self._has_media = costs.media(self._lengths[-1]) is not None
        self._step = (2048 if costs.serving else 8192) if costs.target.on_cuda else 512
        self._rungs = range((self._step // _SMALLEST_STEP).bit_length())
        # Few offline programs use structured outputs, so there they must leave some of the room.
        self._room_for_grammar = costs.grammar_bytes * (2 if costs.serving else 3) // 2
        self.preferred = self._grow(0, self._under_ceiling)
        """The sizes with memory to spare. None if the ceiling cannot hold one sequence."""

    def fit(self) -> Sizes:
        """The best sizes that fit. If none do, the smallest, for which `problem` has a reason."""
        least = self.least()
        return least if self.problem(least) else self._fit_beside(least, self._grammar_share(least))

    def grammar_shortfall(self, sizes: Sizes) -> int:
        """How much higher the limit must be for structured outputs to have room."""
        return 0 if self._grammar_room(sizes) >= self.costs.grammar_bytes else self._grammar_lack()

    def grammar_bytes(self, sizes: Sizes) -> int:
        """What their worker may take, or else what it would need."""
        least = self.costs.grammar_bytes
        most = least and least + EXTRA_CONSTRAINT_BYTES
        return int(max(least, min(most, self._grammar_room(sizes))))

    def least(self) -> Sizes:
        """The smallest sizes that keep to what the user gave."""
        if self.ceiling.setting and self.preferred:
            return self._keeping_cache(self.preferred)[-1]
        return self._smallest(self._rungs[-1], self._lengths[0])

    def defaults(self, length: int) -> Sizes:
        """Every size but the KV cache's, as it is when memory is no object."""
        shape = self._shape(0, length)
        unset = self._has_media and self._media_cache is None
        return replace(shape, mm_processor_cache_bytes=_MEDIA_CACHE_BYTES) if unset else shape

    def problem(self, sizes: Sizes) -> str | None:
        """Why these sizes cannot run, if they cannot."""
        costs, ceiling, target = self.costs, self.ceiling, self.costs.target
        if not self._under_ceiling(sizes):
            return self._explain_small_cache(sizes)
        ranks = costs.estimates(sizes)
        needed = target.needed_bytes(ranks)
        limit = f"the limit is {format_size(target.limit_bytes)} ({target.limit_source})"
        cure = f" Lower {KV_SPACE}, or unset it." if ceiling.setting == KV_SPACE else ""
        if needed > target.limit_bytes:
            scope = " for all ranks" if target.pooled else " for each rank" * (len(ranks) > 1)
            short = format_size(needed - target.limit_bytes)
            return f"It needs {format_size(needed)}{scope}, but {limit}: {short} too little.{cure}"
        if (
            target.budget_bytes
            and ceiling.setting
            and (ceiling.num_bytes or 0) > target.budget_bytes
        ):
            asked = format_size(ceiling.num_bytes or 0)
            return f"{ceiling.setting} gives the KV cache {asked}, but {limit}.{cure}"
        if not target.holds(ranks):
            host = format_size(sum(rank.host_bytes for rank in ranks))
            available = format_size(target.host_limit_bytes or 0)
            return f"It needs {host} of RAM beside the GPU, but {available} is available."
        return None

    def _spare(self, sizes: Sizes) -> float:
        return self.costs.target.spare_host_bytes(self.costs.estimates(sizes))

    def _running_spare(self, sizes: Sizes) -> float:
        """Once the weights have been read."""
        ranks = self.costs.estimates(sizes)
        return self.costs.target.spare_host_bytes(ranks) + ranks[0].loading_bytes

    def _grammar_room(self, sizes: Sizes) -> float:
        paging = self.costs.paging
        return self._running_spare(sizes) + (paging.spare_bytes if paging else 0)

    def _grammar_lack(self) -> int:
        return int(self._room_for_grammar - self._running_spare(self.least()))

    def _grammar_share(self, least: Sizes) -> int:
        """What fitting leaves for structured outputs."""
        grammar = self.costs.grammar_bytes
        beyond = self._running_spare(least) - self._room_for_grammar
        if not grammar or beyond < 0:
            return 0
        return grammar + int(min(EXTRA_CONSTRAINT_BYTES, beyond * _CONSTRAINT_SHARE))

    def _fit_beside(self, least: Sizes, grammar: int) -> Sizes:
        if not self._has_media or self._media_cache is not None:
            return self._fit(least, least.mm_processor_cache_bytes, grammar)
        # The media cache gives way first, but keeps a share even when the KV cache is short.
        spare = max(0, self._spare(least) - grammar)
        share = int(min(_MEDIA_CACHE_BYTES, spare * _MEDIA_CACHE_SHARE))
        sizes = self._fit(least, share, grammar)
        # Offline, structured outputs get more than they need only once the media cache is whole.
        kept = grammar if self.costs.serving else min(grammar, self.costs.grammar_bytes)
        cache = int(min(_MEDIA_CACHE_BYTES, share + max(0, self._spare(sizes) - kept)))
        return replace(sizes, mm_processor_cache_bytes=cache)

    def _fit(self, least: Sizes, media_cache: int, host_margin: int) -> Sizes:
        costs = self.costs

        def with_cache(sizes: Sizes) -> Sizes:
            return replace(sizes, mm_processor_cache_bytes=media_cache)

        def allowed(sizes: Sizes) -> bool:
            if not self._under_ceiling(sizes):
                return False
            ranks = costs.estimates(with_cache(sizes))
            return costs.target.holds(ranks, max(0, host_margin - ranks[0].loading_bytes))

        if self.preferred and allowed(self.preferred):
            return with_cache(self.preferred)
        if self.ceiling.setting and self.preferred:
            return with_cache(next(filter(allowed, self._keeping_cache(self.preferred)), least))
        best = least
        for rung in self._rungs:
            if sizes := self._grow(rung, allowed):
                best = sizes
                if self._step_is_modest(sizes):
                    break
        return with_cache(best)

    def _step_is_modest(self, sizes: Sizes) -> bool:
        smallest = self._shape(self._rungs[-1], sizes.max_model_len)
        estimate = self.costs.estimates(sizes)[0]
        smallest = replace(smallest, num_blocks=sizes.num_blocks, state_slots=sizes.state_slots)
        floor = self.costs.estimates(smallest)[0]
        if estimate.peak_bytes - floor.peak_bytes <= estimate.kv_cache_bytes * _STEP_SHARE:
            return True
        return sizes.max_model_len == self._lengths[-1] and Pools(self.costs, sizes).is_full()

    def _keeping_cache(self, preferred: Sizes) -> list[Sizes]:
        """Smaller and smaller steps, with enough sequences to use the cache that was asked for."""
        length = preferred.max_model_len
        sequences = min(
            preferred.max_num_seqs, -(-max(preferred.num_blocks) * self.costs.block_size // length)
        )
        shapes = (self._shape(rung, length, sequences) for rung in self._rungs)
        return [self._fill(shape, self._under_ceiling) for shape in shapes]

    def _grow(self, rung: int, allowed: Callable[[Sizes], bool]) -> Sizes | None:
        """The longest length that is allowed on a rung, with the largest cache."""
        lengths = self._lengths
        index = _last(len(lengths), lambda i: allowed(self._smallest(rung, lengths[i])))
        if index < 0:
            return None
        return self._fill(self._shape(rung, lengths[index]), allowed)

    def _fill(self, shape: Sizes, allowed: Callable[[Sizes], bool]) -> Sizes:
        pools = Pools(self.costs, shape)
        return pools.at(_last(pools.highest + 1, lambda level: allowed(pools.at(level))))

    def _smallest(self, rung: int, length: int) -> Sizes:
        return Pools(self.costs, self._shape(rung, length)).at(0)

    def _shape(self, rung: int, length: int, least_seqs: int = 1) -> Sizes:
        """Every size but the KV cache's."""
        args, costs = self._args, self.costs
        step = self._step >> rung
        most_seqs = 128 if costs.serving and not costs.target.on_cuda else 256
        seqs = args.max_num_seqs or max(least_seqs, min(most_seqs, step // 2))
        media = costs.media(length)
        span = min(media.min_step_tokens, length) if media else 1
        tokens = args.max_num_batched_tokens or max(
            min(step, seqs * length), seqs, span if costs.chunks_prompts else length
        )
        if tokens < span:
            raise ConfigError(
                f"max_num_batched_tokens is {tokens}, but this model reads an image's {span} "
                f"tokens in one step. Raise it to {span}, or turn images off."
            )
        if tokens < length and costs.model.pools:
            raise ConfigError(
                f"max_num_batched_tokens is {tokens}, but a pooling model reads each input in one "
                f"step. Raise it to max_model_len, which is {length}."
            )
        seqs = min(seqs, tokens)
        rows = step // 16 if costs.target.backend == "native" else max(16, min(seqs, 256))
        queue = 0
        if costs.serving:
            largest, smallest = (256 * MIB, 32 * MIB) if media else (32 * MIB, 8 * MIB)
            queue = args.max_queued_bytes or max(largest >> rung, smallest)
        cache = (self._media_cache or 0) if media else 0
        return Sizes(length, seqs, tokens, min(rows, tokens), queue, (), cache)

    def _under_ceiling(self, sizes: Sizes) -> bool:
        ceiling = self.ceiling
        if ceiling.num_blocks is not None:
            return max(sizes.num_blocks) <= ceiling.num_blocks
        if ceiling.num_bytes is None:
            return True
        return max(self.costs.kv_bytes(sizes)) <= ceiling.num_bytes

    def _allowed_lengths(self) -> "_Lengths":
        args, longest = self._args, self.costs.config.max_position
        block, given = self.costs.block_size, args.max_model_len
        if given is not None and given > 0:
            if given > longest and os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0") in (
                "",
                "0",
            ):
                raise ConfigError(
                    f"max_model_len is {given:,}, but {args.model} takes at most {longest:,} "
                    f"tokens. Set it to {longest} or less. VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 lifts "
                    "this check, though the model's output past its limit is likely nonsense."
                )
            return _Lengths(given, given, block)
        if not self.costs.chunks_prompts and args.max_num_batched_tokens:
            longest = min(longest, args.max_num_batched_tokens)
        shortest = max(2, block) if given == -1 or self.ceiling.setting else _SHORTEST_LENGTH
        if given is None and self.costs.config.hf.get("is_encoder_decoder"):
            # A transcript has no place to say that words are missing, and its context is small.
            shortest = longest
        return _Lengths(min(shortest, longest), longest, block)

    def _explain_small_cache(self, sizes: Sizes) -> str:
        ceiling = self.ceiling
        subject = f"One sequence of {sizes.max_model_len:,} tokens needs"
        if ceiling.num_blocks is not None:
            return (
                f"{subject} {max(sizes.num_blocks):,} blocks, but {ceiling.setting} is "
                f"{ceiling.num_blocks:,}."
            )
        needed = max(self.costs.kv_bytes(sizes))
        cure = ""
        if ceiling.setting == KV_SPACE:
            cure = f" Raise it to {-(-needed * 100 // (1 << 30)) / 100:g}, or unset it."
        return (
            f"{subject} {format_size(needed)} of KV cache, but "
            f"{ceiling.setting or 'the default ceiling'} allows "
            f"{format_size(ceiling.num_bytes or 0)}.{cure}"
        )


class _Lengths:
    """From the shortest to the longest, by whole blocks."""

    def __init__(self, shortest: int, longest: int, block_size: int) -> None:
        self._shorter = range(-(-shortest // block_size) * block_size, longest, block_size)
        self._longest = longest

    def __len__(self) -> int:
        return len(self._shorter) + 1

    def __getitem__(self, index: int) -> int:
        return self._shorter[index] if 0 <= index < len(self._shorter) else self._longest


def _last(count: int, holds: Callable[[int], bool]) -> int:
    """The last index for which a condition holds that never holds again once broken, or -1."""
    if holds(count - 1):
        return count - 1
    return bisect_left(range(count - 1), True, key=lambda index: not holds(index)) - 1
