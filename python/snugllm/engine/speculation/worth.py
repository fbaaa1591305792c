"""What a step costs and how often a draft is right, both learnt as the engine runs."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import cache

from snugllm.engine.speculation.track import Track
from snugllm.graph.model import Model

# A step of this many rows is bound by arithmetic, and so shows what one row costs.
_MANY_ROWS = 16
# Until then, and at best, this many rows cost about as much as one.
_FEWEST_FREE_ROWS = 3
# How sharply a step turns from waiting on the weights to computing its rows.
_SHARPNESS = 3
# One step may be slow for reasons of its own.
_MOST_SURPRISE = 1.5
_LEAST_SHAPE_RATE, _LEVEL_RATE = 0.1, 0.3
# A count that was timed in a slow spell would never be chosen again, so unused ones are forgotten.
_STALE_STEPS = 48

# A guess counts as this many drafts that were seen.
_GUESS_WEIGHT = 3.0
# The same for a sequence's own luck. Each short request pays for the drafts that outweigh it.
_LUCK_WEIGHT = 1.0
_UNSEEN_GUESS = 0.7
_MEMORY, _SEQUENCE_MEMORY = 0.995, 0.97
# This tally sees every draft, and decides whether to make one. So it must follow the work quickly.
_UNSEEN_MEMORY = 0.97
# A draft model that tries again must first read all that it has missed. So after this many wrong
# drafts in a row, it waits this many steps before each try.
_MOST_MISSES, _REST_STEPS = 16, 48
_MOST_CHANCE = 0.99


Growth = Callable[[int], float]
"""How long a step of so many rows waits for its weights, against a step of one."""


def growth_of(model: Model) -> Growth:
    """In a mixture no row is free, since each chooses some experts that no other has."""
    idle = model.idle_shares()
    sizes: Counter[float] = Counter()
    for spec in model.step_matrices:
        sizes[idle.get(spec.name, 0.0)] += math.prod(spec.shape)

    def num_read(num_rows: int) -> float:
        return sum(size * (1 - share**num_rows) for share, size in sizes.items())

    return cache(lambda num_rows: num_read(num_rows) / num_read(1))


class StepCosts:
    """The seconds of a decoding step, by its rows.

    They are a level, which follows the context and the machine's load, times a shape. So the
    counts that are not in use stay comparable with the one that is.
    """

    def __init__(self, growth: Growth) -> None:
        self._growth = growth
        self._level = 1.0
        self._seen: list[int] = []
        self._shape: dict[int, tuple[float, int]] = {}
        """With the number of steps behind each."""
        self._least_row_seconds = math.inf
        self._recent: deque[int] = deque(maxlen=_STALE_STEPS)

    @property
    def row_seconds(self) -> float:
        """For one row among many."""
        if not self._seen:
            return 0.0 if math.isinf(self._least_row_seconds) else self._least_row_seconds
        rows = self._seen[0]
        most = _MANY_ROWS if math.isinf(self._least_row_seconds) else _FEWEST_FREE_ROWS
        return min(self._least_row_seconds, self(rows) / max(rows, most))

    def __call__(self, num_rows: int) -> float:
        """0 before any step has been timed."""
        if known := self._shape.get(num_rows):
            return self._level * known[0]
        if not self._seen:
            return 0.0
        nearest = self._seen[max(0, bisect_left(self._seen, num_rows) - 1)]
        seconds = self(nearest)
        row = min(self.row_seconds, seconds / nearest)
        waiting = max(0.0, seconds**_SHARPNESS - (nearest * row) ** _SHARPNESS)
        waiting *= (self._growth(num_rows) / self._growth(nearest)) ** _SHARPNESS
        return float((waiting + (num_rows * row) ** _SHARPNESS) ** (1 / _SHARPNESS))

    def with_drafts(self, num_rows: int, num_drafts: int) -> float:
        """Once a step is mostly arithmetic no row is free, whatever a lucky timing has shown."""
        least, row = self(num_rows), self.row_seconds
        if 2 * num_rows * row > least:
            # In a full batch it costs what the others do now, and not what a prompt's once did.
            least += num_drafts * (least / num_rows if num_rows >= _MANY_ROWS else row)
        return max(least, self(num_rows + num_drafts))

    def record(self, num_rows: int, num_samples: int, seconds: float) -> None:
        if num_rows >= _MANY_ROWS:
            self._least_row_seconds = min(self._least_row_seconds, seconds / num_rows)
        if num_rows != num_samples or seconds <= 0:
            return
        expected = self(num_rows) or seconds
        count = self._shape.get(num_rows, (0.0, 0))[1] + 1
        if count == 1:
            insort(self._seen, num_rows)
        surprise, rate = min(seconds / expected, _MOST_SURPRISE), max(1 / count, _LEAST_SHAPE_RATE)
        self._shape[num_rows] = expected / self._level * surprise**rate, count
        self._level *= surprise ** ((1 - rate) * _LEVEL_RATE)
        oldest = self._recent[0] if self._recent else num_rows
        self._recent.append(num_rows)
        if oldest not in self._recent and oldest != self._seen[0]:
            self._seen.remove(oldest)
            del self._shape[oldest]


class Acceptance:
    """Turns a drafter's guesses into chances, by how such guesses and this sequence have fared.

    The record fades, so drafts that stopped paying are tried again now and then.
    """

    def __init__(self) -> None:
        self._tallies: dict[tuple[bool, int | None], list[float]] = {}
        """Drafts that were right, and all that were seen."""
        self._last_luck = 1.0
        self._num_misses = self._steps_since_draft = 0

    @property
    def is_resting(self) -> bool:
        return self._num_misses >= _MOST_MISSES and self._steps_since_draft < _REST_STEPS

    def begin(self, track: Track) -> None:
        """It takes on the last one's bad luck, or a draft model would read every prompt in vain."""
        track.num_expected = _LUCK_WEIGHT / self._last_luck - _LUCK_WEIGHT

    def end(self, track: Track) -> None:
        self._last_luck = min(1.0, _luck(track))

    def reaches(self, track: Track, guesses: Sequence[float | None]) -> list[float]:
        """The chance that each draft stands. None is one that has yet to be made."""
        luck, reach, reaches = _luck(track), 1.0, []
        for guess in guesses:
            chance = self._chance(track, guess)
            # Good luck raises the odds. As a factor, it would make any long draft seem sure.
            reach *= min(_MOST_CHANCE, luck * chance / max(1, luck * chance + 1 - chance))
            reaches.append(reach)
        return reaches

    def record(self, track: Track, token_ids: Sequence[int]) -> None:
        """Also learns from the draft after the last that was verified, which costs nothing."""
        track.num_right *= _SEQUENCE_MEMORY
        track.num_expected *= _SEQUENCE_MEMORY
        for draft, guess, token_id in zip(track.drafts, track.guesses, token_ids, strict=False):
            self._num_misses = 0 if draft == token_id else self._num_misses + 1
            self._steps_since_draft = 0
            track.num_right += draft == token_id
            track.num_expected += self._chance(track, guess)
            for kind in (_kind(track, guess), _kind(track, None)):
                tally = self._tallies.setdefault(kind, [0.0, 0.0])
                tally[0] += draft == token_id
                tally[1] += 1

    def fade(self) -> None:
        self._steps_since_draft += 1
        for (_, guess), tally in self._tallies.items():
            memory = _UNSEEN_MEMORY if guess is None else _MEMORY
            tally[0] *= memory
            tally[1] *= memory

    def _chance(self, track: Track, guess: float | None) -> float:
        right, seen = self._tallies.get(_kind(track, guess), (0.0, 0.0))
        return (right + _GUESS_WEIGHT * (guess or _UNSEEN_GUESS)) / (seen + _GUESS_WEIGHT)


def _luck(track: Track) -> float:
    return (track.num_right + _LUCK_WEIGHT) / (track.num_expected + _LUCK_WEIGHT)


def _kind(track: Track, guess: float | None) -> tuple[bool, int | None]:
    """Guesses share a tally if their chances of being wrong are within about a third."""
    return track.settings.temperature == 0, None if guess is None else int(-3 * math.log(1 - guess))
