"""The engine's counters, under the names that vLLM gives them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10.0


class Drafts(NamedTuple):
    """Speculation's totals. vLLM's names for them begin with `spec_decode_`."""

    num_drafts: int
    """The times that a sequence had any in a step."""
    num_draft_tokens: int
    num_accepted_tokens: int
    num_accepted_tokens_per_pos: tuple[int, ...]

    def plus(self, num_tokens: int, num_accepted: int) -> Drafts:
        by_place = enumerate(self.num_accepted_tokens_per_pos)
        return Drafts(
            self.num_drafts + 1,
            self.num_draft_tokens + num_tokens,
            self.num_accepted_tokens + num_accepted,
            tuple(count + (place < num_accepted) for place, count in by_place),
        )


@dataclass(frozen=True, slots=True)
class EngineStats:
    num_requests_running: int
    num_requests_waiting: int
    kv_cache_usage_perc: float
    """From 0 to 1."""
    used_blocks: int
    step_tokens: int
    """Computed by the last step."""
    prompt_tokens: int
    """This and the rest count from the start."""
    generation_tokens: int
    num_preemptions: int
    prefix_cache_queries: int
    prefix_cache_hits: int
    mm_cache_queries: int
    mm_cache_hits: int
    expert_queries: int
    """This and the rest are snugllm's own, and count from the last load."""
    expert_hits: int
    expert_prefetch_hits: int
    paged_read_bytes: int
    drafts: Drafts | None


@dataclass(frozen=True)
class Metric:
    name: str
    labels: dict[str, str]


@dataclass(frozen=True)
class Gauge(Metric):
    """A level."""

    value: float


@dataclass(frozen=True)
class Counter(Metric):
    """A total since the engine started."""

    value: float


@dataclass(frozen=True)
class Histogram(Metric):
    """Scripts for vLLM test for this kind. Only the server's /metrics has any."""

    count: int
    sum: float
    buckets: dict[str, int]


@dataclass(frozen=True)
class Vector(Metric):
    """A total for each position."""

    values: list[int]


_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
_COUNTERS = (
    *("prompt_tokens", "generation_tokens", "num_preemptions"),
    *("prefix_cache_queries", "prefix_cache_hits", "mm_cache_queries", "mm_cache_hits"),
)
_PAGING_COUNTERS = ("expert_queries", "expert_hits", "expert_prefetch_hits", "paged_read_bytes")


def as_metrics(stats: EngineStats, model_name: str) -> list[Metric]:
    labels = {"model_name": model_name, "engine": "0"}
    metrics: list[Metric] = [
        kind(f"{prefix}:{name}", dict(labels), getattr(stats, name))
        for kind, prefix, names in (
            (Gauge, "vllm", _GAUGES),
            (Counter, "vllm", _COUNTERS),
            (Counter, "snugllm", _PAGING_COUNTERS if stats.paged_read_bytes else ()),
        )
        for name in names
    ]
    for name, value in stats.drafts._asdict().items() if stats.drafts else ():
        named = f"vllm:spec_decode_{name}", dict(labels)
        metrics.append(
            Vector(*named, [*value]) if isinstance(value, tuple) else Counter(*named, value)
        )
    return metrics


class StatsLog:
    """Logs one line for every ten seconds of work."""

    def __init__(self) -> None:
        self._start: tuple[float, EngineStats] | None = None

    def pause(self) -> None:
        self._start = None

    def tick(self, read: Callable[[], EngineStats]) -> None:
        now = time.monotonic()
        if self._start is None:
            self._start = now, read()
        elif (elapsed := now - self._start[0]) >= _LOG_INTERVAL_SECONDS:
            before, stats = self._start[1], read()
            logger.info(
                "Prompt %.1f tokens/s, generation %.1f tokens/s, %d running, %d waiting, "
                "KV cache %.1f%% used.",
                (stats.prompt_tokens - before.prompt_tokens) / elapsed,
                (stats.generation_tokens - before.generation_tokens) / elapsed,
                stats.num_requests_running,
                stats.num_requests_waiting,
                100 * stats.kv_cache_usage_perc,
            )
            self._start = now, stats
