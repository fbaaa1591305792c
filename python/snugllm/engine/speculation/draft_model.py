"""Drafts with a small model, which has a backend, a scheduler and a KV cache of its own."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from snugllm._native import Scheduler
from snugllm.backends import create_backend
from snugllm.backends.cpu import CpuBackend
from snugllm.backends.interface import Backend, Step
from snugllm.engine.speculation.track import Pays, Track
from snugllm.engine.speculation.worth import StepCosts, growth_of
from snugllm.engine.weight_keeper import WeightKeeper

if TYPE_CHECKING:
    from snugllm._native import Released
    from snugllm.memory.pricing.draft import DraftPlan

logger = logging.getLogger(__name__)

# Catching up is paid for over this many steps, or over those that a sequence has left.
_PAYBACK_STEPS = 48
_LEAST_GUESS, _MOST_GUESS = 0.2, 0.97


class DraftModel:
    """It reads a sequence only once a draft of it pays, and is then steered after each step."""

    def __init__(self, plan: DraftPlan, target: Backend, target_vocab_size: int) -> None:
        args, config, model, settings = plan
        self._target, self._settings = target, settings
        self._vocab_size = min(model.vocab_size, target_vocab_size)
        self._scheduler = Scheduler(
            model.kv_groups,
            settings.num_blocks,
            block_size=settings.block_size,
            max_model_len=settings.max_model_len,
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=settings.max_num_batched_tokens,
            enable_prefix_caching=args.enable_prefix_caching,
            num_position_axes=model.num_position_axes,
            long_after=model.long_after,
        )
        self._weights = WeightKeeper(model, config, args, settings)
        self.backend = create_backend(model, settings)
        self._costs = StepCosts(growth_of(model))
        self._num_given: dict[int, int] = {}
        """The output tokens that each sequence has been steered through."""
        self._refused: set[int] = set()

    def load(self) -> None:
        self._weights.load(self.backend)

    def unload(self) -> None:
        self._scheduler.restart()
        self._weights.finish()
        self.backend.unload()

    def close(self) -> None:
        self._weights.close()
        self.backend.close()

    def set_busy(self, is_busy: bool) -> None:
        self._weights.engine_is_busy = is_busy

    def release_idle(self, cutoff: float) -> None:
        self._release(self._scheduler.release_idle(cutoff))

    def reset_prefix_cache(self) -> None:
        self._release(self._scheduler.reset_prefix_cache())

    def forget(self, sequence: int) -> None:
        self._refused.discard(sequence)
        self._drop(sequence)

    def draft(self, tracks: Sequence[Track], most_tokens: int, pays: Pays) -> None:
        tracks = [each for each in tracks if self._can_follow(each)]
        if not 0 < len(tracks) <= self._settings.max_num_seqs:
            return
        owed = sum(self._num_unread(it) / min(it.num_left, _PAYBACK_STEPS) for it in tracks)
        if not pays(tracks, self._costs(len(tracks)) + owed * self._costs.row_seconds):
            return
        _rest(self._target)
        try:
            tracks = list(filter(self._follow, tracks))
            while tracks := self._step(tracks):
                tracks = [it for it in tracks if len(it.drafts) < min(most_tokens, it.num_left - 1)]
                if not pays(tracks, self._costs(len(tracks))):
                    break
        except Exception:
            logger.exception("The draft model has failed. Its sequences go on without it.")
            self._refused.update(self._num_given)
            self._scheduler.roll_back()
            self.backend.recover()
            for sequence in list(self._num_given):
                self._drop(sequence)
        _rest(self.backend)

    def _can_follow(self, track: Track) -> bool:
        length = len(track.settings.prompt_token_ids) + len(track.output)
        return track.sequence not in self._refused and length < self._settings.max_model_len

    def _num_unread(self, track: Track) -> int:
        given = self._num_given.get(track.sequence, -len(track.settings.prompt_token_ids))
        return max(0, len(track.output) - given - 1)

    def _follow(self, track: Track) -> bool:
        """Brings the draft's tokens up to the target's."""
        sequence, settings, scheduler = track.sequence, track.settings, self._scheduler
        if sequence not in scheduler:
            # A prompt may hold tokens that only the target has, such as those of an image.
            prompt = np.minimum(settings.prompt_token_ids, self._vocab_size - 1)
            longest = self._settings.max_model_len
            scheduler.add(sequence, prompt, max_tokens=longest, cache_salt=track.cache_salt)
            self._num_given[sequence] = 0
        new = track.output[self._num_given[sequence] :]
        if max(new, default=0) >= self._vocab_size or not scheduler.steer(sequence, new):
            self._drop(sequence)
            self._refused.add(sequence)
            return False
        self._num_given[sequence] = len(track.output)
        self.backend.add_sequence(
            sequence, replace(settings, output_token_ids=track.output, num_logprobs=0)
        )
        return True

    def _step(self, tracks: Sequence[Track]) -> list[Track]:
        """Returns those that got a draft. One with a long prompt may need several calls."""
        scheduler, started = self._scheduler, time.monotonic()
        wanted = {each.sequence: each for each in tracks}
        for sequence in self._num_given:
            scheduler.set_paused(sequence, sequence not in wanted)
        if (batch := scheduler.schedule()) is None:
            # Those that are paused hold the cache.
            for sequence in self._num_given.keys() - wanted.keys():
                self._drop(sequence)
            return []
        result = self.backend.submit(Step(batch))()
        scheduler.update(result.token_ids, started)
        self._costs.record(len(batch.token_ids), len(batch.sample_rows), time.monotonic() - started)
        drafted = []
        for row, sequence in enumerate(batch.sample_sequences):
            if 0 <= (token_id := result.token_ids[row]) < self._vocab_size:
                track, confidence = wanted[sequence], math.exp(result.logprobs[row][1][0])
                track.drafts.append(token_id)
                track.guesses.append(_LEAST_GUESS + (_MOST_GUESS - _LEAST_GUESS) * confidence)
                drafted.append(track)
        return drafted

    def _drop(self, sequence: int) -> None:
        self._num_given.pop(sequence, None)
        self._scheduler.abort(sequence)
        self.backend.remove_sequence(sequence)

    def _release(self, released: Released) -> None:
        for group, blocks in enumerate(released.blocks):
            if len(blocks):
                self.backend.release_blocks(group, blocks)


def _rest(backend: Backend) -> None:
    """The two models' threads take turns on the same cores."""
    if isinstance(backend, CpuBackend):
        backend.rest()
