"""Schedule, run, update: the step, and the bookkeeping of the requests that it serves."""

from __future__ import annotations

import itertools
import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from snugllm._native import Batch, Scheduler
from snugllm.arrays import Ints
from snugllm.backends.cpu import CpuBackend
from snugllm.backends.interface import Backend, Scoring, Step, StepResult, TokenLogprobs
from snugllm.engine.request import Delta, Request
from snugllm.engine.step.backlog import Backlog
from snugllm.engine.step.completion import Completion, OpenRequest
from snugllm.engine.step.constrained import Constrained
from snugllm.errors import RequestError, SnugError, StepError

if TYPE_CHECKING:
    from snugllm.engine.speculation.speculator import Speculator
    from snugllm.media.encoder import MediaEncoder

    _Launched = tuple[Batch, Callable[[], StepResult]]

logger = logging.getLogger(__name__)

# For starting sequences. Those that run wait meanwhile, so the rest start after the step.
_STARTING_SECONDS = 0.1


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        backend: Backend,
        encoder: MediaEncoder | None,
        backlog: Backlog,
        new_completion: Callable[[OpenRequest, int], Completion],
        seed: int,
        speculator: Speculator | None = None,
    ) -> None:
        self._speculator = speculator
        self._scheduler = scheduler
        self._backend = backend
        self._encoder = encoder
        self._backlog = backlog
        self._new_completion = new_completion
        self._seeds = random.Random(seed)
        self._sequence_ids = itertools.count()
        self._requests: dict[str, OpenRequest] = {}
        self._completions: dict[int, Completion] = {}
        self._constrained = Constrained()
        self._masks: dict[int, Callable[[], Ints]] = {}
        self._adapter_slots: dict[int, int] = {}
        self._in_flight: _Launched | None = None
        self._deltas: list[Delta] = []
        self.step_tokens = 0
        self.generation_tokens = 0
        """Unlike the scheduler's count, it leaves out drafts that followed a stop string."""

    def has_work(self) -> bool:
        return bool(self._requests or self._deltas) or self._in_flight is not None

    def add(self, request_id: str, request: Request) -> None:
        if request_id in self._requests:
            raise RequestError(f"The request id {request_id!r} is in use. Give each its own.")
        seed = request.spare_seed if request.params.seed is None else request.params.seed
        seed = self._seeds.getrandbits(64) if seed is None else seed
        self._requests[request_id] = opened = OpenRequest(request_id, request, seed)
        self._backlog.add(opened)

    def abort(self, *request_ids: str) -> None:
        owners = {self._requests.pop(each) for each in request_ids if each in self._requests}
        self._backlog.remove(owners)
        for owner in owners:
            for sequence in list(owner.sequences):
                self._backlog.finish(owner, self._completions[sequence].index)
                self._drop(sequence)

    def step(self) -> list[Delta]:
        deadline = time.monotonic() + _STARTING_SECONDS
        while time.monotonic() < deadline and (started := self._backlog.start()):
            self._start(self._new_completion(*started))
        if self._constrained:
            for then in self._constrained.answers(is_idle=not self.step_tokens):
                then()
        try:
            self._advance()
        except Exception as error:
            self._recover(error)
        if self._encoder and (awaited := self._scheduler.awaited_media):
            self._work_on_media(self._encoder, awaited[0])
        deltas, self._deltas = self._deltas, []
        return deltas

    def drain(self) -> None:
        """Waits for the step in flight, if any. The next `step` returns its deltas."""
        try:
            self._confirm()
        except Exception as error:
            self._recover(error)

    def _advance(self) -> None:
        backend, started, self.step_tokens = self._backend, time.monotonic(), 0
        # Masks and drafts depend on the token before, so such a step cannot run ahead.
        is_masked = bool(self._constrained or self._masks)
        overlap = backend.overlaps and not is_masked
        if overlap and self._speculator:
            overlap = not self._speculator.turns.take()
        if not overlap:
            self._confirm()
        needs_batch = overlap or is_masked
        if self._speculator and not overlap:
            self._speculator.propose()
            needs_batch |= self._speculator.fills_batch
        if isinstance(backend, CpuBackend) and not needs_batch:
            stepped = backend.step(self._scheduler, self._adapter_slots, started)
        else:
            stepped = self._scheduler.schedule()
        if isinstance(stepped, tuple):
            self.step_tokens, admitted, sequences, token_ids, logprobs, endings = stepped
            self._admit(admitted, started)
            self._deliver(self.step_tokens, sequences, token_ids, logprobs, endings)
            return
        launched = None if stepped is None else self._launch(stepped)
        self._confirm()
        self._in_flight = launched
        if not overlap:
            self._confirm()

    def _work_on_media(self, encoder: MediaEncoder, sequence: int) -> None:
        try:
            encoder.work(self._backend, self._scheduler, is_idle=not self.step_tokens)
        except RequestError as error:
            self._fail(sequence, error.with_traceback(None))
        except Exception as error:
            self.drain()
            self._backend.recover()
            self._fail(sequence, _step_error(error))

    def _launch(self, batch: Batch) -> _Launched:
        self.step_tokens = len(batch.token_ids)
        self._admit(batch.admitted, time.monotonic())
        media = None
        failed: Mapping[int, Exception] = {}
        if self._encoder:
            media, failed = self._encoder.embed(self._backend, self._scheduler, batch)
        media_rows = None if media is None else batch.media_rows
        try:
            if self._speculator:
                self._speculator.fill(batch)
            masks = self._constrained.masks(batch)
            rows = enumerate(batch.sample_sequences) if self._masks else ()
            masks |= {row: self._masks[each]() for row, each in rows if each in self._masks}
            step = Step(batch, media_rows, media, masks, self._scoring(batch))
            if self._adapter_slots:
                slots = np.array(
                    [self._adapter_slots.get(it, 0) for it in batch.sequences], np.int32
                )
                step = replace(step, adapter_slots=slots.repeat(np.diff(batch.query_starts)))
            return batch, self._backend.submit(step)
        finally:
            for sequence, error in failed.items():
                self._fail(sequence, error)

    def _confirm(self) -> None:
        launched, self._in_flight = self._in_flight, None
        if launched is None:
            return
        batch, result = launched[0], launched[1]()
        endings = self._scheduler.update(result.token_ids, time.monotonic())
        first = 0
        for sequence, _, count in batch.score_runs:
            if sequence in self._completions:
                self._completions[sequence].add_scores(result.scores[first : first + count])
            first += count
        self._deliver(
            len(batch.token_ids), batch.sample_sequences, result.token_ids, result.logprobs, endings
        )

    def _recover(self, cause: Exception) -> None:
        """Fails the requests of the steps that did not end. Raises if the engine cannot go on."""
        if not self._scheduler.num_in_flight:
            raise cause
        try:
            # Under overlap, the step before the one that failed may be sound.
            self._confirm()
        except Exception:
            logger.exception("The step before a failed one has failed too.")
        self._backend.recover()
        error = _step_error(cause)
        for sequence in self._scheduler.roll_back():
            self._fail(sequence, error)
        # The scheduler has already dropped a sequence whose media failed in such a step.
        for sequence in [each for each in self._completions if each not in self._scheduler]:
            if not self._constrained.is_waiting(sequence):
                self._fail(sequence, error)

    def _admit(self, admitted: Sequence[tuple[int, int]], now: float) -> None:
        for sequence, num_cached_tokens in admitted:
            owner = self._completions[sequence].owner
            if not owner.scheduled_time:
                owner.scheduled_time, owner.num_cached_tokens = now, num_cached_tokens

    def _deliver(
        self,
        num_rows: int,
        sequences: Sequence[int],
        token_ids: Sequence[int],
        logprobs: Mapping[int, TokenLogprobs],
        endings: Sequence[tuple[int, str]],
    ) -> None:
        ended = dict(endings)
        kept = self._speculator.review(num_rows, sequences, token_ids) if self._speculator else {}
        for row, sequence in enumerate(sequences):
            if (completion := self._completions.get(sequence)) is None:
                continue
            ending, is_last = ended.get(sequence), True
            if own := kept.get(sequence):
                if row not in own or self._constrained.is_waiting(sequence):
                    continue
                stop_ids = completion.owner.request.decoding.stop_token_ids
                is_last = row == own[-1]
                if not is_last and token_ids[row] not in stop_ids:
                    ending = None
            self.generation_tokens += 1
            try:
                delta = completion.advance(token_ids[row], logprobs.get(row), ending)
            except Exception as error:
                delta = Delta.failure(completion.owner.id, _step_error(error))
            # The grammar has foreseen that it goes on after each token but the last.
            needs_grammar = is_last or ending or delta.finish_reason
            if sequence in self._constrained and needs_grammar and delta.error is None:
                self._scheduler.set_paused(sequence, True)
                then = partial(self._resume, sequence, delta, ending)
                self._constrained.ask(sequence, then, ends=delta.finish_reason == "stop")
            else:
                self._pass_on(sequence, delta, ending)

    def _resume(self, sequence: int, delta: Delta, ending: str | None) -> None:
        """A constrained sequence's delta goes out only once its grammar has seen the token."""
        self._scheduler.set_paused(sequence, False)
        self._pass_on(sequence, self._completions[sequence].settle(delta), ending)

    def _pass_on(self, sequence: int, delta: Delta, ending: str | None) -> None:
        if ending is not None or delta.finish_reason is not None:
            self._report(sequence, delta)
        elif delta.token_ids:
            self._deltas.append(delta)

    def _scoring(self, batch: Batch) -> Scoring | None:
        if not (runs := batch.score_runs):
            return None
        wanted = [self._completions[sequence].params.prompt_logprobs for sequence, _, _ in runs]
        num_logprobs = np.repeat(np.array(wanted, np.int32), [count for _, _, count in runs])
        return Scoring(batch.score_rows, batch.score_targets, num_logprobs)

    def _start(self, completion: Completion) -> None:
        sequence, owner = next(self._sequence_ids), completion.owner
        self._completions[sequence] = completion
        owner.sequences.append(sequence)
        if slot := owner.request.adapter_slot:
            self._adapter_slots[sequence] = slot
        if completion.grammar is not None and not completion.current.choices:
            self._constrained.add(sequence, completion.grammar)
            self._constrained.ask(sequence, partial(self._enter, sequence))
        else:
            self._enter(sequence)

    def _enter(self, sequence: int) -> None:
        completion = self._completions[sequence]
        request, current = completion.owner.request, completion.current
        options: dict[str, Any] = {"cache_salt": request.cache_salt}
        if current.mask is not None:
            self._masks[sequence] = current.mask
        try:
            completion.check_grammar()
            if request.media and self._encoder:
                options |= request.media.scheduler_arguments(current.piece)
                self._encoder.add(sequence, request.media, current.piece)
            self._backend.add_sequence(sequence, settings := completion.sampler_settings())
            # A pass's own mask knows only the tokens that have been sampled.
            if self._speculator is not None and current.mask is None:
                self._speculator.add(sequence, settings, request)
            self._scheduler.add(
                sequence,
                current.token_ids,
                max_tokens=1 if current.choices else request.max_tokens,
                stop_token_ids=request.decoding.stop_token_ids,
                priority=request.priority,
                score_prompt=completion.scores_prompt and not current.choices,
                **options,
            )
        except ValueError as error:
            refusal = error if isinstance(error, RequestError) else RequestError(str(error))
            self._fail(sequence, refusal)

    def _fail(self, sequence: int, error: Exception) -> None:
        """Ends the sequence's request, unless that has ended."""
        if completion := self._completions.get(sequence):
            self._report(sequence, Delta.failure(completion.owner.id, error))

    def _report(self, sequence: int, delta: Delta) -> None:
        """Records the last delta of a sequence."""
        completion = self._completions[sequence]
        owner = completion.owner
        if delta.token_ids or delta.finish_reason is not None:
            self._deltas.append(delta)
        if delta.error is not None:
            self.abort(owner.id)
            return
        self._drop(sequence)
        if delta.finish_reason is None:
            self._start(completion)  # Its next pass.
            return
        self._backlog.finish(owner, completion.index)
        owner.num_finished += 1
        if owner.num_finished == owner.request.params.n:
            delta.finished = True
            del self._requests[owner.id]

    def _drop(self, sequence: int) -> None:
        self._completions.pop(sequence).owner.sequences.remove(sequence)
        self._constrained.remove(sequence)
        self._adapter_slots.pop(sequence, None)
        self._masks.pop(sequence, None)
        self._scheduler.abort(sequence)
        self._backend.remove_sequence(sequence)
        if self._speculator:
            self._speculator.remove(sequence)
        if self._encoder:
            self._encoder.remove(sequence)


def _step_error(cause: Exception) -> StepError:
    """It has no traceback, which would keep the step's arrays alive."""
    logger.error("A step has failed, and its requests with it.", exc_info=cause)
    reason = str(cause) if isinstance(cause, SnugError) else f"{type(cause).__name__}: {cause}."
    return StepError(f"This request was in a step that failed. {reason} It can be sent again.")
