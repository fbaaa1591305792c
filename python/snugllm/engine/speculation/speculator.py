"""Chooses each step's drafts, for the most tokens a second, and learns from what became of them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from snugllm._native import Batch, Scheduler
from snugllm.backends.interface import SamplerSettings
from snugllm.engine.speculation.head import HeadDrafter
from snugllm.engine.speculation.ngram import NgramDrafter
from snugllm.engine.speculation.track import Drafter, Track
from snugllm.engine.speculation.turns import Turns
from snugllm.engine.speculation.worth import Acceptance, Growth, StepCosts
from snugllm.engine.stats import Drafts

if TYPE_CHECKING:
    from snugllm.backends.interface import Backend
    from snugllm.config.speculation import Speculation
    from snugllm.engine.request import Request
    from snugllm.engine.speculation.draft_model import DraftModel

# Drafts must promise this much more than a plain step, since their worth is only an estimate.
_MARGIN = 1.03
# A search for the best number of rows ends after this many that were no better.
_PATIENCE = 8


class Speculator:
    def __init__(
        self,
        settings: Speculation,
        scheduler: Scheduler,
        backend: Backend,
        draft_model: DraftModel | None,
        verifies_in_turn: bool,
        growth: Growth,
    ) -> None:
        """Without `verifies_in_turn`, the sampler takes all of a sequence's rows at once."""
        self._drafter: Drafter = draft_model or (
            HeadDrafter(backend) if settings.method == "mtp" else NgramDrafter(settings.lookup)
        )
        self._most_tokens, self._scheduler = settings.most_tokens, scheduler
        self._verifies_in_turn = verifies_in_turn
        self._costs, self._acceptance = StepCosts(growth), Acceptance()
        self.turns = Turns()
        self._tracks: dict[int, Track] = {}
        self._decoding: list[int] = []
        """The sequences that the last step sampled."""
        self._proposed: dict[int, Track] = {}
        self._num_rows = 0
        self._started = self._drafting_since = 0.0
        self.totals = Drafts(0, 0, 0, (0,) * settings.most_tokens)

    def __bool__(self) -> bool:
        return bool(self._tracks)

    @property
    def fills_batch(self) -> bool:
        return bool(self._proposed) and isinstance(self._drafter, HeadDrafter)

    def add(self, sequence: int, settings: SamplerSettings, request: Request) -> None:
        if self._verifies_in_turn or not _needs_history(settings):
            brief = replace(settings, logit_bias={}, allowed_token_ids=None, bad_words=())
            brief = replace(brief, num_logprobs=None, logprob_token_ids=())
            self._tracks[sequence] = Track(sequence, brief, request.max_tokens, request.cache_salt)
            self._acceptance.begin(self._tracks[sequence])

    def remove(self, sequence: int) -> None:
        if track := self._tracks.pop(sequence, None):
            self._acceptance.end(track)
            self._drafter.forget(sequence)

    def propose(self) -> None:
        """Call it before a step is scheduled, unless that overlaps the one before."""
        decoding = [each for each in self._decoding if each in self._scheduler]
        self._decoding, self._proposed, self._num_rows = [], {}, len(decoding)
        tracks = [it for each in decoding if (it := self._tracks.get(each)) and it.num_left > 1]
        # A prompt that is being read fills the step by itself.
        if tracks and self._scheduler.stats().num_running == len(decoding):
            self._proposed = {each.sequence: each for each in tracks}
            for track in tracks:
                track.drafts, track.guesses = [], []
            self._drafting_since = time.monotonic()
            self._drafter.draft(tracks, self._most_tokens, self._pays)
            for sequence, count in self._choose().items():
                self._scheduler.propose(sequence, self._tracks[sequence].drafts[:count])
        self._started = time.monotonic()

    def fill(self, batch: Batch) -> None:
        if self._proposed and isinstance(self._drafter, HeadDrafter):
            self._drafter.fill(batch, self._proposed)

    def review(
        self, num_rows: int, sequences: Sequence[int], token_ids: Sequence[int]
    ) -> dict[int, range]:
        """Takes a step's samples. Returns, by sequence, those that stand."""
        now, accepted_before = time.monotonic(), self.totals.num_accepted_tokens
        self._acceptance.fade()
        kept, first = {}, 0
        for sequence, rows in itertools.groupby(sequences):
            count = len(list(rows))
            own = token_ids[first : first + count]
            own = own[: next((at for at in range(1, count) if own[at] < 0), count)]
            kept[sequence], first = range(first, first + len(own)), first + count
            if count > 1:
                self.totals = self.totals.plus(count - 1, len(own) - 1)
            if track := self._tracks.get(sequence):
                track.output += own
                if sequence in self._proposed:
                    self._acceptance.record(track, own)
        if self._started:
            self._costs.record(num_rows, len(sequences), now - self._started)
            has_gained = self.totals.num_accepted_tokens > accepted_before
            self.turns.end_turn(has_gained if self._proposed else None)
        else:
            self.turns.end_overlapped(now, self._costs(num_rows) * (num_rows == len(sequences)))
        self._decoding, self._proposed, self._started = list(kept), {}, 0.0
        return kept

    def _pays(self, tracks: Sequence[Track], seconds: float) -> bool:
        if self._acceptance.is_resting:
            return False
        reaches, hoped = [], []
        for track in self._proposed.values():
            *own, after = self._acceptance.reaches(track, [*track.guesses, None])
            reaches += own
            hoped += [after] if track in tracks else []
        spent = time.monotonic() - self._drafting_since if reaches else 0.0
        return bool(hoped) and (
            self._best(reaches + hoped, spent + seconds)[0] > self._best(reaches, spent)[0]
        )

    def _choose(self) -> dict[int, int]:
        """How many of each sequence's drafts to verify."""
        reaches = {
            sequence: self._acceptance.reaches(track, track.guesses[: track.num_left - 1])
            for sequence, track in self._proposed.items()
        }
        spent = time.monotonic() - self._drafting_since
        _, least = self._best([each for own in reaches.values() for each in own], spent)
        counts = {key: sum(each >= least for each in own) for key, own in reaches.items()}
        return {sequence: count for sequence, count in counts.items() if count}

    def _best(self, reaches: list[float], spent: float) -> tuple[float, float]:
        """The most tokens a second that these drafts promise, and the least chance among those."""
        rows, tokens = self._num_rows, float(self._num_rows)
        if not (plain := self._costs(rows)):
            return 0.0, 2.0  # The first step shows what one costs.
        margin = _MARGIN * self.turns.overlap_gain
        best, least, best_count = margin * tokens / (plain + spent), 2.0, 0
        for count, reach in enumerate(sorted(reaches, reverse=True), 1):
            tokens += reach
            if (rate := tokens / (self._costs.with_drafts(rows, count) + spent)) > best:
                best, least, best_count = rate, reach, count
            elif count - best_count >= _PATIENCE:
                break
        return best, least


def _needs_history(settings: SamplerSettings) -> bool:
    penalties = settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty
    return penalties != (1, 0, 0) or any(
        (settings.temperature, settings.min_tokens, settings.bad_words)
    )
