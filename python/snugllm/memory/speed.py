"""The speed to expect. Decoding is bound by memory: a token takes as long as its bytes do."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from snugllm import _native
from snugllm.graph.footprint import weight_bytes
from snugllm.graph.model import KVGroup
from snugllm.memory.pricing.costs import Costs
from snugllm.memory.pricing.footprints import NativeFootprint
from snugllm.record import record

CHAT_TOKENS = 2048
"""The context of a typical chat."""

# Larger than any common CPU's caches.
_PROBE_BYTES = 256 << 20
# More than these seldom read faster, and each would have too little to read.
_PROBE_THREADS = 16
# Of the best plain read, what decoding reaches.
_DECODING_SHARE = 0.88
_DISK_READERS, _DISK_READ_BYTES = 4, 2 << 20
TYPICAL_DISK_BANDWIDTH = 1e9
"""For a disk that has no file of the model to be timed on."""
# Each product starts with cold caches, which takes about as long as reading this much. So does
# joining several threads at its end. It weighs on small matrices, such as experts.
_MATRIX_START_BYTES = 80 << 10
# Of the shorter of computing and reading, what overlap saves once checksums, wrong guesses and the
# pauses between reads are paid for.
_HIDDEN_SHARE = 0.25


@record
class Misses:
    """The part of a token's weights that is expected to come from disk."""

    dense_bytes: int = 0
    chosen_bytes: float = 0
    chosen_share: float = 0
    held_share: float = 1
    """Of the experts, without the slots that are borrowed from the KV cache."""
    share_a_byte: float = 0
    idle_cache_bytes: int = 0
    """What they borrow of it while it is empty."""

    @classmethod
    def of(cls, costs: Costs, idle: Mapping[str, float], idle_cache_bytes: int) -> Misses:
        footprint, paging = costs.footprints[0], costs.paging
        if paging is None or not isinstance(footprint, NativeFootprint):
            return cls()
        names = paging.groups & costs.model.step_matrix_names
        paged = [each for each in footprint.groups if each.name in names]
        dense = sum(each.num_bytes for each in paged if each.use == "dense")
        experts = [each for each in paged if each.use == "expert"]
        if not experts:
            return cls(dense)
        chosen = sum((1 - idle[each.name]) * each.num_bytes for each in experts)
        share = 1 / (max(each.slot_bytes for each in experts) * len(experts))
        held = share * (paging.pool_bytes + paging.arena_bytes * paging.borrows)
        return cls(dense, chosen, 1 - idle[experts[0].name], held, share, idle_cache_bytes)

    def total_bytes(self, context_bytes: int) -> tuple[float, float]:
        """With a router that has no habits, and with a real one."""
        borrowed = self.share_a_byte * max(0, self.idle_cache_bytes - context_bytes)
        held = min(self.held_share + borrowed, 1)
        usual = miss_rate(held, self.chosen_share)
        most = max(1 - held, usual)
        return (
            self.dense_bytes + self.chosen_bytes * most,
            self.dense_bytes + self.chosen_bytes * usual,
        )


@record
class Reads:
    """What one rank reads to write one token."""

    weights_bytes: int
    kv_groups: Sequence[tuple[KVGroup, int]]
    """Each with its bytes for one token."""
    state_bytes: int
    """Recurrent state is read and written back whole."""
    misses: Misses
    overhead_bytes: int
    """What could be read in the time that starting and ending the products takes."""

    @classmethod
    def of(cls, costs: Costs, rank: int, idle_cache_bytes: int) -> Reads:
        """Encoders, the embedding's other rows and the experts that are not chosen stay unread."""
        model, formats = costs.footprints[rank].model, costs.footprints[rank].formats
        idle, specs = model.idle_shares(), model.step_matrices
        shares = [1 - idle.get(spec.name, 0) for spec in specs]
        sizes = (weight_bytes(spec, formats.get(spec.name)) for spec in specs)
        weights = int(sum(share * size for share, size in zip(shares, sizes, strict=True)))
        kv_groups = tuple(zip(model.kv_groups, costs.kv_bytes_per_token[rank], strict=True))
        state_bytes = 2 * costs.state_bytes[rank]
        misses = Misses.of(costs, idle, idle_cache_bytes)
        overhead = sum(shares) * _MATRIX_START_BYTES * min(costs.threads[rank].count, 2)
        return cls(weights, kv_groups, state_bytes, misses, round(overhead))

    def total_bytes(self, num_context_tokens: int) -> int:
        return self.weights_bytes + self.state_bytes + self._context_bytes(num_context_tokens)

    def _context_bytes(self, num_context_tokens: int) -> int:
        return sum(
            token_bytes * (group.cross_tokens or min(num_context_tokens, group.window or 1 << 62))
            for group, token_bytes in self.kv_groups
        )

    def speed_range(
        self, num_context_tokens: int, bandwidth: float, disk_bandwidth: float
    ) -> tuple[float, float]:
        memory_bytes = self.total_bytes(num_context_tokens) + self.overhead_bytes
        most, usual = self.misses.total_bytes(self._context_bytes(num_context_tokens))
        seconds = memory_bytes / bandwidth
        return (
            1 / _overlapped(seconds, most / disk_bandwidth),
            1 / _overlapped(seconds, usual / disk_bandwidth),
        )


def _overlapped(memory_seconds: float, disk_seconds: float) -> float:
    return memory_seconds + disk_seconds - _HIDDEN_SHARE * min(memory_seconds, disk_seconds)


def miss_rate(held_share: float, chosen_share: float) -> float:
    """How often a chosen expert is on disk, from the shares that are held and that a token chooses.

    Fitted to real routers that choose a 32nd, an eighth and a quarter of their experts.
    """
    spread = min(0.2 * math.exp(5.6 * chosen_share), 1)
    return float(min(1.12 * (1 - held_share**spread) * (1 - held_share) ** 0.75, 1))


def read_buffer(num_bytes: int) -> mmap.mmap:
    """On huge pages, as slots are. Small ones split a read, which can halve a fast disk's rate."""
    buffer = mmap.mmap(-1, num_bytes, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer.write(bytes(num_bytes))
    return buffer


def measure_disk(path: Path) -> float | None:
    """Bytes a second that a file's disk reads, around the page cache. None if it cannot be told."""
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
    except OSError:
        return None

    def read(reader: int) -> int:
        offsets = range(reader * _DISK_READ_BYTES, size, _DISK_READERS * _DISK_READ_BYTES)
        return sum(os.preadv(descriptor, [buffers[reader]], offset) for offset in offsets)

    try:
        buffers = [read_buffer(_DISK_READ_BYTES) for _ in range(_DISK_READERS)]
        size, started = min(os.fstat(descriptor).st_size, _PROBE_BYTES), time.perf_counter()
        with ThreadPoolExecutor(_DISK_READERS) as pool:
            total = sum(pool.map(read, range(_DISK_READERS)))
        return total / (time.perf_counter() - started) if total >= _PROBE_BYTES // 8 else None
    except OSError:
        return None
    finally:
        os.close(descriptor)


def measure_bandwidth(num_threads: int, available_bytes: int) -> float:
    """Bytes a second that so many threads read from RAM, at about the rate that the kernels do."""
    probe_bytes = min(_PROBE_BYTES, available_bytes // 4)
    return _DECODING_SHARE * _native.read_bandwidth(min(num_threads, _PROBE_THREADS), probe_bytes)
