"""Runs an engine on a thread of its own, for callers on any other."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from snugllm.engine.engine import Engine
from snugllm.engine.request import Delta, Request
from snugllm.errors import EngineError, RequestError
from snugllm.heap import trim_heap

if TYPE_CHECKING:
    from snugllm.engine.pooling.request import PoolingRequest

logger = logging.getLogger(__name__)

Sink = Callable[[Delta], None]
_Result = TypeVar("_Result")

_CLOSED = "The engine is closed. Create a new one."


class EngineThread:
    """Steps while there is work, and blocks without using the CPU while there is none.

    Python raises KeyboardInterrupt only on the main thread, so it can never land inside a step.
    Sinks and `after_step` run on the engine's thread, and must be quick.
    """

    def __init__(
        self, engine: Engine, after_step: Callable[[list[Delta]], None] | None = None
    ) -> None:
        self.failure: EngineError | None = None
        """Why the engine can serve no more, if it has failed."""
        self._engine = engine
        self._after_step = after_step
        self._sinks: dict[str, Sink] = {}
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.is_paused = False
        self._is_frozen = False
        self._held: dict[str, tuple[Request | PoolingRequest, Sink]] = {}
        self._pauses: list[Future[None]] = []
        self._closed = False
        # Reentrant, because the garbage collector may call `close` from anywhere.
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="snugllm-engine", daemon=True)
        self._thread.start()
        engine.lost_rank.add_done_callback(lambda lost: self._interrupt(lost.result()))

    def submit(self, requests: Mapping[str, Request | PoolingRequest], sink: Sink) -> None:
        """Queues the requests together. Unless it is aborted, each gets a last delta."""

        self._post(lambda: self._add({key: (each, sink) for key, each in requests.items()}))

    def abort(self, request_ids: Iterable[str]) -> None:
        """Ids that are unknown or have finished are ignored, as is a closed engine."""
        ids = list(request_ids)

        def drop() -> None:
            self._engine.abort(*ids)
            for request_id in ids:
                self._sinks.pop(request_id, None)
                self._held.pop(request_id, None)

        self._commands.put(drop)

    def call(self, function: Callable[[], _Result]) -> Future[_Result]:
        """Runs the function between two steps."""
        future: Future[_Result] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._post(run)
        return future

    def pause(self, mode: str) -> Future[None]:
        """Holds new requests back. Done once the open ones have ended, or with `keep` stopped."""
        if mode not in ("abort", "wait", "keep"):
            raise RequestError(f"mode must be abort, wait or keep, not {mode!r:.40}.", "mode")
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def begin() -> None:
            self.is_paused, self._is_frozen = True, mode == "keep"
            self._pauses.append(done)
            if mode == "abort":
                self._engine.abort(*self._sinks)
                error = EngineError("The engine was paused, which ended this request.")
                self._deliver(
                    [
                        Delta(each, finish_reason="abort", finished=True, error=error)
                        for each in self._sinks
                    ]
                )

        self._post(begin)
        return done

    def resume(self) -> Future[None]:
        return self.call(self._resume)

    def close(self) -> None:
        """Fails the open requests and closes the engine. Safe to call twice."""
        with self._lock:
            self._closed = True
            self._commands.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _add(self, requests: Mapping[str, tuple[Request | PoolingRequest, Sink]]) -> None:
        if self.is_paused and self.failure is None:
            self._held |= requests
            return
        refused = []
        for request_id, (request, sink) in requests.items():
            self._sinks[request_id] = sink
            try:
                self._engine.add_request(request_id, request)
            except (EngineError, ValueError) as error:
                refused.append(Delta.failure(request_id, self.failure or error))
        if refused:
            self._deliver(refused)

    def _resume(self) -> None:
        self._end_pauses()
        self.is_paused = self._is_frozen = False
        held, self._held = self._held, {}
        self._add(held)

    def _end_pauses(self) -> None:
        while self._pauses:
            self._pauses.pop().set_result(None)

    def _interrupt(self, error: EngineError) -> None:
        """Fails the engine from another thread, unless a step has already met the error."""
        self._commands.put(lambda: None if self.failure else self._fail(error))

    def _post(self, command: Callable[[], None]) -> None:
        with self._lock:
            if self._closed:
                raise EngineError(_CLOSED)
            if not self._thread.is_alive():
                raise EngineError(
                    "The engine's thread is not running, as happens after a fork. "
                    "Create the engine in the process that uses it."
                )
            self._commands.put(command)

    def _run(self) -> None:
        while True:
            try:
                if not self._turn():
                    break
            except BaseException as error:  # A Rust panic is no Exception.
                self._fail(error)
        try:
            self._end_all(EngineError(_CLOSED))
        finally:
            self._engine.close()
            # The tokenizer and the scheduler go with the last reference to the engine.
            del self._engine, self._after_step
            trim_heap()

    def _turn(self) -> bool:
        """Runs one command or one step, or waits. False once it is time to stop."""
        engine = self._engine
        if self._pauses and (self._is_frozen or not self._sinks):
            self._end_pauses()
        may_run = self.failure is None and not self._is_frozen and self._commands.empty()
        if may_run and engine.has_work():
            self._deliver(engine.step())
            return True
        try:
            command = self._commands.get(timeout=engine.idle() if may_run else None)
        except queue.Empty:
            return True
        if command is not None:
            command()
        return command is not None

    def _deliver(self, deltas: list[Delta]) -> None:
        sinks = self._sinks
        for delta in deltas:
            sink = (sinks.pop if delta.finished else sinks.get)(delta.request_id, None)
            if sink is not None:
                sink(delta)
        if self._after_step is not None:
            self._after_step(deltas)

    def _fail(self, error: BaseException) -> None:
        if self.failure is not None:
            logger.error("A failed engine raised again: %r", error)
            return
        if isinstance(error, EngineError):
            self.failure = error
            logger.error("The engine has stopped: %s", error)
        else:
            self.failure = EngineError(f"The engine has failed and must be restarted: {error!r}")
            self.failure.__cause__ = error
            logger.error("The engine has failed.", exc_info=error)
        self._engine.refuse_requests(str(self.failure))
        self._end_all(self.failure)

    def _end_all(self, error: EngineError) -> None:
        self._end_pauses()
        self._sinks |= {key: sink for key, (_, sink) in self._held.items()}
        self._held = {}
        try:
            self._deliver([Delta.failure(request_id, error) for request_id in self._sinks])
        except Exception:
            logger.exception("Could not report the end of the open requests.")
