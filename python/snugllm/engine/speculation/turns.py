"""On a GPU, drafting costs the overlap of steps. So while it gains nothing it is seldom tried."""

import math

# Turns in a row that may fail at no cost. Each further one doubles the rest after it.
_FREE_FAILURES = 2
_LONGEST_REST = 16
# It shows what overlap gains.
_FIRST_REST = 6
_MOST_GAIN, _GAIN_RATE = 2.0, 0.2


class Turns:
    def __init__(self) -> None:
        self.overlap_gain = 1.0
        """How many times as quick a plain step is when it overlaps."""
        self._has_rested = False
        self._num_failures = self._steps_to_rest = 0
        self._last_end = -math.inf

    def take(self) -> bool:
        """Whether the next step should wait for this one's tokens, so that it can be drafted."""
        is_due = self._steps_to_rest == 0
        self._steps_to_rest -= not is_due
        return is_due

    def end_turn(self, has_gained: bool | None) -> None:
        """None if no sequence could have had a draft, as while a prompt is read."""
        self._last_end = -math.inf
        if has_gained is None:
            return
        self._num_failures = 0 if has_gained else self._num_failures + 1
        if not self._has_rested:
            self._has_rested, self._steps_to_rest = True, _FIRST_REST
        elif (excess := self._num_failures - _FREE_FAILURES) > 0:
            self._steps_to_rest = 1 << min(excess, _LONGEST_REST.bit_length()) - 1

    def end_overlapped(self, now: float, plain_seconds: float) -> None:
        """`plain_seconds` is what the step takes without overlap, or 0 if that is not known."""
        seconds, self._last_end = now - self._last_end, now
        if plain_seconds and 0 < seconds < math.inf:
            gain = min(max(plain_seconds / seconds, 1.0), _MOST_GAIN)
            self.overlap_gain += _GAIN_RATE * (gain - self.overlap_gain)
