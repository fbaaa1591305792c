"""Opens video and audio files with FFmpeg, which may read that one file and nothing else."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO

import av
from av.container import InputContainer

from snugllm.config.multimodal import Modality
from snugllm.errors import RequestError
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.limits import MAX_PIXELS
from snugllm.media.errors import damaged

# Playlists and the like name other files and URLs. The others take any text or picture for a film.
_NOT_ONE_FILE = {
    *("concat", "hls", "dash", "imf", "webm_dash_manifest", "vobsub", "mlv", "sdp", "rtp", "rtsp"),
    *("sap", "avisynth", "vapoursynth", "lavfi", "image2", "image2pipe", "sbg"),
    *("tty", "bin", "xbin", "adf", "idf"),
}
_FORMATS = {
    "video": "an MP4, MOV, WebM, MKV, AVI, MPEG or other video",
    "audio": "a WAV, FLAC, MP3, OGG, M4A or other audio",
}
# A recorder that writes to a pipe cannot know the size, and states one of about 2 or 4 GiB.
_UNKNOWN_WAV_BYTES = 0x7F000000
_LARGEST_OGG_PAGE = 65307
_MAX_BOXES = 100_000
# Before version 19, which Python 3.10 cannot have, PyAV must be told to allow tags in any encoding.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if hasattr(InputContainer, "metadata_errors") else {}
)


@contextmanager
def open_container(source: MediaFile, modality: Modality) -> Iterator[InputContainer]:
    """FFmpeg's errors, within the block too, become request errors."""
    options = {
        "format_whitelist": _demuxers(),
        "protocol_whitelist": "none",
        # Opening may decode a frame to learn about its stream.
        "max_pixels": str(MAX_PIXELS["video"] if modality == "video" else 1),
    }
    with source.open() as file:
        try:
            container = av.open(file, "r", options=options, **_ANY_TAGS)
        except MemoryError:
            raise
        except (av.FFmpegError, OSError, ValueError):
            raise RequestError(
                f"it is corrupt, truncated or not {_FORMATS[modality]} file. Save it again as one."
            ) from None
        try:
            with container:
                # FFmpeg would play what is there, and lose the rest in silence.
                position, size = file.tell(), file.seek(0, 2)
                if (stated := _stated_size(container, file, size)) > size:
                    raise damaged(f"the file ends after {size:,} of at least {stated:,} bytes")
                file.seek(position)
                yield container
        except (RequestError, MemoryError):
            raise
        except (av.FFmpegError, OSError, ValueError) as error:
            raise damaged(error) from None


@cache
def _demuxers() -> str:
    names = av.formats_available - _NOT_ONE_FILE
    return ",".join(sorted(name for name in names if not name.endswith("_pipe")))


def _stated_size(container: InputContainer, file: BinaryIO, size: int) -> int:
    """How far the file must reach, by its own account. 0 if it gives none.

    The lengths that FFmpeg keeps to itself are read here. A stated duration would not do in their
    place: Ogg and fragmented MP4 have none, and Matroska's need not end with its last packet.
    """

    def read(offset: int, count: int) -> bytes:
        file.seek(offset)
        return file.read(count)

    audio = next(iter(container.streams.audio), None)
    match container.format.name.partition(",")[0]:
        case "mp3" if audio and (bit_rate := audio.codec_context.bit_rate) and container.duration:
            # A Xing frame gives both; without one, FFmpeg derives the duration from the size.
            # Encoders differ over whether that frame counts the tags, hence the 2%.
            return int(0.98 * container.duration / av.time_base * bit_rate / 8)
        case "wav" if audio and len(audio.index_entries):
            start = audio.index_entries[0].pos
            length = int.from_bytes(read(start - 4, 4), "little")
            return start + length if length < _UNKNOWN_WAV_BYTES else 0
        case "avi":
            length = int.from_bytes(read(4, 4), "little")
            return 8 + length if length < _UNKNOWN_WAV_BYTES else 0
        case "mov":
            # FFmpeg's index cannot tell: it leaves out a fragment whose header is cut.
            end = 0
            for _ in range(_MAX_BOXES):
                length, kind, long = struct.unpack(">I4sQ", read(end, 16).ljust(16, b"\0"))
                length = long if length == 1 else length
                if length < 8 or (end := end + length) >= size:
                    # Some phones append a trailer that is no box.
                    return end if kind in (b"mdat", b"moov", b"moof") else 0
        case "matroska":
            # The Segment's length, whose leading zeros give its width. All ones means unknown.
            before, _, field = read(0, 64).partition(b"\x18S\x80g")
            width = 9 - field[0].bit_length() if field else 0
            unknown = (1 << 7 * width) - 1
            length = int.from_bytes(field[:width], "big") & unknown
            return 0 if length == unknown else len(before) + 4 + width + length
        case "ogg":
            # The last page's header ends with a count of its segments, and the length of each.
            tail = read(max(0, size - _LARGEST_OGG_PAGE), _LARGEST_OGG_PAGE)
            _, found, page = tail.rpartition(b"OggS\0")
            count = sum(page[21:22])
            return size - len(page) + 22 + count + sum(page[22 : 22 + count]) if found else 0
    return 0
