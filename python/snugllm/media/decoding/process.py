"""The engine's side of the decoder process, where a file can cost only what it is allowed.

A header's sizes are a guess at that cost: metadata, passes and codecs' own buffers are not in it.
"""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from snugllm.arrays import Array
from snugllm.config.multimodal import Modality
from snugllm.errors import RequestError
from snugllm.media.decoding.file import MediaFile
from snugllm.media.errors import damaged
from snugllm.record import record
from snugllm.worker import Worker, WorkerDied

KEPT_BYTES = 6 << 20
"""What the process may hold between jobs, beyond its libraries: open recordings and leftovers."""
SPARE_BYTES = KEPT_BYTES + (2 << 20)
"""What it may hold during a job, beyond its libraries and the job's room."""

# Each job sets its own, lower limit.
_MOST_BYTES = 1 << 50
_TIDY_SECONDS = 5
# A shorter job is left to end, since a new process would take as long to start.
_ABANDON_AFTER_SECONDS = 0.5


@record
class Job:
    modality: Modality
    function: Callable[..., Any]
    """One of `jobs`. It gets the file, the payload if there is one, and then `arguments`."""
    arguments: tuple[Any, ...]
    cpu_seconds: float
    """How long it may compute without making progress."""
    room_bytes: int = 0


class DecoderProcess:
    """Starts on first use, and again after it has died. Run one job at a time."""

    def __init__(self) -> None:
        self.finished_recordings: deque[int] = deque()
        """Any thread may add those that will not be read again."""
        self._answers: list[Callable[[Any], bytes]] = []
        answers = self._answers
        self._worker = Worker(
            "snugllm.media.decoding.decoder:Decoder", tuple, _MOST_BYTES, lambda q: answers[0](q)
        )

    @property
    def pid(self) -> int | None:
        return self._worker.pid

    def run(
        self,
        job: Job,
        source: MediaFile,
        payload: Array | None = None,
        is_abandoned: Callable[[], bool] = bool,
    ) -> Any:
        """The job's result. Raises `MemoryError` if its room was too little."""
        form = None if payload is None else (payload.shape, payload.dtype.name)
        started = time.monotonic()

        def answer(question: tuple[int, int | bytes]) -> bytes:
            """It asks for a count of the file's bytes, or gives some of the payload's."""
            offset, content = question
            if isinstance(content, bytes):
                assert payload is not None
                payload.data.cast("B")[offset : offset + len(content)] = content
                return b""
            if time.monotonic() - started > _ABANDON_AFTER_SECONDS and is_abandoned():
                raise RequestError("its request has ended.")
            try:
                file.seek(offset)
                return file.read(content)
            except OSError as error:
                raise RequestError(f"it cannot be read: {error.strerror}.") from None

        with source.open() as file:
            self._answers[:] = [answer]
            try:
                size = file.seek(0, os.SEEK_END)
                return self._worker.call("run", job, size, form, seconds=job.cpu_seconds)
            except WorkerDied as death:
                raise _explained(death, job) from None
            finally:
                self._answers[:] = [lambda _: b""]
                self._tidy()

    def interrupt(self) -> None:
        """Ends the running job from another thread."""
        if (pid := self.pid) is not None:
            with suppress(OSError):
                os.kill(pid, signal.SIGTERM)

    def stop(self) -> None:
        self._worker.close()

    def _tidy(self) -> None:
        """The job's room is free again only once this has returned."""
        waiting = self.finished_recordings
        finished = [waiting.popleft() for _ in range(len(waiting))]
        with suppress(WorkerDied):
            if self.pid and not self._worker.call("tidy", finished, seconds=_TIDY_SECONDS):
                self.stop()


def _explained(death: WorkerDied, job: Job) -> Exception:
    if death.cause == "time":
        return RequestError(
            f"it kept its decoder busy for {job.cpu_seconds:.0f} s without progress, which is far "
            "more than its size calls for. Save it again."
        )
    return MemoryError() if death.cause == "memory" else damaged(death)
