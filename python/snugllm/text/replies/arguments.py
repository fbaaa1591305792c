"""Turns a call's arguments into JSON as they are written, whatever their notation."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from snugllm.text.replies.scanner import Mismatch, Reading, Scanner, Write

GEMMA_QUOTE = '<|"|>'
PYTHON_QUOTES = ('"""', "'''", '"', "'")

_MAX_DEPTH = 64
_STRUCTURE = ('"', "{", "}", "[", "]", "<")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_KEY = re.compile(r"[^:=,(){}\[\]<]*")
_SCALAR = re.compile(r"[^,)}\]<]*")
_SPACES = re.compile(r"\s*")
_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def copy_json(text: Scanner, write: Write) -> Reading[None]:
    """One value, unchecked. A `<` outside its strings ends it: the model forgot a bracket."""
    depth = 0
    while True:
        mark = yield from text.until(_STRUCTURE if depth else (*_STRUCTURE, ","), write)
        if mark in ("", "<", ",") or (mark in "}]" and depth == 0):
            return
        write(text.skip(mark))
        if mark == '"':
            while (mark := (yield from text.until(('"', "\\"), write))) == "\\":
                write(text.skip(mark))
                write(text.skip((yield from text.peek())))
            write(text.skip(mark))
        else:
            depth += 1 if mark in "{[" else -1
        if depth == 0:
            return


def copy_literal(
    text: Scanner, write: Write, opener: str, quotes: tuple[str, ...], depth: int = 0
) -> Reading[None]:
    """What follows a bracket in Python's or Gemma's notation. The outermost holds named values."""
    if depth > _MAX_DEPTH:
        raise Mismatch
    named, separator = opener == "{" or depth == 0, ""
    write("{" if named else "[")
    while not (yield from text.after_blanks(_CLOSERS[opener])):
        write(separator)
        separator = ", "
        if named:
            if quote := (yield from text.take(*quotes)):
                yield from _copy_string(text, write, quote)
            else:
                write(f'"{escaped((yield from text.run(_KEY)).strip())}"')
            yield from text.expect(":", "=")
            write(": ")
        mark = yield from text.after_blanks(*quotes, *_CLOSERS)
        if mark in _CLOSERS:
            yield from copy_literal(text, write, mark, quotes, depth + 1)
        elif mark:
            yield from _copy_string(text, write, mark)
        elif (word := (yield from text.run(_SCALAR)).strip()) and (yield from text.peek()):
            write(_scalar(word))
        else:
            raise Mismatch
        yield from text.after_blanks(",")
    write("}" if named else "]")


def _copy_string(text: Scanner, write: Write, quote: str) -> Reading[None]:
    write('"')
    marks = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    while mark := text.skip((yield from text.until(marks, lambda piece: write(escaped(piece))))):
        if mark == "\\":
            write((yield from _escape(text)))
            continue
        # LFM2's template leaves the quote in `'it's'` unescaped, and so may its model.
        spaces = yield from text.run(_SPACES)
        if quote == GEMMA_QUOTE or (yield from text.peek()) in ",:=)]}":
            write('"')
            return
        write(escaped(quote + spaces))
    raise Mismatch


def _escape(text: Scanner) -> Reading[str]:
    """What follows a backslash in a Python string, as JSON."""
    letter, digits = text.skip((yield from text.peek())), ""
    if letter in _ESCAPES:
        return escaped(_ESCAPES[letter])
    for _ in range(_HEX_DIGITS.get(letter, 0)):
        digits += yield from text.take(*"0123456789abcdefABCDEF")
    if len(digits) == _HEX_DIGITS.get(letter) and int(digits, 16) <= 0x10FFFF:
        return json.dumps(chr(int(digits, 16)))[1:-1]
    return escaped(f"\\{letter}{digits}")


def _scalar(word: str) -> str:
    if word.lower() in _WORDS or _NUMBER.fullmatch(word):
        return _WORDS.get(word.lower(), word)
    try:
        if math.isfinite(number := float(word)):
            return repr(int(number) if word.lstrip("+-").isdigit() else number)
    except ValueError:
        pass
    return f'"{escaped(word)}"'


def parameter_types(schema: Mapping[str, Any], name: str) -> set[str]:
    """The JSON types that a tool's schema allows one parameter. Empty if it allows any."""
    types: set[str] = set()
    seen: set[int] = set()
    waiting: list[Any] = [_follow(schema, ("properties", name)) or {}]
    while waiting:
        part = waiting.pop()
        if not isinstance(part, Mapping) or id(part) in seen:
            continue
        seen.add(id(part))
        types.update(each for each in _listed(part.get("type")) if isinstance(each, str))
        for value in [part["const"]] if "const" in part else _listed(part.get("enum")):
            types |= _JSON_TYPES.get(type(value), {"string"})
        if isinstance(reference := part.get("$ref"), str):
            waiting.append(_follow(schema, reference.split("/")[1:]))
        waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(part.get(key))]
    return types


def typed_json(text: str, types: set[str]) -> str:
    """Untyped text as the JSON of a type that is allowed, or else as a string."""
    source = _WORDS.get(text.strip().lower(), text.strip())
    try:
        value = json.loads(source, parse_constant=int)  # `int` refuses NaN and the infinities.
    except (ValueError, RecursionError):
        value = text
    if not isinstance(value, str) and ("string" not in types or types & _JSON_TYPES[type(value)]):
        return source
    return f'"{escaped(text)}"'


def _follow(schema: Any, path: Any) -> Any:
    for key in path:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
