"""Finds files that end early. FFmpeg would play what is there, and lose the rest in silence."""

import re
from typing import BinaryIO

from snugllm.media.errors import damaged

# A recorder that writes to a pipe cannot know the size, and states one of about 2 or 4 GiB.
_UNKNOWN_RIFF_SIZE = 0x7F000000
_LARGEST_OGG_PAGE = 65307
_MAX_BOXES = 100_000


def check_complete(file: BinaryIO) -> None:
    """Compares the size that the container states with the file's own."""
    size = file.seek(0, 2)
    start = _read(file, 0, 64)
    if start[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        stated = _mp4_size(file, size)
    elif start.startswith(b"\x1aE\xdf\xa3"):
        stated = _matroska_size(start)
    elif start.startswith(b"RIFF"):
        stated = _wav_size(file, size)
    elif start.startswith(b"OggS"):
        stated = _ogg_size(file, size)
    else:
        stated = _mp3_size(file, start)
    file.seek(0)
    if stated > size:
        raise damaged(f"the file ends after {size:,} bytes, and its header promises {stated:,}")


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _mp4_size(file: BinaryIO, size: int) -> int:
    offset = 0
    for _ in range(_MAX_BOXES):
        box = _read(file, offset, 16)
        length = int.from_bytes(box[:4], "big")
        if length == 1:
            length = int.from_bytes(box[8:], "big")
        if length < 8:
            break
        offset += length
        if offset >= size:
            # Some phones append a trailer that is no box.
            return offset if box[4:8] in (b"mdat", b"moov", b"moof") else 0
    return 0


def _matroska_size(start: bytes) -> int:
    at = start.find(b"\x18S\x80g") + 4
    if not 4 <= at < len(start) or not start[at]:
        return 0
    width = 9 - start[at].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(start[at : at + width], "big") & unknown
    return 0 if length == unknown else at + width + length


def _wav_size(file: BinaryIO, size: int) -> int:
    offset = 12
    for _ in range(_MAX_BOXES):
        chunk = _read(file, offset, 8)
        length = int.from_bytes(chunk[4:], "little")
        if chunk.startswith(b"data"):
            return offset + 8 + length if length < _UNKNOWN_RIFF_SIZE else 0
        offset += 8 + length + length % 2
        if offset >= size:
            break
    return 0


def _ogg_size(file: BinaryIO, size: int) -> int:
    """The end of the last page."""
    offset = max(0, size - _LARGEST_OGG_PAGE)
    tail = _read(file, offset, _LARGEST_OGG_PAGE)
    at = tail.rfind(b"OggS\0")
    if at < 0:
        return 0
    num_segments = sum(tail[at + 26 : at + 27])
    return offset + at + 27 + num_segments + sum(tail[at + 27 : at + 27 + num_segments])


def _mp3_size(file: BinaryIO, start: bytes) -> int:
    """From the Xing frame, if there is one. Encoders differ over whether it counts the tags."""
    offset = 0
    if start.startswith(b"ID3"):
        offset = 10 + sum(byte << 7 * (3 - index) for index, byte in enumerate(start[6:10]))
    pattern = rb"\xff.{12,40}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})"
    found = re.match(pattern, _read(file, offset, 64), re.DOTALL)
    return int.from_bytes(found[1], "big") * 49 // 50 if found else 0
