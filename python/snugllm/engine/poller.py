"""Requests that a program adds as they come, and whose output it polls for."""

from __future__ import annotations

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterable

from snugllm.engine.collector import Collector
from snugllm.engine.request import Delta, Request
from snugllm.engine.thread import EngineThread
from snugllm.errors import EngineError, RequestError
from snugllm.outputs import RequestOutput

# Bounds how late Ctrl-C is seen where it cannot interrupt a wait, as on Windows.
_POLL_SECONDS = 0.2


class Poller:
    def __init__(self, thread: EngineThread) -> None:
        self._thread = thread
        # The engine knows a request by an id that is never used again, unlike the caller's.
        self._numbers = itertools.count()
        self._own_ids: dict[str, str] = {}
        self._open: dict[str, Collector] = {}
        self._arrived: queue.SimpleQueue[Delta] = queue.SimpleQueue()
        self._held: Delta | None = None

    def __len__(self) -> int:
        return len(self._open)

    def add(self, request_id: str, request: Request) -> None:
        if request_id in self._own_ids:
            raise RequestError(f"The request id {request_id!r} is in use. Give each its own.")
        own_id = f"polled-{next(self._numbers)}"
        self._thread.submit({own_id: request}, self._arrived.put)
        self._own_ids[request_id] = own_id
        self._open[own_id] = Collector(request_id, request)

    def abort(self, request_ids: Iterable[str]) -> None:
        own_ids = [self._own_ids.pop(each) for each in request_ids if each in self._own_ids]
        self._thread.abort(own_ids)
        for each in own_ids:
            del self._open[each]

    def step(self, is_asleep: Callable[[], bool]) -> list[RequestOutput]:
        """Takes at most one delta of each completion."""
        grown: dict[str, set[int]] = {}
        while delta := self._next_delta(not grown, is_asleep):
            if delta.index in grown.get(delta.request_id, ()):
                self._held = delta
                break
            if type(delta.error) is EngineError:
                self.abort(list(self._own_ids))
                raise delta.error
            self._open[delta.request_id].add(delta)
            grown.setdefault(delta.request_id, set()).add(delta.index)
        outputs = {own_id: self._open[own_id].news() for own_id in grown}
        for own_id, output in outputs.items():
            if output and output.finished:
                del self._open[own_id], self._own_ids[output.request_id]
        return [each for each in outputs.values() if each]

    def _next_delta(self, wait: bool, is_asleep: Callable[[], bool]) -> Delta | None:
        while self._open:
            delta, self._held = self._held, None
            with contextlib.suppress(queue.Empty):
                delta = delta or self._arrived.get(wait, _POLL_SECONDS)
            if delta is None and (not wait or is_asleep()):
                break
            if delta is not None and delta.request_id in self._open:
                return delta
        return None
