"""Decodes and encodes the media that a step needs, one item at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from snugllm.arrays import Array, Floats, Ints
from snugllm.errors import RequestError
from snugllm.heap import trim_heap
from snugllm.media.errors import naming
from snugllm.media.footprint import payload_bytes
from snugllm.media.prompt import MediaPrompt, PromptItem

if TYPE_CHECKING:
    from snugllm._native import Batch, MediaCache, Scheduler
    from snugllm.backends.interface import Backend
    from snugllm.graph.model import Model
    from snugllm.media.processors.interface import Processor


class MediaEncoder:
    """Holds the encoder outputs that the scheduler counts, and at most one payload of its own."""

    def __init__(self, processor: Processor, model: Model, cache: MediaCache) -> None:
        self._processor = processor
        self._model = model
        self._cache = cache
        self._sequences: dict[int, tuple[MediaPrompt, PromptItem | None]] = {}
        self.outputs: dict[int, Floats] = {}
        # The item whose slices are being encoded. That may take several steps.
        self._current: tuple[PromptItem, Array] | None = None

    def add(self, sequence: int, prompt: MediaPrompt, piece: PromptItem | None) -> None:
        self._sequences[sequence] = (prompt, piece)

    def remove(self, sequence: int) -> None:
        if sequence not in self._sequences:
            return
        prompt, piece = self._sequences.pop(sequence)
        for item in [piece] if piece else [each[0] for each in prompt.slices]:
            if self._current and self._current[0] is item:
                self._current = None
            if not item.looked_up:
                # Later caches served it. It still counts, and stays fresh, as if it had been read.
                item.looked_up = True
                self._cache.get(item.key)

    def evict(self, outputs: Iterable[int]) -> None:
        for output in outputs:
            self.outputs.pop(output, None)

    def forget(self) -> None:
        """Follows `Scheduler.restart`."""
        self.outputs.clear()
        self._current = None

    def embed(
        self, backend: Backend, scheduler: Scheduler, batch: Batch
    ) -> tuple[Floats | None, dict[int, RequestError]]:
        """The rows for `batch.media_rows`, and the sequences that ended because of an item.

        The scheduler has already dropped those. The batch still runs.
        """
        self.evict(batch.evicted_outputs)
        failed: dict[int, RequestError] = {}
        errors: dict[PromptItem, RequestError] = {}

        def run(item: PromptItem, index: int, extra: dict[str, Ints]) -> Floats | None:
            if item not in errors:
                try:
                    return self._encode(backend, item, index, extra)
                except RequestError as error:
                    # A new one, since this one's traceback holds the pixels.
                    errors[item] = type(error)(str(error), error.param)
            failed.update(dict.fromkeys(scheduler.abort_media(item.slice_key(index)), errors[item]))
            return None

        for output, sequence, position in batch.encoder_runs:
            item, index, _ = self._sequences[sequence][0].slices[position]
            if (rows := run(item, index, {})) is not None:
                self.outputs[output] = rows
        for sequence, slots in batch.cross_runs:
            piece = self._sequences[sequence][1]
            assert piece is not None
            group = next(i for i, each in enumerate(self._model.kv_groups) if each.cross_tokens)
            run(piece, 0, {f"slots.{group}": slots})
        return self._gather(batch), failed

    def _gather(self, batch: Batch) -> Floats | None:
        if not batch.media_slices:
            return None
        embeddings = np.zeros((len(batch.media_rows), self._model.hidden_size), np.float32)
        row = 0
        for output, start, stop in batch.media_slices:
            if output in self.outputs:
                embeddings[row : row + stop - start] = self.outputs[output][start:stop]
            row += stop - start
        return embeddings

    def _encode(
        self, backend: Backend, item: PromptItem, index: int, extra: dict[str, Ints]
    ) -> Floats | None:
        with naming(item.name, item.header.modality):
            payload = self._payload(item)
        try:
            inputs = self._processor.encoder_inputs(item.layout, payload, index)
            return backend.encode(item.layout.slices[index].encoder, inputs | extra)
        finally:
            if index == len(item.layout.slices) - 1:
                self._current = None
            if item.borrowed_bytes:
                # The cache may fill again only once its loan is back with the OS.
                backend.trim()
                trim_heap()

    def _payload(self, item: PromptItem) -> Array:
        if self._current and self._current[0] is item:
            return self._current[1]
        self._current = None
        layout, source = item.layout, item.source
        room = self._cache.stats().capacity_bytes - item.borrowed_bytes
        found = source if isinstance(source, np.ndarray) else self._look_up(item)
        reserved = None
        if found is None and payload_bytes(layout) <= room and item.key not in self._cache:
            reserved = self._cache.reserve(payload_bytes(layout), item.cache_header())
        if item.borrowed_bytes and not self._make_room(room):
            reserved = None
            if not self._make_room(room):
                raise RequestError(
                    "it needs room that other requests' cached items hold. Send it again later."
                )
        flat = found if found is not None else reserved
        if flat is None:
            flat = np.empty(payload_bytes(layout), np.uint8)
        if found is None:
            assert not isinstance(source, np.ndarray)
            self._processor.preprocess(layout, source.decode(layout), _shaped(flat, item))
            if reserved is not None:
                self._cache.commit(item.key, reserved)
            # Decoders leave large blocks in the heap, which the encoder's arena cannot reuse.
            trim_heap()
        self._current = (item, _shaped(flat, item))
        return self._current[1]

    def _look_up(self, item: PromptItem) -> Array | None:
        item.looked_up = True
        found = self._cache.get(item.key)
        return found[0] if found and found[1] == item.cache_header() else None

    def _make_room(self, room: int) -> bool:
        self._cache.shrink(room)
        trim_heap()
        return self._cache.stats().used_bytes <= room


def _shaped(flat: Array, item: PromptItem) -> Array:
    return flat.view(item.layout.payload_type).reshape(item.layout.payload_shape)
