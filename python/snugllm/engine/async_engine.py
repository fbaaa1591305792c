"""The bridge between event loops and the engine's thread."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from snugllm.engine.engine import Engine
from snugllm.engine.pooling.request import PoolingRequest
from snugllm.engine.request import Delta, Request
from snugllm.engine.thread import EngineThread
from snugllm.errors import EngineError

_Result = TypeVar("_Result")

_TEXT_WORKERS = 2
# These mostly wait on downloads, and must not hold up requests that have none.
_MEDIA_WORKERS = 8


class DeltaStream:
    """The deltas of some requests. Leaving its `with` block aborts those that are unfinished."""

    def __init__(self, ids: Sequence[str], abort: Callable[[Sequence[str]], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self._open = {request_id: position for position, request_id in enumerate(ids)}
        self._abort = abort
        self._arrived: list[tuple[int, Delta]] = []
        self._ready = asyncio.Event()

    def __enter__(self) -> DeltaStream:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def __aiter__(self) -> DeltaStream:
        return self

    async def __anext__(self) -> list[tuple[int, Delta]]:
        """All that has arrived, each with its request's position among those given."""
        while not self._arrived:
            if not self._open:
                raise StopAsyncIteration
            self._ready.clear()
            await self._ready.wait()
        arrived, self._arrived = self._arrived, []
        return arrived

    def abort(self) -> None:
        if self._open:
            self._abort(list(self._open))
            self._open.clear()
            self._ready.set()

    def put(self, delta: Delta) -> None:
        position = (self._open.pop if delta.finished else self._open.get)(delta.request_id, None)
        if position is not None:
            self._arrived.append((position, delta))
            self._ready.set()


class AsyncEngine:
    """Keeps every slow thing off the event loop: steps on one thread, preparation on others."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.stats = engine.stats()
        """As of the last step or abort."""
        self.on_step: Callable[[int], None] | None = None
        """Called on the engine's thread with the number of tokens in each step."""
        self.on_failure: Callable[[], object] | None = None
        """Called on the engine's thread, once, if the engine fails."""
        self._ids = itertools.count()
        self._undelivered: dict[asyncio.AbstractEventLoop, list[tuple[DeltaStream, Delta]]] = {}
        self._text_pool = ThreadPoolExecutor(_TEXT_WORKERS, "snugllm-text")
        self._media_pool = ThreadPoolExecutor(_MEDIA_WORKERS, "snugllm-media")
        self._closed = False
        self._thread = EngineThread(engine, self._after_step)

    @property
    def failure(self) -> EngineError | None:
        """Why it cannot serve, if it has failed or been closed."""
        if self._closed:
            return EngineError("The engine has been shut down.")
        return self._thread.failure

    def check_health(self) -> None:
        if (failure := self.failure) is not None:
            raise EngineError(str(failure))

    async def offload(self, work: Callable[[], _Result], media: bool = False) -> _Result:
        """Runs work that needs no engine state, such as tokenizing."""
        self.check_health()
        pool = self._media_pool if media else self._text_pool
        # The pool keeps a cancelled job until its turn. What the work refers to must go sooner.
        job = [work]
        try:
            return await asyncio.wrap_future(
                pool.submit(contextvars.copy_context().run, lambda: job.pop()())
            )
        finally:
            job.clear()

    async def between_steps(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.wrap_future(self._thread.call(work))

    @property
    def is_paused(self) -> bool:
        return self._thread.is_paused

    async def pause(self, mode: str, clear_cache: bool) -> None:
        await asyncio.wrap_future(self._thread.pause(mode))
        if clear_cache:
            await self.between_steps(self.engine.reset_prefix_cache)

    async def resume(self) -> None:
        await asyncio.wrap_future(self._thread.resume())

    def submit(self, requests: Sequence[Request | PoolingRequest]) -> DeltaStream:
        self.check_health()
        ids = [str(next(self._ids)) for _ in requests]
        stream = DeltaStream(ids, self._abort)

        def sink(delta: Delta) -> None:
            self._undelivered.setdefault(stream.loop, []).append((stream, delta))

        self._thread.submit(dict(zip(ids, requests, strict=True)), sink)
        return stream

    def close(self) -> None:
        """Open requests end with an error."""
        self._closed = True
        self._thread.close()
        self._text_pool.shutdown(wait=False)
        self._media_pool.shutdown(wait=False)

    def _abort(self, ids: Sequence[str]) -> None:
        self._thread.abort(ids)
        with contextlib.suppress(EngineError):
            self._thread.call(self._take_stats)

    def _take_stats(self) -> None:
        self.stats = self.engine.stats()

    def _after_step(self, deltas: list[Delta]) -> None:
        """Wakes each event loop once a step, however many of its requests were in it."""
        undelivered, self._undelivered = self._undelivered, {}
        try:
            if self._thread.failure is not None and self.on_failure is not None:
                notify, self.on_failure = self.on_failure, None
                notify()
            self._take_stats()
            if self.on_step is not None and self.stats.step_tokens and self.failure is None:
                self.on_step(self.stats.step_tokens)
        finally:
            for loop, pairs in undelivered.items():
                try:
                    loop.call_soon_threadsafe(_deliver, pairs)
                except RuntimeError:  # The loop has closed, so nobody will ever read these.
                    self._abort([delta.request_id for _, delta in pairs])


def _deliver(pairs: list[tuple[DeltaStream, Delta]]) -> None:
    for stream, delta in pairs:
        stream.put(delta)
