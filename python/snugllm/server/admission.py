"""The cap on how many requests the server holds, and on the memory that they hold."""

from __future__ import annotations

import contextlib
import gc
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from snugllm._native import Ledger
from snugllm.config.sizes import format_size
from snugllm.heap import trim_heap
from snugllm.server.failures import ApiError

if TYPE_CHECKING:
    from snugllm.weights.adapter import Adapter

# Every request's tasks and bookkeeping.
_REQUEST_BYTES = 24 << 10
# Set aside with its place for each request's result, so that an ordinary one cannot run short.
_RESULT_ALLOWANCE_BYTES = 24 << 10
# A request that has held less than this leaves nothing behind that matters.
_SMALL_BYTES = 128 << 10


class _Wait(NamedTuple):
    due: float
    has_moved: bool
    evicted: Callable[[], object]


class RequestQueue:
    """Counts every request from its first byte in to its last byte out.

    Inputs may fill three quarters of `max_bytes`. The rest is kept for results, which are counted
    as they grow, so that new arrivals cannot starve the requests already accepted. Nor can clients
    that keep the server waiting: when bytes run short, they give way.
    """

    def __init__(self, max_requests: int, ledger: Ledger) -> None:
        self.max_requests = max_requests
        self.max_bytes = ledger.usage()["queue"].capacity_bytes
        self.max_body_bytes = self.max_bytes // 4
        self.num_requests = 0
        self.num_refused = 0
        self._num_placed = 0
        self._ledger = ledger
        self._lock = threading.RLock()
        self._waiting: dict[Ticket, _Wait] = {}
        self._unswept_bytes = 0

    @property
    def used_bytes(self) -> int:
        return self._ledger.usage()["queue"].used_bytes

    def admit(self, uploading: bool = False) -> Ticket:
        """One that is `uploading` takes no place among `max_requests` until it calls `place`."""
        with self._lock:
            self._require_place()
            self.num_requests += 1
        ticket = Ticket(self)
        try:
            ticket.reserve(_REQUEST_BYTES)
            if not uploading:
                ticket.place()
        except ApiError:
            ticket.close()
            raise
        return ticket

    def _require_place(self) -> None:
        if self._num_placed >= self.max_requests:
            self.num_refused += 1
            raise ApiError(
                429,
                f"The server already holds {self.max_requests} requests, which is its limit "
                "(--max-queued-requests). Try again shortly.",
            )

    def _full(self) -> ApiError:
        self.num_refused += 1
        return ApiError(
            429,
            f"Other requests fill the server's {format_size(self.max_bytes)} queue "
            "(--max-queued-bytes). Try again shortly.",
        )

    def _evict(self, insists: bool) -> bool:
        """Ends the request whose client is the most overdue.

        With none overdue, a crowd gives way all the same: those that have not got going once they
        hold an eighth of the queue, and the others at a half, to a request that `insists`. So a
        crowd of one kind costs the few of the other kind nothing.
        """
        waiting, now = self._waiting, time.monotonic()
        moving = [each for each, wait in waiting.items() if wait.has_moved]
        unmoved = [each for each, wait in waiting.items() if not wait.has_moved]
        chosen = [each for each, wait in waiting.items() if wait.due <= now]
        if not chosen and _held_bytes(unmoved) > self.max_bytes // 8:
            chosen = unmoved
        if not chosen and insists and _held_bytes(waiting) > self.max_bytes // 2:
            chosen = moving
        if not chosen:
            return False
        ticket = min(chosen, key=lambda each: waiting[each].due)
        wait = waiting[ticket]
        ticket._was_crowded_out = wait.due > now
        ticket.close()
        wait.evicted()
        return True

    def _sweep(self) -> None:
        """What ended requests held may linger in an exception's cycle, or in the free lists of
        another thread. It goes before its bytes are given out again."""
        if self._unswept_bytes > self.max_bytes // 8:
            self._unswept_bytes = 0
            gc.collect()
            trim_heap()


class Ticket:
    """One request's place in the queue. Any thread may use it."""

    def __init__(self, queue: RequestQueue) -> None:
        self.queue = queue
        self.arrival_time = time.monotonic()
        self.adapter: Adapter | None = None
        """The one that the request named as its model."""
        self.seeds: random.Random | None = None
        """In place of the engine's, which go to prompts in the order of their arrival."""
        self._claim = queue._ledger.claim("queue")
        self._result_bytes = 0
        self._is_placed = False
        self._open = True
        self._was_crowded_out = False
        self._num_holders = 1

    def place(self) -> None:
        self.reserve(_RESULT_ALLOWANCE_BYTES)
        with self.queue._lock:
            self._require_open()
            self.queue._require_place()
            self.queue._num_placed += 1
            self._is_placed = True

    def reserve(self, num_bytes: int, uploading: bool = False) -> None:
        """Call before holding that much more input. Uploads leave room for requests that are in."""
        queue = self.queue
        queue._sweep()
        self._take(num_bytes, queue.max_bytes * (5 if uploading else 4) // 16, not uploading)

    def hold_work(self, num_bytes: int) -> None:
        """For a worker thread's passing needs, which may use the room that is kept for results."""
        self._take(num_bytes, headroom_bytes=0, insists=True)
        self.queue._unswept_bytes += max(0, -num_bytes - _SMALL_BYTES)

    def require_room(self, num_bytes: int) -> None:
        """Refuses a request whose passing needs would not fit even in an empty queue."""
        if (needed_bytes := self._claim.held_bytes + num_bytes) > self.queue.max_bytes:
            raise _too_large(needed_bytes, self.queue.max_bytes)

    def hold_result(self, num_bytes: int) -> None:
        """Counts output that is not yet sent. A negative number gives it back."""
        before = max(0, self._result_bytes - _RESULT_ALLOWANCE_BYTES)
        after = max(0, self._result_bytes + num_bytes - _RESULT_ALLOWANCE_BYTES)
        if after != before:
            self._take(after - before, headroom_bytes=0, insists=False)
        self._result_bytes += num_bytes

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """For a thread that cannot be interrupted: the bytes stay counted until it is done."""
        with self.queue._lock:
            self._require_open()
            self._num_holders += 1
        try:
            yield
        finally:
            self._let_go()

    def wait_for_client(
        self, seconds: float, evicted: Callable[[], object], has_moved: bool = True
    ) -> None:
        """After `seconds`, another request may close this ticket and call `evicted`."""
        with self.queue._lock:
            if self._open:
                self.queue._waiting[self] = _Wait(time.monotonic() + seconds, has_moved, evicted)

    def stop_waiting(self) -> None:
        with self.queue._lock:
            self.queue._waiting.pop(self, None)

    @property
    def due(self) -> float | None:
        """When its client is overdue, if it waits for that."""
        wait = self.queue._waiting.get(self)
        return wait.due if wait else None

    def close(self) -> None:
        with self.queue._lock:
            if self._open:
                self._open = False
                self.stop_waiting()
                self._let_go()

    def __enter__(self) -> Ticket:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _let_go(self) -> None:
        queue = self.queue
        with queue._lock:
            self._num_holders -= 1
            if not self._num_holders:
                queue._unswept_bytes += max(0, self._claim.held_bytes - _SMALL_BYTES)
                self._claim.release()
                queue._num_placed -= self._is_placed
                queue.num_requests -= 1

    def require_kept(self) -> None:
        """A client that had to give way before it was overdue is told to try again."""
        if self._was_crowded_out:
            raise self.queue._full()

    def _require_open(self) -> None:
        if not self._open:
            self.require_kept()
            # This is what stops a worker's download once the client has gone.
            raise ApiError(408, "The request has already ended.")

    def _take(self, num_bytes: int, headroom_bytes: int, insists: bool) -> None:
        queue = self.queue
        with queue._lock:
            self._require_open()
            if num_bytes < 0:
                self._claim.shrink(-num_bytes)
                return
            while shortage := self._claim.grow(min(num_bytes, sys.maxsize), headroom_bytes):
                if not shortage.is_passing:
                    raise _too_large(shortage.needed_bytes, shortage.limit_bytes)
                if not queue._evict(insists):
                    raise queue._full()
                self._require_open()


def _held_bytes(tickets: Iterable[Ticket]) -> int:
    return sum(each._claim.held_bytes for each in tickets)


def _too_large(needed_bytes: int, limit_bytes: int) -> ApiError:
    return ApiError(
        413,
        f"This request needs at least {format_size(needed_bytes)}, and the queue has room for "
        f"{format_size(limit_bytes)}. Send less at once, ask for fewer choices, tokens or "
        "logprobs, or raise --max-queued-bytes.",
    )
