"""Carries calls to the ranks, and ends them all once one has died or is stuck."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from snugllm.distributed.messages import Call, Crew, Link, Report, receive, send
from snugllm.errors import EngineError, SnugError

logger = logging.getLogger(__name__)

# A rank's death makes its peers crash. Their reports may be the first to arrive.
_BLAME_SECONDS = 1.0
_FAREWELL_SECONDS = 5.0
_CURE = "Restart the engine."
_SLOW_CURE = "Restart the engine; if the rank was only slow, raise distributed_timeout_seconds."


@dataclass(frozen=True)
class Deadlines:
    """In seconds."""

    silence: float = 60.0
    """Without a heartbeat."""
    standstill: float = 300.0
    """Within a step, without any rank reaching its next collective."""
    placement: float = 120.0
    """For a cluster to find room."""
    start: float = 300.0
    """In place of `silence` until the ranks have met: importing torch stops every thread."""

    @classmethod
    def of(cls, timeout: float | None) -> Deadlines:
        if timeout is None:
            return cls()
        return cls(timeout, timeout, timeout, max(timeout, cls.start))

    @property
    def beat(self) -> float:
        return min(1.0, self.silence / 4)


@dataclass
class _Rank:
    number: int
    link: Link
    answers: deque[Report] = field(default_factory=deque)
    silent_seconds: float = 0.0
    progress: int = 0
    """How far it has come through the work that all ranks do together."""
    ended: bool = False
    sending: threading.Lock = field(default_factory=threading.Lock)

    def send(self, call: Call) -> None:
        with self.sending, suppress(OSError, ValueError):
            send(self.link.calls, call)


class Supervisor:
    """`post`, `collect` and `close` are for one thread at a time."""

    def __init__(
        self, crew: Crew, deadlines: Deadlines, on_failure: Callable[[EngineError], None]
    ) -> None:
        self.crew = crew
        self.starting = True
        self.failure: SnugError | None = None
        self._deadlines = deadlines
        self._on_failure = on_failure
        self._ranks = [_Rank(number, link) for number, link in enumerate(crew.links)]
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._awaited = False
        self._standstill_seconds: float | None = None
        self._threads = [
            threading.Thread(target=self._listen, args=(rank,), name=f"snugllm-rank-{rank.number}")
            for rank in self._ranks
        ]
        self._threads.append(threading.Thread(target=self._watch, name="snugllm-deadlines"))
        for thread in self._threads:
            thread.daemon = True
            thread.start()

    def post(self, rank: int, call: Call) -> None:
        """Never raises for a rank that has gone: `collect` does, and says why."""
        if self.failure is None and not self._closing.is_set():
            # A large call waits for the rank to read it.
            self._time_standstill(not self.starting)
            self._ranks[rank].send(call)
            self._time_standstill(False)

    def collect(self, numbers: Iterable[int], *, timed: bool = True) -> list[Any]:
        """These ranks' next answers. Unless `timed`, ranks that stay alive may take any time."""
        ranks = [self._ranks[number] for number in numbers]
        if self._closing.is_set():
            raise EngineError("The ranks have been stopped.")
        with self._changed:
            self._awaited = True
            self._time_standstill(timed)
            self._changed.wait_for(lambda: self.failure or all(rank.answers for rank in ranks))
            self._awaited = False
            self._time_standstill(False)
            if self.failure is not None:
                raise type(self.failure)(*self.failure.args)
            reports = [rank.answers.popleft() for rank in ranks]
        for report in reports:
            if report.kind == "refusal":
                raise report.content
        return [report.content for report in reports]

    def close(self) -> None:
        if self._closing.is_set():
            return
        # After an interrupted wait, the ranks are still busy with what was asked.
        polite = self.failure is None and not self._awaited and not self.starting
        self._closing.set()
        try:
            if polite:
                self._say_farewell()
        finally:
            for rank in self._ranks:
                rank.link.kill()
            for thread in self._threads:
                thread.join(_FAREWELL_SECONDS)
            for rank in self._ranks:
                with suppress(OSError):
                    rank.link.calls.close()
            self.crew.release()

    def _time_standstill(self, timed: bool) -> None:
        with self._changed:
            self._standstill_seconds = 0.0 if timed else None

    def _say_farewell(self) -> None:
        for rank in self._ranks:
            rank.send(Call("close", answered=False))
        with self._changed:
            self._changed.wait_for(lambda: all(r.ended for r in self._ranks), _FAREWELL_SECONDS)

    def _listen(self, rank: _Rank) -> None:
        with rank.link.reports as reports:
            while report := receive(reports):
                self._note(rank, report)
        with self._changed:
            rank.ended = True
            self._changed.notify_all()
        if self.failure is None and not self._closing.is_set():
            self._fail(EngineError(f"{self._name(rank)} {rank.link.describe_exit()}. {_CURE}"))

    def _note(self, rank: _Rank, report: Report) -> None:
        if report.kind == "log":
            level, text = report.content
            logger.log(level, "Rank %d: %s", rank.number, text)
        elif report.kind == "notice":
            for each in self._ranks:
                each.send(Call("notice", report.content, answered=False))
        elif report.kind == "crash":
            self._report_crash(rank, *report.content)
        else:
            with self._changed:
                rank.silent_seconds = 0.0
                if report.kind != "beat":
                    rank.answers.append(report)
                    self._changed.notify_all()
                elif report.content != rank.progress:
                    rank.progress = report.content
                    if self._standstill_seconds:
                        self._standstill_seconds = 0.0

    def _report_crash(self, rank: _Rank, error: SnugError, trace: str) -> None:
        with self._changed:
            others_fault = self._changed.wait_for(
                lambda: self.failure or any(each.ended for each in self._ranks), _BLAME_SECONDS
            )
        if not others_fault:
            if trace:
                logger.error("Rank %d: %s", rank.number, trace.rstrip())
            self._fail(type(error)(f"{self._name(rank)} failed: {error}"))

    def _watch(self) -> None:
        beat, before = self._deadlines.beat, time.monotonic()
        while not self._closing.wait(beat) and self.failure is None:
            now = time.monotonic()
            # Time for which the driver was itself suspended is not held against a rank.
            elapsed, before = min(now - before, 1.5 * beat), now
            with self._changed:
                problem = self._overdue(elapsed)
            if problem:
                self._fail(EngineError(f"{problem} {_SLOW_CURE}"))

    def _overdue(self, elapsed: float) -> str | None:
        limit = self._deadlines.start if self.starting else self._deadlines.silence
        for rank in self._ranks:
            rank.silent_seconds += elapsed
            if rank.silent_seconds > limit:
                return f"{self._name(rank)} is stuck: it has been silent for {limit:g} s."
        if self._standstill_seconds is None:
            return None
        self._standstill_seconds += elapsed
        limit = self._deadlines.standstill
        # A silent rank's last word on its progress is stale. Its own deadline will name it.
        heard = all(rank.silent_seconds < self._deadlines.silence * 0.75 for rank in self._ranks)
        if self._standstill_seconds <= limit or not heard:
            return None
        least = min(rank.progress for rank in self._ranks)
        names = " or ".join(self._name(rank) for rank in self._ranks if rank.progress == least)
        return f"{names} is stuck: a step has made no progress for {limit:g} s."

    def _fail(self, error: SnugError) -> None:
        with self._changed:
            if self.failure is not None or self._closing.is_set():
                return
            self.failure = error
            self._changed.notify_all()
        for rank in self._ranks:
            rank.link.kill()
        self._on_failure(EngineError(str(error)))

    def _name(self, rank: _Rank) -> str:
        host = "" if self.crew.is_local else f" on {rank.link.address}"
        return f"Rank {rank.number} (pid {rank.link.pid}{host})"
