"""Reads a batch file one request at a time, however an editor or another program saved it."""

from __future__ import annotations

import codecs
import gzip
import sys
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from snugllm.config.text_files import open_text
from snugllm.errors import ConfigError

ENCODING_CURE = "Save the file as UTF-8, or name its encoding, as in --encoding cp1252."
# Bytes that do not decode reach the JSON parser as 0xFF, so that only their own request fails.
codecs.register_error("snugllm.spoil", lambda error: ("\udcff", error.end))

# Blanks, the marks that joined files leave behind, and JSON text sequences' record separator.
_PADDING = " \t\n\f\v\0\x1a\x1e\xa0\u200b\ufeff"
_SKIP_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Entry:
    line: int
    """Where it begins, counting from 1."""
    data: bytes
    """Its JSON. One that is too long is cut off just past the limit."""


def read_entries(source: str, encoding: str | None, max_bytes: int) -> Generator[Entry, None, None]:
    """An entry is a line, or an indented object that spans several. They may sit in an array."""
    target = sys.stdin.fileno() if source == "-" else Path(source).expanduser()
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(open(target, "rb", closefd=source != "-"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = gzip.GzipFile(fileobj=file)
            text = stack.enter_context(open_text(file, encoding, "snugllm.spoil"))
            yield from _entries(_lines(text, max_bytes), max_bytes)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the batch file {source}: {reason}.") from None


def _lines(text: TextIO, max_length: int) -> Iterator[str]:
    while line := text.readline(max_length + 2):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = text.readline(_SKIP_CHARACTERS)
        yield line


def _entries(lines: Iterator[str], max_bytes: int) -> Iterator[Entry]:
    """Objects are framed by indentation: a parser cannot find the one after a damaged one."""
    block = bytearray()  # An object that spans lines, while it is open.
    block_line = block_indent = 0
    for number, line in enumerate(lines, 1):
        text = line.strip(_PADDING)
        if not text:
            continue
        indent = len(line.removeprefix("\ufeff")) - len(line.lstrip(_PADDING))
        data = text.encode(errors="surrogateescape")
        if block:
            closes = indent <= block_indent and text.rstrip(",]") == "}"
            if closes or indent > block_indent:
                if len(block) <= max_bytes:
                    block += b"\n" + (b"}" if closes else data)
                if not closes:
                    continue
            yield Entry(block_line, bytes(block))
            block.clear()
            if closes:
                continue
        if text == "{":
            block += data
            block_line, block_indent = number, indent
        elif text not in ("[", "]", "[]", ",") and not text.startswith(("#", "//", "```")):
            yield Entry(number, data.removesuffix(b","))
    if block:
        yield Entry(block_line, bytes(block))
