"""Reads small text files however an editor or a shell saved them."""

import codecs
from pathlib import Path

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_BY_MARK = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def decode_text(data: bytes) -> str:
    """Text with Unix line ends, from UTF-8, UTF-16, UTF-32 or, failing those, Windows-1252."""
    encoding = next((name for marks, name in _BY_MARK if data.startswith(marks)), "utf-8-sig")
    if encoding == "utf-8-sig" and len(data) >= 2 and (data[0] == 0) != (data[1] == 0):
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if encoding == "utf-8-sig" else encoding, errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes())
