"""Requests that have not yet entered the scheduler."""

from __future__ import annotations

import heapq
import itertools
import sys
from collections import Counter

from snugllm._native import Claim
from snugllm.engine.step.completion import OpenRequest
from snugllm.memory.pricing.runtime import score_bytes, sequence_bytes

# A sequence whose settings or scores take more than this is a heavy one.
_LIGHT_BYTES = 16 << 10

_Heap = list[tuple[int, int, OpenRequest]]


class Backlog:
    """Lets only a window of sequences start, since a request that waits here costs only its tokens.

    Sequences of a worse priority do not count against a request, so it can overtake them.
    Each also needs its bytes from the ledger, and waits here until they are free. Heavy sequences
    wait apart and leave a quarter of the pool, so that they hold up no others.
    """

    def __init__(self, window: int, claim: Claim) -> None:
        self._claim = claim
        shortage = claim.grow(sys.maxsize)
        assert shortage is not None
        self._pool_bytes = shortage.limit_bytes
        self._window = window
        self._light: _Heap = []
        self._heavy: _Heap = []
        self._num_heavy = 0
        self._arrivals = itertools.count()
        self._started_by_priority: Counter[int] = Counter()
        self.num_sequences = 0

    def add(self, waiting: OpenRequest) -> None:
        heap = self._heavy if _is_heavy(waiting) else self._light
        heapq.heappush(heap, (waiting.request.priority, next(self._arrivals), waiting))
        self.num_sequences += waiting.request.params.n

    def remove(self, requests: set[OpenRequest]) -> None:
        unstarted = sum(each.request.params.n - each.num_started for each in requests)
        if unstarted:
            self.num_sequences -= unstarted
            for heap in (self._light, self._heavy):
                heap[:] = [entry for entry in heap if entry[2] not in requests]
                heapq.heapify(heap)

    def start(self) -> tuple[OpenRequest, int] | None:
        """The next request to start a completion of, and that completion's index."""
        for heap in sorted(filter(None, (self._light, self._heavy)), key=lambda each: each[0]):
            priority, _, first = heap[0]
            started = sum(n for p, n in self._started_by_priority.items() if p <= priority)
            if started >= self._window:
                return None
            headroom = self._pool_bytes // 4 if heap is self._heavy else 0
            if self._claim.grow(self._state_bytes(first, first.num_started), headroom) is None:
                self._started_by_priority[priority] += 1
                self._num_heavy += heap is self._heavy
                self.num_sequences -= 1
                first.num_started += 1
                if first.num_started == first.request.params.n:
                    heapq.heappop(heap)
                return first, first.num_started - 1
            # With no other of its kind to wait for, a heavy one must not be overtaken for ever.
            if heap is self._light or not self._num_heavy:
                return None
        return None

    def finish(self, owner: OpenRequest, index: int) -> None:
        """Frees the place of one of the request's started completions."""
        self._claim.shrink(self._state_bytes(owner, index))
        self._num_heavy -= _is_heavy(owner)
        priority = owner.request.priority
        self._started_by_priority[priority] -= 1
        if not self._started_by_priority[priority]:
            del self._started_by_priority[priority]

    def _state_bytes(self, owner: OpenRequest, index: int) -> int:
        """One that needs more than half the pool counts as half, and so runs without its like."""
        needed = sequence_bytes(len(owner.request.prompt_token_ids)) + _extra_bytes(owner, index)
        return min(needed, self._pool_bytes // 2)


def _is_heavy(owner: OpenRequest) -> bool:
    return _extra_bytes(owner, 0) > _LIGHT_BYTES


def _extra_bytes(owner: OpenRequest, index: int) -> int:
    request = owner.request
    num_top = request.params.prompt_logprobs if index == 0 else None
    scores = 0 if num_top is None else score_bytes(len(request.prompt_token_ids), num_top)
    return request.decoding.copied_bytes + scores
