"""How heads, MLP widths and vocabularies are divided among ranks."""

from __future__ import annotations

import math

from snugllm.errors import ConfigError
from snugllm.graph.model import Shard
from snugllm.record import record


@record
class Split:
    """A run of one dimension for each rank. Runs repeat where ranks hold the same KV head."""

    runs: tuple[range, ...]
    rank: int

    @property
    def own(self) -> range:
        return self.runs[self.rank]

    @property
    def total(self) -> int:
        return self.runs[-1].stop

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(len(run) for run in self.runs)

    def scaled(self, factor: int) -> Split:
        runs = tuple(range(run.start * factor, run.stop * factor) for run in self.runs)
        return Split(runs, self.rank)

    def is_aligned(self, alignment: int | None) -> bool:
        return all(run.start % (alignment or self.total) == 0 for run in self.runs)


def split_width(width: int, shard: Shard, step: int | None = 1) -> Split:
    """Near-equal runs. They start on multiples of `step` if every rank then still gets one."""
    if width < shard.size:
        raise ConfigError(
            f"tensor_parallel_size={shard.size} cannot split a width of {width}. "
            f"Use tensor_parallel_size={width} or less."
        )
    if step is None or -(-width // step) < shard.size:
        step = 1
    units = _deal(-(-width // step), shard.size)
    runs = tuple(range(run.start * step, min(run.stop * step, width)) for run in units)
    return Split(runs, shard.rank)


def split_heads(
    num_heads: int, num_kv_heads: int, head_size: int, shard: Shard
) -> tuple[Split, Split]:
    """The query heads and the KV heads of each rank, counted in heads."""
    if num_heads < shard.size:
        raise ConfigError(
            f"tensor_parallel_size={shard.size} is more than the model's {num_heads} attention "
            f"heads. Use tensor_parallel_size={num_heads} or less."
        )
    group = num_heads // num_kv_heads
    if shard.size <= num_kv_heads:
        alignment = shard.column_alignment or 1
        kv = split_width(num_kv_heads, shard, alignment // math.gcd(alignment, group * head_size))
        return kv.scaled(group), kv
    # Several ranks hold each KV head, and divide its query heads.
    query_runs, kv_runs = [], []
    for head, ranks in enumerate(_deal(shard.size, num_kv_heads)):
        for run in _deal(group, len(ranks)):
            query_runs.append(range(head * group + run.start, head * group + run.stop))
            kv_runs.append(range(head, head + 1))
    return Split(tuple(query_runs), shard.rank), Split(tuple(kv_runs), shard.rank)


def _deal(count: int, parts: int) -> list[range]:
    """Consecutive runs that cover `count`, the longer ones first."""
    size, extra = divmod(count, parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(starts[part], starts[part + 1]) for part in range(parts)]
