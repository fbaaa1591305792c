"""The speed to expect. Decoding is bound by memory: a token takes as long as its bytes do."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from snugllm.graph.footprint import weight_bytes
from snugllm.graph.model import KVGroup
from snugllm.memory.pricing.costs import Costs

CHAT_TOKENS = 2048
"""The context of a typical chat."""

# Larger than any common CPU's caches.
_PROBE_BYTES = 256 << 20
_PROBE_REPEATS = 5
# More than these seldom read faster, and their Python would weigh on so short a run.
_PROBE_THREADS = 16


@dataclass(frozen=True)
class Reads:
    """What one rank reads to write one token."""

    weights_bytes: int
    kv_groups: Sequence[tuple[KVGroup, int]]
    """Each with its bytes for one token."""
    state_bytes: int
    """Recurrent state is read and written back whole."""

    @classmethod
    def of(cls, costs: Costs, rank: int) -> Reads:
        """Encoders, the embedding's other rows and the experts that are not chosen stay unread."""
        model, formats = costs.footprints[rank].model, costs.footprints[rank].formats
        idle = model.idle_shares()
        weights = sum(
            (1 - idle.get(spec.name, 0)) * weight_bytes(spec, formats.get(spec.name))
            for op in (*model.decoder.ops, *model.head.ops)
            for spec in op.matrices
        )
        kv_groups = zip(model.kv_groups, costs.kv_bytes_per_token[rank], strict=True)
        return cls(int(weights), tuple(kv_groups), 2 * costs.state_bytes[rank])

    def total_bytes(self, num_context_tokens: int) -> int:
        fixed = self.weights_bytes + self.state_bytes
        return fixed + sum(
            token_bytes * (group.cross_tokens or min(num_context_tokens, group.window or 1 << 62))
            for group, token_bytes in self.kv_groups
        )

    def tokens_per_second(self, num_context_tokens: int, bandwidth: float) -> float:
        return bandwidth / self.total_bytes(num_context_tokens)


def measure_bandwidth(num_threads: int, available_bytes: int) -> float:
    """Bytes a second that so many threads read from RAM, at about the rate that the kernels do."""
    data = np.ones(min(_PROBE_BYTES, available_bytes // 4) // 8 + 1, np.uint64)
    shares = np.array_split(data, min(num_threads, _PROBE_THREADS, len(data)))
    with ThreadPoolExecutor(len(shares)) as pool:

        def seconds() -> float:
            started = time.perf_counter()
            list(pool.map(np.bitwise_or.reduce, shares))
            return time.perf_counter() - started

        return data.nbytes / min(seconds() for _ in range(_PROBE_REPEATS))
