"""Turns a request's bytes into JSON, within stated limits on size, nesting and memory."""

from __future__ import annotations

import codecs
import sys
from typing import Any

import pydantic_core

from snugllm.config.sizes import format_size
from snugllm.config.text_files import decode_text
from snugllm.errors import RequestError
from snugllm.server.admission import Ticket
from snugllm.server.failures import ApiError

MAX_NESTING = 64
# A body's text is held twice over: as it arrived and parsed, then parsed and rendered or decoded.
_COPIES = 2.5
# A parsed number takes 40 bytes and a small dict 200, however briefly they were written.
_VALUE_BYTES = {b",": 56, b":": 64, b"[": 96, b"{": 256}


def reserve_body(ticket: Ticket, num_bytes: int, total_bytes: int) -> None:
    """Makes room for `num_bytes` more of a body that then comes to `total_bytes`."""
    if total_bytes > (limit := ticket.queue.max_body_bytes):
        raise ApiError(
            413,
            f"The request is larger than {format_size(limit)}. Send less, or raise "
            "--max-queued-bytes to four times its size.",
        )
    ticket.reserve(int(num_bytes * _COPIES))


def parse_object(data: bytes | bytearray, ticket: Ticket) -> dict[str, Any]:
    ticket.reserve(sum(data.count(mark) * size for mark, size in _VALUE_BYTES.items()))
    value = _parse(data)
    if not isinstance(value, dict):
        kind = {list: "an array", str: "a string", type(None): "null"}.get(type(value), "a value")
        raise RequestError(f"The request must be a JSON object, not {kind}.")
    # One emoji makes Python store a whole string at four bytes a character.
    ticket.reserve(2 * max(0, _text_bytes(value) - len(data)))
    return value


def _parse(data: bytes | bytearray) -> object:
    try:
        try:
            return _from_json(data)
        except ValueError:
            if _is_plain_utf8(data):
                raise
            return _from_json(decode_text(bytes(data)))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep() from None
        problem = str(error).replace("line 1 column", "column")
        raise RequestError(f"The request is not valid JSON: {problem}.") from None


def _from_json(data: str | bytes | bytearray) -> object:
    return pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)


def _is_plain_utf8(data: bytes | bytearray) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return not data.startswith(codecs.BOM_UTF8) and 0 not in data[:2]


def _text_bytes(document: dict[str, Any]) -> int:
    """The memory that its strings take. Refuses deep nesting on the way."""
    total = 0
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        below = []
        for container in level:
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
