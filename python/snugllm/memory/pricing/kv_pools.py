"""Finds the KV cache's ceiling, and divides a cache among its groups' pools."""

import math
import os
from dataclasses import dataclass

from snugllm._native import blocks_needed
from snugllm.errors import ConfigError
from snugllm.memory.estimate import Sizes
from snugllm.memory.pricing.costs import Costs

KV_SPACE = "VLLM_CPU_KVCACHE_SPACE"
_GIB = 1 << 30
_DEFAULT_CPU_BYTES = 4 * _GIB
# Slots are numbered in int32.
_MAX_TOKENS = 1 << 30


@dataclass(frozen=True)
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


class Pools:
    """The block counts that a cache may have, in rising order of one `level`.

    At the lowest level each pool holds one full-length sequence, and at the highest all that
    `max_num_seqs` of them can use. In between, every pool holds `level` blocks as far as those
    bounds allow, because a sequence shorter than a window needs as many in each.
    """

    def __init__(self, costs: Costs, sizes: Sizes) -> None:
        self._groups = costs.model.kv_groups
        self._least, self._most = (
            [
                blocks_needed(
                    group,
                    block_size=costs.block_size,
                    num_tokens=sizes.max_model_len,
                    max_num_batched_tokens=sizes.max_num_batched_tokens,
                    num_seqs=num_seqs,
                )
                for group in self._groups
            ]
            for num_seqs in (1, sizes.max_num_seqs)
        )
        self._sequence_blocks = -(-sizes.max_model_len // costs.block_size)
        self.highest = min(
            sizes.max_num_seqs * self._sequence_blocks, _MAX_TOKENS // costs.block_size
        )

    def at(self, level: int) -> tuple[int, ...]:
        sequences = level // self._sequence_blocks
        return tuple(
            max(least, min(most, least * sequences if group.cross_tokens else level))
            for group, least, most in zip(self._groups, self._least, self._most, strict=True)
        )

    def count_sequences(self, num_blocks: tuple[int, ...]) -> float:
        """How many full-length sequences the pools hold at once."""
        pools = zip(num_blocks, self._least, strict=True)
        return min((count / least for count, least in pools), default=0)
