"""Turns a request's bytes into JSON, within stated limits on size, nesting and memory."""

from __future__ import annotations

import json
import re
import sys
from typing import Any

import pydantic_core

from snugllm.config.sizes import format_size
from snugllm.errors import RequestError
from snugllm.server.admission import Ticket
from snugllm.server.failures import ApiError

MAX_NESTING = 64
# A body's text is held twice over: as it arrived and parsed, then parsed and rendered or decoded.
_COPIES = 2.5
# A parsed number takes 40 bytes and a small dict 200, however briefly they were written.
_VALUE_BYTES = {b",": 56, b":": 64, b"[": 96, b"{": 256}
# An escaped backslash, a whole surrogate pair, or half of one.
_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|u(d[89a-f][0-9a-f]{2}))", re.IGNORECASE)
# A chat template may write each value on a line of its own, indented by its depth.
_INDENT_BYTES = 4


def reserve_body(ticket: Ticket, num_bytes: int, reserved_bytes: int = 0) -> None:
    """Makes room for working on a whole body, for which some room may have been made as it came."""
    check_body_size(ticket, num_bytes)
    ticket.reserve(int(num_bytes * _COPIES) - reserved_bytes)


def reserve_copies(ticket: Ticket, fields: dict[str, Any], count: int) -> None:
    """For fields that serve `count` more requests, each of which validates and renders them."""
    data = pydantic_core.to_json(fields)
    ticket.reserve(count * (int(len(data) * _COPIES) + _value_bytes(data)))


def check_body_size(ticket: Ticket, num_bytes: int) -> None:
    if num_bytes > (limit := ticket.queue.max_body_bytes):
        raise ApiError(
            413,
            f"The request is larger than {format_size(limit)}. Send less, or raise "
            "--max-queued-bytes to four times its size.",
        )


def parse_object(data: bytes | bytearray, ticket: Ticket, cure: str) -> dict[str, Any]:
    """`cure` tells the sender what to do about bytes that are not Unicode."""
    ticket.reserve(_value_bytes(data))
    value = _parse(data, cure)
    if not isinstance(value, dict):
        kind = {list: "an array", str: "a string", type(None): "null"}.get(type(value), "a value")
        raise RequestError(f"The request must be a JSON object, not {kind}.")
    # One emoji makes Python store a whole string at four bytes a character.
    ticket.reserve(2 * max(0, _text_bytes(value) - len(data)))
    return value


def _value_bytes(data: bytes | bytearray) -> int:
    return sum(data.count(mark) * size for mark, size in _VALUE_BYTES.items())


def _parse(data: bytes | bytearray, cure: str) -> object:
    encoding = json.detect_encoding(data)
    try:
        # The parser reads UTF-8 in place, which saves a copy of the body.
        source = data if encoding == "utf-8" else data.decode(encoding).encode()
        return pydantic_core.from_json(_mended(source), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        problem = str(error).replace("line 1 column", "column")
        if "recursion limit" in problem:
            raise _too_deep() from None
        if isinstance(error, UnicodeError) or "invalid unicode" in problem:
            raise RequestError(f"The request is not UTF-8 text ({problem}). {cure}") from None
        raise RequestError(f"The request is not valid JSON: {problem}.") from None


def _mended(data: bytes | bytearray) -> bytes | bytearray:
    """Half of a surrogate pair, as JavaScript leaves by cutting an emoji, becomes U+FFFD."""
    for match in _ESCAPE.finditer(data):
        if match[1]:
            data = data if isinstance(data, bytearray) else bytearray(data)
            data[match.start(1) : match.end(1)] = b"fffd"
    return data


def _text_bytes(document: dict[str, Any]) -> int:
    """The memory that its strings take. Refuses deep nesting on the way."""
    total = 0
    level: list[Any] = [document]
    for depth in range(MAX_NESTING):
        below = []
        for container in level:
            total += len(container) * max(0, depth - 2) * _INDENT_BYTES
            for value in container.values() if isinstance(container, dict) else container:
                if isinstance(value, str):
                    total += sys.getsizeof(value)
                elif isinstance(value, dict | list):
                    below.append(value)
        if not below:
            return total
        level = below
    raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(f"The request's JSON is nested more than {MAX_NESTING} levels deep.")
