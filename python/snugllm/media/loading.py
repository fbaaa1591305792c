"""Gets an item's payload on a thread of its own, from the cache or by decoding it."""

from __future__ import annotations

import threading

import numpy as np

from snugllm.arrays import Array
from snugllm.errors import RequestError
from snugllm.heap import trim_heap
from snugllm.media.errors import naming
from snugllm.media.footprint import payload_bytes
from snugllm.media.processors.interface import Processor
from snugllm.media.prompt import PromptItem
from snugllm.media.reader import FileItem
from snugllm.media.workshop import Workshop


class Loading:
    """Holds the workshop's turn, and so the plan's room for an item, until it is released."""

    def __init__(self, item: PromptItem, processor: Processor, workshop: Workshop) -> None:
        self.item = item
        self._processor = processor
        self._workshop = workshop
        self._cache = workshop.cache
        self._outcome: Array | BaseException | None = None
        self._is_done, self._is_released = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="snugllm-decoder", daemon=True)
        self._thread.start()

    def wait(self, seconds: float | None) -> Array | None:
        """The payload, or None if it is not there in time."""
        if not self._is_done.wait(seconds):
            return None
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def release(self) -> None:
        """Never waits for a decoder, which stops by itself."""
        self._is_released.set()
        if self._is_done.is_set():
            self._thread.join()

    def _run(self) -> None:
        with self._workshop.turn():
            try:
                if not self._is_released.is_set():
                    with naming(self.item.name, self.item.header.modality):
                        self._outcome = self._load()
            except RequestError as error:
                # A new one, since this one's traceback holds the pixels.
                self._outcome = type(error)(str(error), error.param)
            except BaseException as error:
                self._outcome = error
            self._is_done.set()
            self._is_released.wait()
            self._outcome = None

    def _load(self) -> Array:
        item, cache, size = self.item, self._cache, payload_bytes(self.item.layout)
        room = cache.stats().capacity_bytes - item.borrowed_bytes
        found = item.source if isinstance(item.source, np.ndarray) else self._look_up()
        reserved = None
        if found is None and item.is_kept and size <= room and item.key not in cache:
            reserved = cache.reserve(size)
        if item.borrowed_bytes and not self._make_room(room):
            reserved = None
            if not self._make_room(room):
                raise RequestError(
                    "it needs room that other requests' cached items hold. Send it again later."
                )
        if found is not None:
            return self._shaped(found)
        flat = np.empty(size, np.uint8) if reserved is None else reserved
        self._fill(self._shaped(flat))
        if reserved is not None:
            cache.commit(item.key, reserved)
        return self._shaped(flat)

    def _fill(self, payload: Array) -> None:
        source, layout = self.item.source, self.item.layout
        assert not isinstance(source, np.ndarray)
        if isinstance(source, FileItem):
            job = source.job(self._processor, layout)
            self._workshop.run(job, source.file, payload, self._is_released.is_set)
        else:
            self._processor.preprocess(layout, source.decode(layout), payload)
        # Large blocks are left in the heap, which the encoder's arena cannot reuse.
        trim_heap()

    def _look_up(self) -> Array | None:
        self.item.looked_up = True
        found = self._cache.get(self.item.key)
        return found and found[0]

    def _make_room(self, room: int) -> bool:
        self._cache.shrink(room)
        trim_heap()
        return self._cache.stats().used_bytes <= room

    def _shaped(self, flat: Array) -> Array:
        layout = self.item.layout
        return flat.view(layout.payload_type).reshape(layout.payload_shape)
