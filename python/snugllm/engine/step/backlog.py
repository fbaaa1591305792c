"""Requests that have not yet entered the scheduler."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter

from snugllm._native import Claim
from snugllm.engine.step.completion import OpenRequest
from snugllm.memory.pricing.runtime import sequence_bytes


class Backlog:
    """Lets only a window of sequences start, since a request that waits here costs only its tokens.

    Sequences of a worse priority do not count against a request, so it can overtake them.
    Each also needs its bytes from the ledger, and waits here until they are free.
    """

    def __init__(self, window: int, claim: Claim) -> None:
        self._claim = claim
        self._window = window
        self._heap: list[tuple[int, int, OpenRequest]] = []
        self._arrivals = itertools.count()
        self._started_by_priority: Counter[int] = Counter()
        self.num_sequences = 0

    def add(self, waiting: OpenRequest) -> None:
        heapq.heappush(self._heap, (waiting.request.priority, next(self._arrivals), waiting))
        self.num_sequences += waiting.request.params.n

    def remove(self, requests: set[OpenRequest]) -> None:
        unstarted = sum(each.request.params.n - each.num_started for each in requests)
        if unstarted:
            self.num_sequences -= unstarted
            self._heap = [entry for entry in self._heap if entry[2] not in requests]
            heapq.heapify(self._heap)

    def start(self) -> tuple[OpenRequest, int] | None:
        """The next request to start a completion of, and that completion's index."""
        if not self._heap:
            return None
        priority, _, first = self._heap[0]
        if sum(n for p, n in self._started_by_priority.items() if p <= priority) >= self._window:
            return None
        if self._claim.grow(_state_bytes(first)) is not None:
            return None
        self._started_by_priority[priority] += 1
        self.num_sequences -= 1
        first.num_started += 1
        if first.num_started == first.request.params.n:
            heapq.heappop(self._heap)
        return first, first.num_started - 1

    def finish(self, owner: OpenRequest) -> None:
        """Frees the place of one of the request's started completions."""
        self._claim.shrink(_state_bytes(owner))
        priority = owner.request.priority
        self._started_by_priority[priority] -= 1
        if not self._started_by_priority[priority]:
            del self._started_by_priority[priority]


def _state_bytes(owner: OpenRequest) -> int:
    return sequence_bytes(len(owner.request.prompt_token_ids))
