"""Schedule, run, update: the step, and the bookkeeping of the requests that it serves."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from snugllm.arrays import Ints
from snugllm.backends.interface import Backend, Scoring, Step, StepResult
from snugllm.engine.backlog import Backlog
from snugllm.engine.completion import Completion, OpenRequest
from snugllm.engine.request import Delta, Request
from snugllm.errors import RequestError

if TYPE_CHECKING:
    from snugllm._native import Batch, Scheduler
    from snugllm.media.pipeline import Media

    _Launched = tuple[Batch, Callable[[], StepResult]]


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        backend: Backend,
        media: Media,
        backlog: Backlog,
        new_completion: Callable[[OpenRequest, int], Completion],
        seed: int,
    ) -> None:
        self._scheduler = scheduler
        self._backend = backend
        self._media = media
        self._backlog = backlog
        self._new_completion = new_completion
        self._seeds = random.Random(seed)
        self._sequence_ids = itertools.count()
        self._requests: dict[str, OpenRequest] = {}
        self._completions: dict[int, Completion] = {}
        self._constrained: set[int] = set()
        self._in_flight: _Launched | None = None
        self._deltas: list[Delta] = []
        self.step_tokens = 0

    def has_work(self) -> bool:
        return bool(self._requests or self._deltas) or self._in_flight is not None

    def add(self, request_id: str, request: Request) -> None:
        if request_id in self._requests:
            raise RequestError(f"The request id {request_id!r} is in use. Give each its own.")
        seed = request.params.seed
        seed = self._seeds.getrandbits(64) if seed is None else seed
        self._requests[request_id] = opened = OpenRequest(request_id, request, seed)
        self._backlog.add(opened)

    def abort(self, *request_ids: str) -> None:
        owners = {self._requests.pop(each) for each in request_ids if each in self._requests}
        self._backlog.remove(owners)
        for owner in owners:
            for sequence in list(owner.sequences):
                self._drop(sequence)
                self._backlog.finish(owner)

    def step(self) -> list[Delta]:
        while started := self._backlog.start():
            self._start(self._new_completion(*started))
        # A grammar's mask depends on the token before, so such a step cannot run ahead.
        overlap = self._backend.overlaps and not self._constrained
        if not overlap:
            self.drain()
        launched = self._launch()
        self.drain()
        self._in_flight = launched
        if not overlap:
            self.drain()
        deltas, self._deltas = self._deltas, []
        return deltas

    def drain(self) -> None:
        """Waits for the step in flight, if any. The next `step` returns its deltas."""
        launched, self._in_flight = self._in_flight, None
        if launched is not None:
            self._confirm(launched[0], launched[1]())

    def _launch(self) -> _Launched | None:
        batch = self._scheduler.schedule()
        self.step_tokens = 0 if batch is None else len(batch.token_ids)
        if batch is None:
            return None
        for sequence, num_cached_tokens in batch.admitted:
            owner = self._completions[sequence].owner
            if not owner.scheduled_time:
                owner.scheduled_time, owner.num_cached_tokens = time.monotonic(), num_cached_tokens
        media_rows, media, failed = self._media.embed(self._backend, self._scheduler, batch)
        step = Step(batch, media_rows, media, self._token_masks(batch), self._scoring(batch))
        wait = self._backend.submit(step)
        for sequence, error in failed.items():
            if sequence in self._completions:
                self._report(sequence, Delta.failure(self._completions[sequence].owner.id, error))
        return batch, wait

    def _confirm(self, batch: Batch, result: StepResult) -> None:
        endings = dict(self._scheduler.update(result.token_ids, time.monotonic()))
        completions, first = self._completions, 0
        for sequence, _, count in batch.score_runs:
            if sequence in completions:
                completions[sequence].add_scores(result.scores[first : first + count])
            first += count
        for row, sequence in enumerate(batch.sample_sequences):
            completion = completions.get(sequence)
            if completion is not None:
                ending = endings.get(sequence)
                delta = completion.advance(result.token_ids[row], result.logprobs.get(row), ending)
                if ending is None and delta.finish_reason is None:
                    self._deltas.append(delta)
                else:
                    self._report(sequence, delta)

    def _token_masks(self, batch: Batch) -> dict[int, Ints]:
        if not self._constrained:
            return {}
        return {
            row: grammar.mask().view(np.int32)
            for row, sequence in enumerate(batch.sample_sequences)
            if sequence in self._constrained and (grammar := self._completions[sequence].grammar)
        }

    def _scoring(self, batch: Batch) -> Scoring | None:
        if not (runs := batch.score_runs):
            return None
        wanted = [self._completions[sequence].params.prompt_logprobs for sequence, _, _ in runs]
        num_logprobs = np.repeat(np.array(wanted, np.int32), [count for _, _, count in runs])
        return Scoring(batch.score_rows, batch.score_targets, num_logprobs)

    def _start(self, completion: Completion) -> None:
        sequence, owner = next(self._sequence_ids), completion.owner
        request = owner.request
        self._completions[sequence] = completion
        owner.sequences.append(sequence)
        probing = completion.probe is not None
        if completion.grammar is not None and not probing:
            self._constrained.add(sequence)
        options: dict[str, Any] = {"cache_salt": request.cache_salt}
        try:
            if request.media is not None:
                options |= request.media.scheduler_arguments(completion.piece)
                self._media.add(sequence, request.media, completion.piece)
            self._backend.add_sequence(sequence, completion.sampler_settings())
            self._scheduler.add(
                sequence,
                completion.prompt(),
                max_tokens=1 if probing else request.max_tokens,
                stop_token_ids=request.decoding.stop_token_ids,
                priority=request.priority,
                score_prompt=completion.scores_prompt and not probing,
                **options,
            )
        except ValueError as error:
            refusal = error if isinstance(error, RequestError) else RequestError(str(error))
            self._report(sequence, Delta.failure(owner.id, refusal))

    def _report(self, sequence: int, delta: Delta) -> None:
        """Records the last delta of a sequence."""
        completion = self._completions[sequence]
        owner = completion.owner
        if delta.token_ids or delta.error is not None:
            self._deltas.append(delta)
        if delta.error is not None:
            self.abort(owner.id)
            return
        self._drop(sequence)
        if delta.finish_reason is None:
            self._start(completion)  # The next piece of a recording.
            return
        self._backlog.finish(owner)
        owner.num_finished += 1
        if owner.num_finished == owner.request.params.n:
            delta.finished = True
            del self._requests[owner.id]

    def _drop(self, sequence: int) -> None:
        self._completions.pop(sequence).owner.sequences.remove(sequence)
        self._constrained.discard(sequence)
        self._scheduler.abort(sequence)
        self._backend.remove_sequence(sequence)
        self._media.remove(sequence)
