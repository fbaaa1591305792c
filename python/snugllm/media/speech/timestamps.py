"""Timestamp tokens: where they may stand, and the segments that they mark."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from snugllm.arrays import Ints
from snugllm.media.processors.interface import Sound
from snugllm.media.speech.prompter import Prompter

# Less sound than this after a segment's start may be a breath, and need not have words.
_SHORTEST_WORD_SECONDS = 0.3


class TimestampRules:
    """Masks one window's tokens, so that each run of text has a start and a later end."""

    def __init__(self, prompter: Prompter, sound: Sound) -> None:
        self._prompter = prompter
        self._sound = sound
        self._latest: int | None = None
        self._has_text = False
        self._is_open = False

    def mask(self) -> Ints:
        prompter, latest = self._prompter, self._latest
        first, step = prompter.first_timestamp_id, prompter.timestamp_seconds
        allowed = np.zeros(-(-prompter.vocab_size // 32) * 32, bool)
        may_end = latest is not None
        if latest is None:
            # Whisper's own limit would put the first words in a silence that comes before them.
            most = prompter.latest_first_timestamp + int(self._sound.start / step)
            allowed[first : first + most + 1] = True
        elif not self._is_open:
            allowed[latest:] = True
        else:
            allowed[: first - 1] = True
            allowed[latest + 1 :] = self._has_text
            # The model stops at a start to have the rest heard with the next window. Our windows
            # end in pauses and do not overlap, so it must go on.
            left = self._sound.end - (latest - first) * step
            may_end = self._has_text or left < _SHORTEST_WORD_SECONDS
        if prompter.end_id is not None:
            allowed[prompter.end_id] = may_end
        return np.packbits(allowed, bitorder="little").view("<i4")

    def accept(self, token_id: int) -> None:
        self._has_text = token_id < self._prompter.first_timestamp_id
        if not self._has_text:
            self._latest, self._is_open = token_id, not self._is_open


def split_segments(
    prompter: Prompter, token_ids: Sequence[int], end: float
) -> Iterator[tuple[float, float, list[int]]]:
    """The start, the end and the text's tokens of each. `end` closes one that was left open."""
    start, text = 0.0, []
    for is_text, run in groupby(token_ids, lambda each: each < prompter.first_timestamp_id):
        if is_text:
            text = list(run)
            continue
        times = [(each - prompter.first_timestamp_id) * prompter.timestamp_seconds for each in run]
        if text:
            yield start, times[0], text
        start, text = times[-1], []
    if text:
        yield start, max(start, end), text
