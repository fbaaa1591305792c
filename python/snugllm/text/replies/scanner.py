"""Lets a parser read a text that is still being written, as if it were all there.

A parser is a generator. Each method here yields while it needs more text, so the result cannot
depend on how the text was split. Nothing is read twice but the start of a mark, so time is linear.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Write = Callable[[str], object]

_BLANKS = re.compile(r"\s*")


class Mismatch(Exception):
    """The text is not what the parser expected."""


class Scanner:
    __slots__ = ("_at", "_ended", "_held", "_text")

    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._held: io.StringIO | None = None

    def add(self, text: str, final: bool = False) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, final

    def hold(self) -> None:
        """Keeps all that is read from here on, in case it proves to be plain text."""
        self._held = io.StringIO()

    def release(self) -> str:
        held, self._held = self._held, None
        return "" if held is None else held.getvalue()

    def skip(self, seen: str) -> str:
        """Moves past text that `peek`, `sees` or `until` gave."""
        self._at += len(seen)
        if self._held is not None:
            self._held.write(seen)
        return seen

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def peek_after_blanks(self) -> Reading[str]:
        yield from self.run(_BLANKS)
        return (yield from self.peek())

    def sees(self, *marks: str) -> Reading[str]:
        """The first of these marks that comes next, or ""."""
        for mark in marks:
            while True:
                ahead = self._text[self._at : self._at + len(mark)]
                if ahead == mark:
                    return mark
                if self._ended or not mark.startswith(ahead):
                    break
                yield
        return ""

    def take(self, *marks: str) -> Reading[str]:
        return self.skip((yield from self.sees(*marks)))

    def after_blanks(self, *marks: str) -> Reading[str]:
        """Skips whitespace, and then takes one of the marks if it is there."""
        yield from self.run(_BLANKS)
        return (yield from self.take(*marks))

    def expect(self, *marks: str) -> Reading[str]:
        if mark := (yield from self.after_blanks(*marks)):
            return mark
        raise Mismatch

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes what a pattern of the form `[...]*` matches."""
        pieces = []
        while match := characters.match(self._text, self._at):
            pieces.append(self.skip(match[0]))
            if self._at < len(self._text) or self._ended:
                break
            yield
        return "".join(pieces)

    def until(self, marks: tuple[str, ...], write: Write) -> Reading[str]:
        """Passes text on up to the first mark. Gives that, not yet skipped, or "" at the end."""
        while True:
            match = _search(marks, self._ended).search(self._text, self._at)
            if piece := self._text[self._at : match.start() if match else None]:
                write(self.skip(piece))
            if match and match.lastgroup is None:
                return match[0]
            if self._ended:
                return ""
            yield

    def rest(self, write: Write) -> Reading[None]:
        while (yield from self.peek()):
            write(self.skip(self._text[self._at :]))


@lru_cache(maxsize=128)
def _search(marks: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Finds a mark or, while the text goes on, the start of one at its end."""
    whole = "|".join(map(re.escape, marks))
    starts = sorted({re.escape(mark[:end]) for mark in marks for end in range(1, len(mark))})
    if ended or not starts:
        return re.compile(whole)
    first = "".join(re.escape(mark[0]) for mark in marks)
    return re.compile(rf"(?=[{first}])(?:(?P<start>{'|'.join(starts)})\Z|{whole})")
