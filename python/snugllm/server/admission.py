"""The cap on how many requests the server holds, and on the memory that they hold."""

from __future__ import annotations

import sys
import threading
import time

from snugllm._native import Ledger
from snugllm.config.sizes import format_size
from snugllm.server.failures import ApiError

# Every request's tasks and bookkeeping.
_REQUEST_BYTES = 16 << 10
# Set aside at admission for each request's result, so that an ordinary one cannot run short.
_RESULT_ALLOWANCE_BYTES = 32 << 10


class RequestQueue:
    """Counts every request from its first byte in to its last byte out.

    Inputs may fill three quarters of `max_bytes`. The rest is kept for results, which are counted
    as they grow, so that new arrivals cannot starve the requests already accepted.
    """

    def __init__(self, max_requests: int, ledger: Ledger) -> None:
        self.max_requests = max_requests
        self.max_bytes = ledger.usage()["queue"].capacity_bytes
        self.max_body_bytes = self.max_bytes // 4
        self.num_requests = 0
        self.num_refused = 0
        self._ledger = ledger
        self._lock = threading.Lock()

    @property
    def used_bytes(self) -> int:
        return self._ledger.usage()["queue"].used_bytes

    def admit(self) -> Ticket:
        with self._lock:
            if self.num_requests >= self.max_requests:
                self.num_refused += 1
                raise ApiError(
                    429,
                    f"The server already holds {self.max_requests} requests, which is its limit "
                    "(--max-queued-requests). Try again shortly.",
                )
            self.num_requests += 1
        ticket = Ticket(self)
        try:
            ticket.reserve(_REQUEST_BYTES + _RESULT_ALLOWANCE_BYTES)
        except ApiError:
            ticket.close()
            raise
        return ticket


class Ticket:
    """One request's place in the queue. Any thread may use it."""

    def __init__(self, queue: RequestQueue) -> None:
        self.queue = queue
        self.arrival_time = time.monotonic()
        self._claim = queue._ledger.claim("queue")
        self._result_bytes = 0
        self._open = True

    def reserve(self, num_bytes: int) -> None:
        """Call before holding that much more input."""
        self._take(num_bytes, headroom_bytes=self.queue.max_bytes // 4)

    def require_room(self, num_bytes: int) -> None:
        """Refuses a request whose passing needs would not fit even in an empty queue."""
        if (needed_bytes := self._claim.held_bytes + num_bytes) > self.queue.max_bytes:
            raise _too_large(needed_bytes, self.queue.max_bytes)

    def hold_result(self, num_bytes: int) -> None:
        """Counts output that is not yet sent. A negative number gives it back."""
        before = max(0, self._result_bytes - _RESULT_ALLOWANCE_BYTES)
        after = max(0, self._result_bytes + num_bytes - _RESULT_ALLOWANCE_BYTES)
        if after != before:
            self._take(after - before, headroom_bytes=0)
        self._result_bytes += num_bytes

    def close(self) -> None:
        with self.queue._lock:
            if self._open:
                self._open = False
                self.queue.num_requests -= 1
                self._claim.release()

    def __enter__(self) -> Ticket:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take(self, num_bytes: int, headroom_bytes: int) -> None:
        queue = self.queue
        with queue._lock:
            if not self._open:
                # This is what stops a worker's download once the client has gone.
                raise ApiError(408, "The request has already ended.")
            if num_bytes < 0:
                self._claim.shrink(-num_bytes)
            elif shortage := self._claim.grow(min(num_bytes, sys.maxsize), headroom_bytes):
                if not shortage.is_passing:
                    raise _too_large(shortage.needed_bytes, shortage.limit_bytes)
                queue.num_refused += 1
                raise ApiError(
                    429,
                    f"Other requests fill the server's {format_size(queue.max_bytes)} queue "
                    "(--max-queued-bytes). Try again shortly.",
                )


def _too_large(needed_bytes: int, limit_bytes: int) -> ApiError:
    return ApiError(
        413,
        f"This request needs at least {format_size(needed_bytes)}, and the queue has room for "
        f"{format_size(limit_bytes)}. Send less at once, ask for fewer choices, tokens or "
        "logprobs, or raise --max-queued-bytes.",
    )
