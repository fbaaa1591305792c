"""The plan has room for one item. Opening, decoding and encoding take it in turns."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from snugllm.arrays import Array
from snugllm.config.sizes import format_size
from snugllm.errors import RequestError
from snugllm.heap import trim_heap
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.process import DecoderProcess, Job

if TYPE_CHECKING:
    from snugllm._native import MediaCache


class Workshop:
    """Only the holder of the turn fills the cache, so it may also use what stands empty there."""

    def __init__(self, cache: MediaCache, item_bytes: int) -> None:
        self.cache = cache
        self.most_bytes = item_bytes + cache.stats().capacity_bytes
        """The room that a file gets when the cache has given way."""
        self.process = DecoderProcess()
        self._line: deque[object] = deque()
        self._changed = threading.Condition()
        self._should_rest = False
        self._recordings = itertools.count()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """First come, first served."""
        place = object()
        try:
            with self._changed:
                self._line.append(place)
                self._changed.wait_for(lambda: self._line[0] is place)
            yield
        finally:
            with self._changed:
                self._line.remove(place)
                self._changed.notify_all()
                self._rest_if_asked()

    def run(
        self,
        job: Job,
        source: MediaFile,
        payload: Array | None = None,
        is_abandoned: Callable[[], bool] = bool,
    ) -> Any:
        """Within a turn. A job that runs short is tried once more, with the cache emptied."""
        while True:
            used = self.cache.stats().used_bytes
            room = max(0, self.most_bytes - used - source.open_bytes)
            try:
                return self.process.run(
                    replace(job, room_bytes=room), source, payload, is_abandoned
                )
            except MemoryError:
                self.cache.shrink(0)
                trim_heap()
            if self.cache.stats().used_bytes >= used:
                raise RequestError(
                    f"reading it takes more than the {format_size(room)} that the plan can spare. "
                    "Save it again without its metadata or at a smaller size, or start the engine "
                    "with a larger mm_processor_cache_gb."
                )

    def name_recording(self, source: MediaFile) -> int:
        """The process keeps its place in a recording for as long as `source` lives."""
        number = next(self._recordings)
        weakref.finalize(source, self.process.finished_recordings.append, number)
        return number

    def rest(self) -> None:
        """Ends the process as soon as nothing is in line. The next job starts another."""
        with self._changed:
            self._should_rest = True
            self._rest_if_asked()

    def close(self) -> None:
        self.rest()
        self.process.interrupt()

    def _rest_if_asked(self) -> None:
        if self._should_rest and not self._line:
            self._should_rest = False
            self.process.stop()
