"""Finds the KV cache's ceiling, and divides a cache among its groups' pools and its states."""

import math
import os
from dataclasses import replace

from snugllm._native import blocks_needed
from snugllm.errors import ConfigError
from snugllm.memory.estimate import Sizes
from snugllm.memory.pricing.costs import Costs
from snugllm.record import record

KV_SPACE = "VLLM_CPU_KVCACHE_SPACE"
_GIB = 1 << 30
_DEFAULT_CPU_BYTES = 4 * _GIB
# Slots are numbered in int32.
_MAX_TOKENS = 1 << 30
# Snapshots of a small state are not rationed below this.
_SNAPSHOT_BYTES = 64 << 20


@record
class Ceiling:
    """The most that one rank's KV cache may take. With neither figure, it takes what is left."""

    setting: str | None = None
    """What the user gave it with. Such a size is never shrunk to fit."""
    num_bytes: int | None = None
    num_blocks: int | None = None


def find_ceiling(costs: Costs) -> Ceiling:
    args, target = costs.args, costs.target
    if costs.model.pools:
        return Ceiling()
    if args.num_gpu_blocks_override:
        return Ceiling("num_gpu_blocks_override", num_blocks=args.num_gpu_blocks_override)
    if not target.on_cuda and (text := os.environ.get(KV_SPACE, "").strip()):
        return Ceiling(KV_SPACE, _parse_gib(text))
    if args.kv_cache_memory_bytes is not None:
        return Ceiling("kv_cache_memory_bytes", args.kv_cache_memory_bytes)
    if target.on_cuda or target.budget_bytes is not None:
        return Ceiling()
    return Ceiling(num_bytes=_DEFAULT_CPU_BYTES)


def _parse_gib(text: str) -> int:
    try:
        gib = float(text)
    except ValueError:
        gib = math.nan
    if not 0 < gib < 1 << 20:
        raise ConfigError(
            f"{KV_SPACE}={text} is not valid. Give the KV cache's size in GiB, as a number above 0 "
            "such as 4 or 0.5, or unset it."
        )
    return int(gib * _GIB)


def count_snapshots(state_slots: int, max_num_seqs: int) -> int:
    """How many of the slots the prefix cache may keep: a third, or all that no sequence needs."""
    return max(state_slots - max_num_seqs, (state_slots + 1) // 3)


class Pools:
    """The caches that one shape may have, in rising order of one `level`.

    At the lowest level each pool holds one full-length sequence, and at the highest all that
    `max_num_seqs` of them can use. In between, every pool holds `level` blocks as far as those
    bounds allow, because a sequence shorter than a window needs as many in each. Recurrent state
    gets as many bytes as `level` blocks take, and a `max_num_seqs` that is unset follows its slots.
    """

    def __init__(self, costs: Costs, sizes: Sizes) -> None:
        self._costs, self._sizes, self._groups = costs, sizes, costs.model.kv_groups
        self._least = self._blocks_for(1)
        self._sequence_blocks = -(-sizes.max_model_len // costs.block_size)
        self._slots_per_block = 0.0
        self._least_slots = self._most_slots = 0
        highest = sizes.max_num_seqs * self._sequence_blocks
        if slot_bytes := costs.state_bytes[0]:
            self._slots_per_block = costs.block_size * sum(costs.kv_bytes_per_token[0]) / slot_bytes
            self._least_slots, self._most_slots = self._bound_slots(slot_bytes, highest)
            highest = max(highest, int(self._most_slots / self._slots_per_block) + 1)
        self.highest = min(highest, _MAX_TOKENS // costs.block_size)

    def at(self, level: int) -> Sizes:
        args, num_seqs = self._costs.args, self._sizes.max_num_seqs
        slots = min(self._most_slots, max(self._least_slots, int(level * self._slots_per_block)))
        if slots and not args.max_num_seqs:
            kept = count_snapshots(slots, slots) if args.enable_prefix_caching else 0
            num_seqs = num_seqs if slots == self._most_slots else min(num_seqs, slots - kept)
        sequences, usable = level // self._sequence_blocks, self._blocks_for(num_seqs)
        num_blocks = tuple(
            max(least, min(most, least * sequences if group.cross_tokens else level))
            for group, least, most in zip(self._groups, self._least, usable, strict=True)
        )
        return replace(self._sizes, max_num_seqs=num_seqs, num_blocks=num_blocks, state_slots=slots)

    def is_full(self) -> bool:
        """Whether the sizes have all the blocks that their sequences can use, and a slot each."""
        sizes = self._sizes
        short = 0 < sizes.state_slots < sizes.max_num_seqs
        return not short and sizes.num_blocks == self.at(self.highest).num_blocks

    def count_sequences(self) -> float:
        """How many full-length sequences the sizes' own cache holds at once."""
        pairs = zip(self._sizes.num_blocks, self._least, strict=True)
        by_blocks = min((count / least for count, least in pairs), default=0)
        return min(self._sizes.state_slots or math.inf, by_blocks)

    def _blocks_for(self, num_seqs: int) -> list[int]:
        return [
            blocks_needed(
                group,
                block_size=self._costs.block_size,
                num_tokens=self._sizes.max_model_len,
                max_num_batched_tokens=self._sizes.max_num_batched_tokens,
                num_seqs=num_seqs,
            )
            for group in self._groups
        ]

    def _bound_slots(self, slot_bytes: int, most_blocks: int) -> tuple[int, int]:
        args, most = self._costs.args, self._sizes.max_num_seqs
        if args.enable_prefix_caching:
            most += max(4 + most // 2, min(_SNAPSHOT_BYTES // slot_bytes, most_blocks))
        if args.num_gpu_blocks_override:
            return most, most
        if (args.max_model_len or -1) > 0:
            return 1, most
        # A length that is fitted leaves the slots a quarter of the cache, and soon the three that
        # a chat needs: its own, the snapshot that it starts from, and the one that it leaves.
        worth = int(self._sequence_blocks * self._slots_per_block)
        return min(most, max(min(3, 1 + worth), worth // 3)), most
