"""Ends a batch on Ctrl-C or SIGTERM, at a point where that is safe."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Iterator
from typing import Any

from snugllm.batch.requests import Entry


class CancelOnSignal:
    """Cancels the task that enters it. A second signal goes to the handler from before.

    An exception raised inside the event loop can be lost, or hang the loop. A cancellation alone
    would wait for as long as the input's pipe is quiet, so a signal raises during a read only.
    """

    def __enter__(self) -> CancelOnSignal:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._signalled, self._reading = task, False, False
        # A background job's SIGINT is ignored, and stays so.
        self._before: dict[signal.Signals, Any] = {
            number: handler
            for number in (signal.SIGINT, signal.SIGTERM)
            if callable(handler := signal.getsignal(number))
        }
        for number in self._before:
            signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore()

    def read(self, entries: Iterator[Entry]) -> Entry | None:
        self._reading = True
        try:
            if self._signalled:
                raise asyncio.CancelledError
            return next(entries, None)
        finally:
            self._reading = False

    def _handle(self, *_: object) -> None:
        self._signalled = True
        self._restore()
        self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        if self._reading:
            raise asyncio.CancelledError

    def _restore(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
