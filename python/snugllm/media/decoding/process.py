"""The engine's side of the decoder process, where a file can cost only what it is allowed.

A header's sizes are a guess at that cost: metadata, passes and codecs' own buffers are not in it.
"""

from __future__ import annotations

import json
import os
import pickle
import signal
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, cast

from snugllm.arrays import Array
from snugllm.config.multimodal import Modality
from snugllm.errors import RequestError, StepError
from snugllm.media.decoding.file import MediaFile
from snugllm.media.errors import damaged

CHUNK_BYTES = 1 << 20
KEPT_BYTES = 8 << 20
"""What the process may hold between jobs, beyond its libraries: open recordings and leftovers."""
SPARE_BYTES = KEPT_BYTES + (4 << 20)
"""What it may hold during a job, beyond its libraries and the job's room."""

_MAX_MESSAGE_BYTES = 4 << 20
# A shorter job is left to end, since a new process would take as long to start.
_ABANDON_AFTER_SECONDS = 0.5
# One thread, and large blocks straight from the OS, so that what is freed is given back.
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": "1048576",
    "MALLOC_TRIM_THRESHOLD_": "2097152",
}
# The path is set before any import, since Python puts the current folder first on it.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; from snugllm.media.decoding.worker import main; main()"
)


@dataclass(frozen=True)
class Job:
    modality: Modality
    function: Callable[..., Any]
    """One of `jobs`. It gets the file, the payload if there is one, and then `arguments`."""
    arguments: tuple[Any, ...]
    cpu_seconds: float
    """How long it may compute without making progress."""
    room_bytes: int = 0
    num_file_bytes: int = 0
    payload: tuple[tuple[int, ...], str] | None = None
    finished_recordings: tuple[int, ...] = ()


class DecoderProcess:
    """Starts on first use, and again after it has died. Call it from one thread at a time."""

    def __init__(self) -> None:
        self.finished_recordings: deque[int] = deque()
        """Any thread may add those that will not be read again."""
        self._process: subprocess.Popen[bytes] | None = None
        self._end: Callable[[], object] = lambda: None

    @property
    def pid(self) -> int | None:
        return None if self._process is None else self._process.pid

    def run(
        self,
        job: Job,
        source: MediaFile,
        payload: Array | None = None,
        is_abandoned: Callable[[], bool] = bool,
    ) -> Any:
        """The job's result. Raises `MemoryError` if its room was too little."""
        count = len(self.finished_recordings)
        job = replace(
            job,
            payload=None if payload is None else (payload.shape, payload.dtype.name),
            finished_recordings=tuple(self.finished_recordings.popleft() for _ in range(count)),
        )
        with source.open() as file:
            job = replace(job, num_file_bytes=file.seek(0, os.SEEK_END))
            process = self._start()
            try:
                reply, is_spent = _converse(process, job, file, payload, is_abandoned)
            except (EOFError, BrokenPipeError):
                status = process.wait()
                self.stop()
                raise _death(status, job) from None
            except BaseException:
                self.stop()
                raise
        if is_spent or "is_short" in reply:
            self.stop()
        if "is_short" in reply:
            raise MemoryError
        if "error" in reply:
            raise RequestError(*reply["error"])
        if "fault" in reply:
            raise damaged(reply["fault"])
        return reply["result"]

    def interrupt(self) -> None:
        """Ends the running job from another thread."""
        if (process := self._process) is not None:
            process.kill()

    def stop(self) -> None:
        self._process = None
        self._end()

    def _start(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, *map(os.path.abspath, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | _ENVIRONMENT,
                    start_new_session=True,  # Ctrl-C is the engine's to handle.
                )
            except OSError as error:
                raise StepError(f"The media decoder cannot be started: {error}.") from None
            self._end = weakref.finalize(self, _end, self._process, os.getpid())
        return self._process


def _converse(
    process: subprocess.Popen[bytes],
    job: Job,
    file: BinaryIO,
    payload: Array | None,
    is_abandoned: Callable[[], bool],
) -> tuple[dict[str, Any], bool]:
    """The job's outcome, and whether the process holds too much to be used again."""
    outgoing, incoming = cast(Any, process.stdin), cast(Any, process.stdout)

    def send(message: object) -> None:
        outgoing.write(pickle.dumps(message))
        outgoing.flush()

    def receive() -> dict[str, Any]:
        line = incoming.readline(_MAX_MESSAGE_BYTES)
        if not line.endswith(b"\n"):
            if len(line) == _MAX_MESSAGE_BYTES:
                process.kill()
            raise EOFError
        return cast("dict[str, Any]", json.loads(line))

    started = time.monotonic()
    send(job)
    while "read" in (reply := receive()):
        if time.monotonic() - started > _ABANDON_AFTER_SECONDS and is_abandoned():
            raise RequestError("its request has ended.")
        offset, count = reply["read"]
        try:
            file.seek(offset)
            data = file.read(min(count, CHUNK_BYTES))
        except OSError as error:
            raise RequestError(f"it cannot be read: {error.strerror}.") from None
        send(data)
    due = payload.data.cast("B") if payload is not None and "result" in reply else b""
    if due and incoming.readinto(due) < len(due):
        raise EOFError
    return reply, receive()["is_spent"]


def _death(status: int, job: Job) -> Exception:
    if sys.platform != "win32" and status == -signal.SIGPROF:
        return RequestError(
            f"it kept its decoder busy for {job.cpu_seconds:.0f} s without progress, which is far "
            "more than its size calls for. Save it again."
        )
    if status == -signal.SIGABRT:
        return MemoryError()  # C++ and Python end so where an allocation must not fail.
    return damaged(f"its decoder stopped with status {status}")


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        with suppress(BrokenPipeError), process:
            pass  # Leaving closes the pipes, and waits.
        process.wait()
