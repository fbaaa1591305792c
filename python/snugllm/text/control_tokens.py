"""Keeps what a chat request supplies from becoming control tokens.

Where supplied text spells one, `GUARD` goes inside the spelling. It travels through the template
and the placeholders of media as part of the string. The tokenizer looks for control tokens first,
so it misses this one, and only then drops the guards and reads the text.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from snugllm.errors import RequestError

# Two noncharacters, which Unicode sets aside for a program's own use.
GUARD = "\ufdef\ufdd0"

Change = Callable[[str], str]

_OPENING, _CLOSING = "<[", ">]"
_NO_BRACKETS = str.maketrans(dict.fromkeys(_OPENING + _CLOSING, "?"))
_MAX_GUARDED_BRACKETS = 1 << 16
# Of a text while a template runs: its parts joined, the template's piece, and the whole.
_COPIES = 3
_SPELLING_BYTES = 80
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")


class Spliced(str):
    """Supplied text, with pieces of our own in the odd places of `pieces`."""

    pieces: tuple[str, ...]

    @classmethod
    def of(cls, pieces: Iterable[str]) -> Spliced:
        pieces = tuple(pieces)
        text = cls("".join(pieces))
        text.pieces = pieces
        return text


def unguarded(text: str) -> str:
    return text.replace(GUARD, "")


def change_text(value: Any, change: Change) -> Any:
    """A copy of JSON-like data, with every supplied string changed, keys too."""
    if isinstance(value, Spliced):
        return "".join(text if i % 2 else change(text) for i, text in enumerate(value.pieces))
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change_text(key, change): change_text(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [change_text(each, change) for each in value]
    return value


def sparing(marks: Iterable[str], change: Change) -> Change:
    """The same change, but not to these marks."""
    pattern = re.compile(f"({_any_of(marks)})")
    return lambda text: change_text(Spliced.of(pattern.split(text)), change)


def rendering_bytes(supplied: Any, spellings: frozenset[str]) -> int:
    """What `render_guarded` may take for this JSON-like data, beyond two copies of it as ASCII."""
    pattern = _pattern(spellings)
    num_chars = num_spellings = 0
    width, num_copies = 1, _COPIES

    def measure(text: str) -> str:
        nonlocal num_chars, num_spellings, width, num_copies
        num_chars += len(text)
        # One emoji makes Python store the whole prompt at four bytes a character.
        if not text.isascii():
            width = max(width, 4 if _ASTRAL.search(text) else 2)
        if any(each in text for each in _OPENING + _CLOSING):
            num_copies = _COPIES + 2
            num_spellings += sum(1 for _ in pattern.finditer(text))
        return text

    change_text(supplied, measure)
    width = max(width, 2 if num_spellings else 1)
    return num_chars * (width * num_copies - 2) + num_spellings * _SPELLING_BYTES


def render_guarded(render: Callable[[Change], str], spellings: frozenset[str]) -> str:
    """Runs a template so that each of `spellings` in the result is the template's own.

    `render` applies a change to all supplied text, and then runs the template.
    """
    pattern = _pattern(spellings)
    has_brackets = False

    def guard_spellings(text: str) -> str:
        nonlocal has_brackets
        has_brackets = has_brackets or any(each in text for each in _OPENING + _CLOSING)
        return pattern.sub(lambda match: match[0][0] + GUARD + match[0][1:], text)

    def guard_brackets(text: str) -> str:
        text = guard_spellings(text)
        for opening, closing in zip(_OPENING, _CLOSING, strict=True):
            text = text.replace(opening, opening + GUARD).replace(closing, GUARD + closing)
        return text

    text = render(guard_spellings)
    # A template may join two harmless texts into a spelling, or cut something out of one. With no
    # brackets to work on it cannot, so that run shows which tokens are its own.
    if has_brackets:
        own = pattern.findall(render(lambda each: guard_spellings(each.translate(_NO_BRACKETS))))
        if pattern.findall(text) != own:
            if sum(map(text.count, _OPENING + _CLOSING)) > _MAX_GUARDED_BRACKETS:
                raise RequestError(
                    "The chat template joins this conversation's text into a control token, and "
                    f"it has over {_MAX_GUARDED_BRACKETS:,} brackets to keep apart. Send less.",
                    "messages",
                )
            text = render(guard_brackets)
    # A template that prints a dict has Python escape the guards in it.
    return text.replace(ascii(GUARD)[1:-1], GUARD)


@lru_cache(maxsize=4)
def _pattern(spellings: frozenset[str]) -> re.Pattern[str]:
    return re.compile(_any_of(spellings))


def _any_of(words: Iterable[str]) -> str:
    """A pattern shaped as a trie, so that a thousand words cost no more to look for than ten."""
    ordered = sorted(set(words))
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) if first else ""
        for first, group in itertools.groupby(ordered, lambda word: word[:1])
    ]
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(reversed(branches))})" if branches else "(?!)"
