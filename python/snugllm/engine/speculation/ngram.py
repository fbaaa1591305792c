"""Drafts what followed the last time that a sequence's ending occurred."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from snugllm.engine.speculation.track import Pays, Track

# A match that is this long is as good as any.
_LONGEST_MATCH = 32


class NgramDrafter:
    """Tokens are held as the characters of a string, which is searched at the speed of C."""

    def __init__(self, lookup: range) -> None:
        self._lookup = lookup
        self._texts: dict[int, str] = {}
        self._distances: dict[int, int] = {}
        """How far back each sequence last found its match."""

    def draft(self, tracks: Sequence[Track], most_tokens: int, pays: Pays) -> None:
        for track in tracks:
            sequence, prompt = track.sequence, track.settings.prompt_token_ids
            text = self._texts.get(sequence) or _as_text(prompt.tolist())
            self._texts[sequence] = text = text + _as_text(track.output[len(text) - len(prompt) :])
            # A passage that is being copied goes on, though its last few tokens recur nearer by.
            distance = self._distances.get(sequence, 0)
            length = _match_length(text, distance)
            if length < _LONGEST_MATCH and (nearest := self._search(text, length)):
                distance, length = nearest, _match_length(text, nearest)
            self._distances[sequence] = distance
            if length >= min(self._lookup.start, _LONGEST_MATCH):
                track.drafts = [ord(text[at % distance - distance]) for at in range(most_tokens)]
                track.guesses = [1 - 2 / (2 + length + at) for at in range(most_tokens)]

    def forget(self, sequence: int) -> None:
        self._texts.pop(sequence, None)
        self._distances.pop(sequence, None)

    def _search(self, text: str, num_matched: int) -> int:
        """The distance to the longest ending's last occurrence, or 0 if it is no improvement."""
        distance, end = 0, len(text) - 1
        for length in self._lookup[max(0, num_matched + 1 - self._lookup.start) :]:
            if length >= len(text) or (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end = start + length
            distance = len(text) - end
        return distance


def _as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


def _match_length(text: str, distance: int) -> int:
    length, most = 0, min(_LONGEST_MATCH, len(text) - distance) if distance else 0
    while length < most and text[-1 - length] == text[-1 - length - distance]:
        length += 1
    return length
