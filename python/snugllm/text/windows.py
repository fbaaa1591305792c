"""Encodes a long text a window at a time, since the library takes over 100 bytes a character.

Each window is encoded after a little of the one before, whose tokens are then dropped. A cut is
made only where what follows changes no token before it, so the ids are those of the whole text.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator

Encode = Callable[[str], list[int]]
Offsets = Callable[[str], list[tuple[int, int]]]

WINDOW_CHARS = 1 << 13
_MARGIN_CHARS = 256
_TRIES = 8
_WORD_END = re.compile(r"\S(?=\s)")


def encode_in_windows(text: str, encode: Encode, offsets: Offsets) -> list[int]:
    """Neither function may add special tokens."""
    ids: list[int] = []
    context = num_dropped = 0
    while len(text) - context > WINDOW_CHARS:
        window = text[context : context + WINDOW_CHARS]
        for lead, cut in _cuts(window, offsets):
            before = encode(window[lead:cut])
            if encode(window[lead : cut + _MARGIN_CHARS])[: len(before)] == before:
                break
        else:
            # As inside one unknown word, which then counts as two.
            lead, cut, before = WINDOW_CHARS, WINDOW_CHARS, []
        ids += encode(window[:cut])[num_dropped:]
        context, num_dropped = context + lead, len(before)
    return ids + encode(text[context:])[num_dropped:]


def _cuts(window: str, offsets: Offsets) -> Iterator[tuple[int, int]]:
    """Where the next window might begin, and where its own tokens would: between words if any."""
    last = WINDOW_CHARS - _MARGIN_CHARS
    word_ends = [each.end() for each in _WORD_END.finditer(window, last - 4 * _MARGIN_CHARS, last)]
    for cut in reversed(word_ends[-_TRIES:]):
        yield cut - _MARGIN_CHARS, cut
    starts = sorted({start for start, _ in offsets(window) if WINDOW_CHARS // 2 <= start <= last})
    for cut in reversed(starts[-_TRIES:]):
        lead = starts[max(0, bisect_right(starts, cut - _MARGIN_CHARS) - 1)]
        yield lead, cut
        # Within a run of blanks, the one that some tokenizers put first stands for one of the run.
        yield lead + 1, cut
