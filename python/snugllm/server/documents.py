"""Builds a whole response from the chunks that would have been streamed, so that the two agree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

_GROWING_TEXT = ("text", "content", "reasoning", "arguments")


class _GrowingJson:
    """A string or an array that is kept as JSON, at a tenth of the size of its Python objects."""

    def __init__(self, brackets: bytes, separator: bytes) -> None:
        self.brackets = brackets
        self.separator = separator
        self.inside = bytearray()

    def extend(self, value: str | list[Any]) -> int:
        before = len(self.inside)
        if value:
            self.inside += (self.separator if before else b"") + to_json(value)[1:-1]
        return len(self.inside) - before


def merge(whole: dict[str, Any], chunk: dict[str, Any]) -> int:
    """Appends a chunk's text and arrays and takes over its other values. Gives the bytes added."""
    added = 0
    for key, value in chunk.items():
        if value is None:
            whole.setdefault(key, None)
        elif key == "tool_calls":
            calls = whole.setdefault(key, [])
            for call in value:
                if (index := call.pop("index")) == len(calls):
                    calls.append({})
                    added += 1024
                added += merge(calls[index], call)
        elif isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            added += merge(whole[key], value)
        elif isinstance(value, list) or key in _GROWING_TEXT:
            if whole.get(key) is None:
                is_list = isinstance(value, list)
                whole[key] = _GrowingJson(b"[]", b",") if is_list else _GrowingJson(b'""', b"")
            added += whole[key].extend(value)
        else:
            whole[key] = value
    return added


def is_empty(value: object) -> bool:
    return not (value.inside if isinstance(value, _GrowingJson) else value)


def encode(value: object) -> Iterator[bytes | bytearray]:
    """The JSON of a document that `merge` built, in pieces, without copying the long ones."""
    if isinstance(value, _GrowingJson):
        yield from (value.brackets[:1], value.inside, value.brackets[1:])
    elif isinstance(value, dict) and value:
        for position, (key, each) in enumerate(value.items()):
            yield (b"," if position else b"{") + to_json(key) + b":"
            yield from encode(each)
        yield b"}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for position, each in enumerate(value):
            yield b"," if position else b"["
            yield from encode(each)
        yield b"]"
    else:
        yield to_json(value)
