"""The object in the decoder process. It runs one job at a time, within that job's room.

It opens no file itself: it asks the engine for each run of bytes.
"""

from __future__ import annotations

import ctypes
import errno
import gc
import io
import math
import mmap
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from snugllm import worker
from snugllm.arrays import Array
from snugllm.errors import RequestError
from snugllm.heap import trim_heap
from snugllm.media.decoding import jobs, limits
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.process import KEPT_BYTES, SPARE_BYTES, Job
from snugllm.media.errors import damaged

_CHUNK_BYTES = 256 << 10
_BUFFER_BYTES = 64 << 10
_HEARTBEAT_SECONDS = 0.25
# Address space that a job left mapped could be touched later, unseen by the limit.
_KEPT_ADDRESS_BYTES = 48 << 20
_M_MMAP_THRESHOLD = -3


class Decoder:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None) if sys.platform == "linux" else None
        if set_option := getattr(self._libc, "mallopt", None):
            # Large blocks then always come from the OS, and go back to it when they are freed.
            set_option(_M_MMAP_THRESHOLD, 1 << 20)
        self._base = _memory()
        self._cpu_seconds = self._next_heartbeat = 0.0
        limits.on_progress = self._progress

    def run(self, job: Job, num_bytes: int, form: tuple[tuple[int, ...], str] | None) -> Any:
        """With the `form` of a payload, the job fills one and it is sent to the engine."""
        source = MediaFile(lambda: io.BufferedReader(_File(num_bytes), _BUFFER_BYTES), num_bytes)
        before = _memory()
        jobs.load_libraries(job.modality)
        self._base += _memory() - before
        self._cpu_seconds = job.cpu_seconds
        resident, mapped = _memory().tolist()
        _limit_memory(mapped + job.room_bytes + SPARE_BYTES - (resident - int(self._base[0])))
        last_error = self._errno()
        last_error.value = 0
        try:
            if form is None:
                return job.function(source, *job.arguments)
            pages = _pages(math.prod(form[0]) * np.dtype(form[1]).itemsize)
            job.function(source, np.frombuffer(pages, form[1]).reshape(form[0]), *job.arguments)
        except Exception as error:
            # Some codecs report a failed allocation as damage.
            if isinstance(error, MemoryError) or last_error.value == errno.ENOMEM:
                raise MemoryError from None
            raise (error if isinstance(error, RequestError) else damaged(error)) from None
        finally:
            _limit_memory(None)
        for start in range(0, len(pages), _CHUNK_BYTES):
            worker.ask((start, pages[start : start + _CHUNK_BYTES]))
            if sys.platform == "linux":
                # So that the two processes together hold the payload once.
                pages.madvise(mmap.MADV_DONTNEED, start, _CHUNK_BYTES)
        return None

    def tidy(self, finished_recordings: Sequence[int]) -> bool:
        """Gives back what the last job left. False if only a new process would."""

        def is_tidy() -> bool:
            return bool((_memory() - self._base <= (KEPT_BYTES, _KEPT_ADDRESS_BYTES)).all())

        for recording in finished_recordings:
            jobs.streams.pop(recording, None)
        while not is_tidy():
            gc.collect()
            trim_heap()
            if is_tidy():
                break
            if not jobs.streams:
                return False
            del jobs.streams[next(iter(jobs.streams))]
        return True

    def _progress(self) -> None:
        """Renews the job's time. The engine gets a chance to end it, as does the engine's death."""
        if (now := time.monotonic()) >= self._next_heartbeat:
            self._next_heartbeat = now + _HEARTBEAT_SECONDS
            worker.limit_time(self._cpu_seconds)
            worker.ask((0, 0))

    def _errno(self) -> ctypes.c_int:
        if self._libc is None:
            return ctypes.c_int()
        locate = self._libc["__errno_location"]
        locate.restype = ctypes.c_void_p
        return ctypes.c_int.from_address(locate())


class _File(io.RawIOBase):
    """The file of whichever job is running."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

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
        count = max(0, min(len(buffer), _CHUNK_BYTES, self._size - self._position))
        data = worker.ask((self._position, count)) if count else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        # The default would ask for 8 KiB at a time.
        whole = io.BytesIO()
        while chunk := self.read(_CHUNK_BYTES):
            whole.write(chunk)
        return whole.getvalue()


def _pages(num_bytes: int) -> mmap.mmap:
    if sys.platform == "linux":
        return mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
    return mmap.mmap(-1, num_bytes)


def _memory() -> Array:
    """The process's own resident bytes, and its writable address space."""
    if sys.platform != "linux":
        return np.zeros(2, np.int64)
    with open("/proc/self/statm", "rb") as file:
        _, resident, shared, _, _, mapped, _ = map(int, file.read().split())
    return np.array([(resident - shared) * mmap.PAGESIZE, mapped * mmap.PAGESIZE])


def _limit_memory(data_bytes: int | None) -> None:
    if sys.platform == "linux":
        import resource

        most = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (min(data_bytes or most, most), most))
