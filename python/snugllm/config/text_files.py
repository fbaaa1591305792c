"""Reads Unicode text. Other encodings cannot be told apart, so they are refused."""

import json
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from snugllm.errors import ConfigError

NOT_UNICODE = "is not UTF-8 text. Save it as UTF-8."


def open_text(stream: Any, encoding: str | None = None, errors: str = "strict") -> TextIOWrapper:
    """Over a buffered binary stream: UTF-8, unless its first bytes mark it as UTF-16 or UTF-32."""
    return TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek(4)[:4]), errors)


def read_lines(stream: Any, name: object) -> Iterator[str]:
    try:
        with open_text(stream) as text:
            yield from text
    except UnicodeError:
        raise ConfigError(f"{name} {NOT_UNICODE}") from None


def read_text(path: Path) -> str:
    return "".join(read_lines(path.open("rb"), path))
