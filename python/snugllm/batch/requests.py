"""Reads a batch file one request at a time, however an editor or another program saved it."""

from __future__ import annotations

import codecs
import gzip
import io
import select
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
_PIECE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Entry:
    line: int
    """Where it begins, counting from 1."""
    data: bytes
    """Its JSON. One that is too long is cut off just past the limit."""


class _InterruptibleFile(io.FileIO):
    """Waits in short spells, since a signal just before a blocking read would not wake it."""

    def readinto(self, buffer: Any) -> int | None:
        while sys.platform != "win32" and not select.select([self], [], [], 0.25)[0]:
            pass
        return super().readinto(buffer)


def read_entries(source: str, encoding: str | None, max_bytes: int) -> Generator[Entry, None, None]:
    """An entry is a line, or an indented object that spans several. They may sit in an array."""
    target = sys.stdin.fileno() if source == "-" else Path(source).expanduser()
    try:
        with ExitStack() as stack:
            raw = _InterruptibleFile(target, closefd=source != "-")
            file: Any = stack.enter_context(io.BufferedReader(raw))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = gzip.GzipFile(fileobj=file)
            text = stack.enter_context(open_text(file, encoding, "snugllm.spoil"))
            yield from _entries(_lines(text, max_bytes), max_bytes)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the batch file {source}: {reason}.") from None


def _lines(text: TextIO, max_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Each line's indentation, and the rest as UTF-8. As a string it could take four times that."""
    while piece := text.readline(_PIECE_CHARACTERS):
        content = piece.lstrip(_PADDING)
        indent, data, size = len(piece.removeprefix("\ufeff")) - len(content), bytearray(), 0
        while piece:
            kept = content.rstrip(_PADDING)
            if size <= max_bytes and (kept or len(data) <= max_bytes):
                size = len(data) + len(kept.encode(errors="surrogateescape")) if kept else size
                data += content.encode(errors="surrogateescape")
            piece = "" if piece.endswith("\n") else text.readline(_PIECE_CHARACTERS)
            content = piece if data else piece.lstrip(_PADDING)
        del data[min(size, max_bytes + 2) :]
        yield indent, bytes(data)


def _entries(lines: Iterator[tuple[int, bytes]], max_bytes: int) -> Iterator[Entry]:
    """Objects are framed by indentation: a parser cannot find the one after a damaged one."""
    block = bytearray()  # An object that spans lines, while it is open.
    block_line = block_indent = 0
    for number, (indent, data) in enumerate(lines, 1):
        if not data:
            continue
        if block:
            closes = indent <= block_indent and data.rstrip(b",]") == b"}"
            if closes or indent > block_indent:
                if len(block) <= max_bytes:
                    block += b"\n" + (b"}" if closes else data)
                if not closes:
                    continue
            yield Entry(block_line, bytes(block))
            block.clear()
            if closes:
                continue
        if data == b"{":
            block += data
            block_line, block_indent = number, indent
        elif data not in (b"[", b"]", b"[]", b",") and not data.startswith((b"#", b"//", b"```")):
            yield Entry(number, data.removesuffix(b","))
    if block:
        yield Entry(block_line, bytes(block))
