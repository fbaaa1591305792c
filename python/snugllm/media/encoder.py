"""Encodes the media that the scheduler asks for, one slice at a time."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from snugllm.arrays import Array, Floats, Ints
from snugllm.errors import RequestError
from snugllm.graph.stages import find_encoder, stages_of
from snugllm.heap import trim_heap
from snugllm.media.loading import Loading
from snugllm.media.prompt import MediaPrompt, PromptItem

if TYPE_CHECKING:
    from snugllm._native import Batch, Scheduler
    from snugllm.backends.interface import Backend
    from snugllm.graph.model import Model
    from snugllm.media.processors.interface import Processor
    from snugllm.media.workshop import Workshop

# Between two steps, stages run until this has passed.
_SPELL_SECONDS = 0.05
# An engine that has nothing else to run waits this long for a decoder, and then looks for more.
_IDLE_SECONDS = 0.01
# A pass is added within this of the end of the one before.
_RETURN_SECONDS = 0.5

_Finish = Callable[[dict[str, Ints]], "Floats | None"]
"""Gives a slice's output. A cross-attention encoder needs its slots first, which a step gives."""


@dataclass
class _Run:
    """One slice on its way through the encoder."""

    index: int
    backend: Backend
    stages: Generator[None, None, _Finish]
    finish: _Finish | None = None

    def advance(self) -> bool:
        """Runs one stage. True once only `finish` is left."""
        try:
            if self.finish is None:
                next(self.stages)
        except StopIteration as stop:
            self.finish = stop.value
        return self.finish is not None


class MediaEncoder:
    """Holds the encoder outputs that the scheduler counts, and at most one payload of its own.

    A scheduler that awaits media has them made by `work`, a little between each two steps.
    Otherwise `embed` makes them within the step.
    """

    def __init__(
        self, processor: Processor, model: Model, workshop: Workshop, in_stages: bool
    ) -> None:
        self._processor = processor
        self._model = model
        self._workshop = workshop
        self._in_stages = in_stages
        self._sequences: dict[int, tuple[MediaPrompt, PromptItem | None]] = {}
        self.outputs: dict[int, Floats] = {}
        # The item whose slices are being encoded, with its sequence. That may take several steps.
        self._current: tuple[int, Loading] | None = None
        self._run: _Run | None = None
        self._has_moved_on = False
        # When each sequence was added that hears a window again, and so hopes to find its keys.
        self._returning: dict[int, float] = {}

    def add(self, sequence: int, prompt: MediaPrompt, piece: PromptItem | None) -> None:
        self._sequences[sequence] = (prompt, piece)
        if piece is not None:
            self._has_moved_on |= bool(piece.number) and not piece.is_heard
            if piece.is_heard:
                self._returning[sequence] = time.monotonic()
            piece.is_heard = True

    def take_dead_time(self) -> float | None:
        """Once a recording has moved on: KV blocks that have lain unused since then are dead.

        The prefix cache would otherwise keep every window of it.
        """
        has_moved_on, self._has_moved_on = self._has_moved_on, False
        awaited = (added - _RETURN_SECONDS for added in self._returning.values())
        return min(awaited, default=time.monotonic()) if has_moved_on else None

    def remove(self, sequence: int) -> None:
        if sequence not in self._sequences:
            return
        if self._current and self._current[0] == sequence:
            self._let_go()
        prompt, piece = self._sequences.pop(sequence)
        self._returning.pop(sequence, None)
        for item in [piece] if piece else [each[0] for each in prompt.slices]:
            if not item.looked_up:
                # Later caches served it. It still counts, and stays fresh, as if it had been read.
                item.looked_up = True
                self._workshop.cache.get(item.key)

    def evict(self, outputs: Iterable[int]) -> None:
        for output in outputs:
            self.outputs.pop(output, None)

    def forget(self) -> None:
        """Follows `Scheduler.restart`."""
        self.outputs.clear()
        self._let_go()

    def work(self, backend: Backend, scheduler: Scheduler, is_idle: bool) -> None:
        """Takes the slice that the scheduler awaits a little further.

        After an error, the sequence that awaits it must be removed.
        """
        assert scheduler.awaited_media is not None
        sequence, position = scheduler.awaited_media
        item, index = self._slice(sequence, position)
        if self._loading(sequence, item).wait(_IDLE_SECONDS if is_idle else 0) is None:
            return
        run = self._begin(backend, sequence, item, index)
        deadline = time.monotonic() + _SPELL_SECONDS
        while not run.advance():
            if time.monotonic() >= deadline:
                return
        scheduler.offer_media()

    def embed(
        self, backend: Backend, scheduler: Scheduler, batch: Batch
    ) -> tuple[Floats | None, dict[int, RequestError]]:
        """The rows for `batch.media_rows`, and the sequences that ended because of an item.

        The scheduler has already dropped those. The batch still runs.
        """
        self.evict(batch.evicted_outputs)
        failed: dict[int, RequestError] = {}
        errors: dict[PromptItem, RequestError] = {}

        def run(sequence: int, position: int | None, extra: dict[str, Ints]) -> Floats | None:
            item, index = self._slice(sequence, position)
            if item not in errors:
                try:
                    return self._encode(backend, sequence, item, index, extra)
                except RequestError as error:
                    errors[item] = error.with_traceback(None)
            failed.update(dict.fromkeys(scheduler.abort_media(item.slice_key(index)), errors[item]))
            return None

        for output, sequence, position in batch.encoder_runs:
            if (rows := run(sequence, position, {})) is not None:
                self.outputs[output] = rows
        for sequence, slots in batch.cross_runs:
            group = next(i for i, each in enumerate(self._model.kv_groups) if each.cross_tokens)
            run(sequence, None, {f"slots.{group}": slots})
        if self._current and self._has_passed(batch, self._current[0], self._current[1].item):
            self._let_go()
        return self._gather(batch), failed

    def _slice(self, sequence: int, position: int | None) -> tuple[PromptItem, int]:
        prompt, piece = self._sequences[sequence]
        if position is not None:
            return prompt.slices[position][:2]
        assert piece is not None
        return piece, 0

    def _has_passed(self, batch: Batch, sequence: int, item: PromptItem) -> bool:
        """Whether the batch reaches the item's last slice, which a cache may have served."""
        slices = self._sequences[sequence][0].slices
        if not slices or sequence not in batch.sequences:
            return False
        row = batch.sequences.index(sequence)
        first, reached = batch.positions[batch.query_starts[row : row + 2] - (0, 1)]
        last = len(item.layout.slices) - 1
        ends = (where[0] for each, i, where in slices if each.key == item.key and i == last)
        return any(first <= end <= reached for end in ends)

    def _gather(self, batch: Batch) -> Floats | None:
        if not batch.media_slices:
            return None
        embeddings = np.zeros((len(batch.media_rows), self._model.media_width), np.float32)
        row = 0
        for output, start, stop in batch.media_slices:
            if output in self.outputs:
                embeddings[row : row + stop - start] = self.outputs[output][start:stop]
            row += stop - start
        return embeddings

    def _encode(
        self, backend: Backend, sequence: int, item: PromptItem, index: int, extra: dict[str, Ints]
    ) -> Floats | None:
        try:
            run = self._begin(backend, sequence, item, index)
            while not run.advance():
                pass
            assert run.finish is not None
            return run.finish(extra)
        finally:
            self._end_run()
            if index == len(item.layout.slices) - 1:
                self._let_go()

    def _begin(self, backend: Backend, sequence: int, item: PromptItem, index: int) -> _Run:
        loading = self._loading(sequence, item)
        if self._run is None or self._run.index != index:
            self._run = _Run(index, backend, self._stages(backend, loading, index))
        return self._run

    def _stages(
        self, backend: Backend, loading: Loading, index: int
    ) -> Generator[None, None, _Finish]:
        layout, payload = loading.item.layout, loading.wait(None)
        assert payload is not None
        inputs = self._processor.encoder_inputs(layout, payload, index)
        encoder, model = layout.slices[index].encoder, self._model
        *earlier, last = stages_of(model, encoder) if self._in_stages else [encoder]

        def encode(name: str, extra: dict[str, Ints]) -> Floats | None:
            given: dict[str, Array] = inputs | extra
            declared = find_encoder(model, name).inputs
            return backend.encode(name, {key: given[key] for key in declared})

        for place, name in enumerate(earlier):
            carried = encode(name, {})
            assert carried is not None
            later = [find_encoder(model, each).inputs for each in (*earlier[place + 1 :], last)]
            needed = (key for key in inputs if any(key in each for each in later))
            inputs = {key: inputs[key] for key in needed} | {name: carried}
            del carried
            yield
        if find_encoder(model, last).output is None:
            return lambda slots: encode(last, slots)
        output = encode(last, {})
        return lambda _: output

    def _loading(self, sequence: int, item: PromptItem) -> Loading:
        if self._current is None or self._current[1].item.key != item.key:
            self._let_go()
            self._current = (sequence, Loading(item, self._processor, self._workshop))
        self._current = (sequence, self._current[1])
        return self._current[1]

    def _end_run(self) -> None:
        backend, self._run = self._run and self._run.backend, None
        if backend and self._current and self._current[1].item.borrowed_bytes:
            # The cache may fill again only once its loan is back with the OS.
            backend.trim()
            trim_heap()

    def _let_go(self) -> None:
        self._end_run()
        current, self._current = self._current, None
        if current is not None:
            current[1].release()
