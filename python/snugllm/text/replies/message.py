"""Gathers what the parsers find, as the `delta` of a chat chunk."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import Any


class MessageWriter:
    def __init__(self, new_id: Callable[[], str], parallel: bool, hidden: Sequence[str]) -> None:
        """`hidden` are special tokens that were decoded only for the parsers' sake."""
        self.num_calls = 0
        self._new_id, self._parallel, self._hidden = new_id, parallel, hidden
        self._texts: dict[str, list[str]] = {}
        self._calls: dict[int, tuple[str | None, list[str]]] = {}
        self._blanks = io.StringIO()

    def reasoning(self, text: str) -> None:
        self._texts.setdefault("reasoning", []).append(text)

    def content(self, text: str) -> None:
        self._texts.setdefault("content", []).append(text)

    def between_calls(self, text: str) -> None:
        """Content, but for whitespace that stands before a call or after the last."""
        if words := text.rstrip():
            self.content(self._take_blanks() + words)
        self._blanks.write(text[len(words) :])

    def call(self, name: str) -> None:
        self._take_blanks()
        self._calls[self.num_calls] = (name, [])
        self.num_calls += 1

    def arguments(self, text: str) -> None:
        self._calls.setdefault(self.num_calls - 1, (None, []))[1].append(text)

    def take(self, final: bool) -> dict[str, Any]:
        """What is new since the last time."""
        if final and not self.num_calls:
            self.content(self._take_blanks())
        delta: dict[str, Any] = {}
        for field, pieces in self._texts.items():
            text = "".join(pieces)
            for mark in self._hidden:
                text = text.replace(mark, "")
            if text:
                delta[field] = text
        for index, (name, pieces) in self._calls.items():
            if self._parallel or index == 0:
                call: dict[str, Any] = {"index": index, "function": {"arguments": "".join(pieces)}}
                if name is not None:
                    function = {"name": name, **call["function"]}
                    call |= {"id": self._new_id(), "type": "function", "function": function}
                delta.setdefault("tool_calls", []).append(call)
        self._texts, self._calls = {}, {}
        return delta

    def _take_blanks(self) -> str:
        blanks = self._blanks.getvalue()
        if blanks:
            self._blanks = io.StringIO()
        return blanks
