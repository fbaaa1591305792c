"""The decoder process. It runs one job at a time, under limits that the kernel enforces.

It opens no file itself: it asks the engine for each run of bytes. Its messages are lines of JSON,
so that the engine never unpickles what a hostile file may have shaped.
"""

from __future__ import annotations

import ctypes
import errno
import gc
import io
import json
import mmap
import os
import pickle
import signal
import sys
import time
import warnings
from typing import Any, BinaryIO

import numpy as np

from snugllm.errors import RequestError
from snugllm.heap import trim_heap
from snugllm.media.decoding import jobs, limits
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.process import CHUNK_BYTES, KEPT_BYTES, SPARE_BYTES, Job

_BUFFER_BYTES = 64 << 10
_HEARTBEAT_SECONDS = 0.25
# Address space that a job left mapped could be touched later, unseen by the limit.
_KEPT_ADDRESS_BYTES = 48 << 20


class _Worker:
    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._base = _memory()
        self._cpu_seconds = self._next_heartbeat = 0.0
        limits.on_progress = self._progress

    def serve(self) -> None:
        while True:
            job: Job = pickle.load(self._incoming)
            for recording in job.finished_recordings:
                jobs.streams.pop(recording, None)
            before = _memory()
            jobs.load_libraries(job.modality)
            self._base += _memory() - before
            self._run(job)
            _limit(None, 0)
            self._send({"is_spent": self._is_spent()})

    def read(self, offset: int, count: int) -> bytes:
        self._send({"read": (offset, count)})
        data: bytes = pickle.load(self._incoming)
        return data

    def _run(self, job: Job) -> None:
        size = job.num_file_bytes
        source = MediaFile(lambda: io.BufferedReader(_File(self, size), _BUFFER_BYTES), size)
        resident, mapped = _memory()
        self._cpu_seconds = job.cpu_seconds
        _limit(mapped + job.room_bytes + SPARE_BYTES - (resident - self._base[0]), job.cpu_seconds)
        _errno().value = 0
        try:
            if job.payload is None:
                self._send({"result": job.function(source, *job.arguments)})
                return
            shape, kind = job.payload
            pages = _pages(int(np.prod(shape)) * np.dtype(kind).itemsize)
            job.function(source, np.frombuffer(pages, kind).reshape(shape), *job.arguments)
        except Exception as error:
            # Some codecs report a failed allocation as damage.
            if isinstance(error, MemoryError) or _errno().value == errno.ENOMEM:
                _limit(None, 0)
                self._send({"is_short": True})
            elif isinstance(error, RequestError):
                self._send({"error": (str(error), error.param)})
            else:
                self._send({"fault": f"{type(error).__name__}: {error}"[:300]})
            return
        self._send({"result": None})
        for start in range(0, len(pages), CHUNK_BYTES):
            self._outgoing.write(pages[start : start + CHUNK_BYTES])
            if sys.platform == "linux":
                # So that the two processes together hold the payload once.
                pages.madvise(mmap.MADV_DONTNEED, start, CHUNK_BYTES)

    def _is_spent(self) -> bool:
        """Gives back what the job left. True if only a new process would."""

        def is_over() -> bool:
            return bool((_memory() - self._base > (KEPT_BYTES, _KEPT_ADDRESS_BYTES)).any())

        while is_over():
            gc.collect()
            trim_heap()
            if not is_over():
                break
            if not jobs.streams:
                return True
            del jobs.streams[next(iter(jobs.streams))]
        return False

    def _progress(self) -> None:
        """Renews the job's time. The engine gets a chance to end it, as does the engine's death."""
        if (now := time.monotonic()) >= self._next_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_SECONDS
            _limit_time(self._cpu_seconds)
            self.read(0, 0)

    def _send(self, message: dict[str, Any]) -> None:
        self._outgoing.write(json.dumps(message).encode() + b"\n")
        self._outgoing.flush()


class _File(io.RawIOBase):
    """The file of whichever job is running."""

    def __init__(self, worker: _Worker, size: int) -> None:
        self._worker, self._size, self._position = worker, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "an offset lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), CHUNK_BYTES, self._size - self._position))
        data = self._worker.read(self._position, count) if count else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        # The default would ask for 8 KiB at a time.
        whole = io.BytesIO()
        while chunk := self.read(CHUNK_BYTES):
            whole.write(chunk)
        return whole.getvalue()


def _pages(num_bytes: int) -> mmap.mmap:
    if sys.platform == "linux":
        return mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
    return mmap.mmap(-1, num_bytes)


def _memory() -> np.ndarray[Any, np.dtype[np.int64]]:
    """The process's own resident bytes, and its writable address space."""
    if sys.platform != "linux":
        return np.zeros(2, np.int64)
    with open("/proc/self/statm", "rb") as file:
        _, resident, shared, _, _, mapped, _ = map(int, file.read().split())
    return np.array([resident - shared, mapped]) * mmap.PAGESIZE


def _errno() -> ctypes.c_int:
    if sys.platform != "linux":
        return ctypes.c_int()
    locate = ctypes.CDLL(None).__errno_location
    locate.restype = ctypes.c_void_p
    return ctypes.c_int.from_address(locate())


def _limit(num_bytes: int | None, cpu_seconds: float) -> None:
    _limit_time(cpu_seconds)
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        within = num_bytes is not None and (hard == resource.RLIM_INFINITY or num_bytes < hard)
        resource.setrlimit(resource.RLIMIT_DATA, (int(num_bytes or 0) if within else hard, hard))


def _limit_time(cpu_seconds: float) -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def main() -> None:
    outgoing = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library may print.
    warnings.simplefilter("ignore")
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        _Worker(sys.stdin.buffer, outgoing).serve()
    except (EOFError, BrokenPipeError):
        os._exit(0)  # The engine has gone.
