"""Opens an item in any of the forms that `multi_modal_data` takes."""

from __future__ import annotations

import io
import os
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, BinaryIO, cast

from snugllm.config.multimodal import Modality
from snugllm.errors import RequestError
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.item import Item
from snugllm.media.decoding.limits import MAX_BYTES, check_bytes
from snugllm.media.fetch import Fetcher, MediaURL
from snugllm.media.processors.interface import Processor
from snugllm.media.settings import ReadOptions

_URL = re.compile(r"data:|[a-z]{2,8}://", re.IGNORECASE)


@dataclass(frozen=True)
class Opened:
    pieces: Sequence[Item]
    """One, except for audio that is longer than the model's window."""


class Reader:
    def __init__(self, processor: Processor, fetcher: Fetcher, serving: bool) -> None:
        self._processor = processor
        self._fetcher = fetcher
        self._serving = serving
        # Opening a clip decodes one frame, and a server opens them from many threads.
        self._opening_clip = threading.Lock()

    def open(self, modality: Modality, data: Any, options: ReadOptions) -> Opened:
        if isinstance(data, Opened):
            return data
        if modality == "video" and has_metadata(data) and _is_file(data[0]):
            data = data[0]
        if _is_file(data):
            data = self._file(data, modality)
            check_bytes(modality, data.num_bytes)
        return Opened(self._pieces(modality, data, options))

    def _pieces(self, modality: Modality, data: object, options: ReadOptions) -> Sequence[Item]:
        if modality == "image":
            from snugllm.media.decoding.image import open_image

            return [open_image(data, options.background)]
        if modality == "audio":
            from snugllm.media.decoding.audio import open_audio

            return open_audio(data, self._processor.sample_rate, self._processor.window_samples)
        if isinstance(data, MediaFile):
            from snugllm.media.decoding.video import VideoFile

            with self._opening_clip:
                return [VideoFile(data, options.background, options.max_frames)]
        from snugllm.media.decoding.frames import VideoFrames

        frames, metadata = data if isinstance(data, tuple) and has_metadata(data) else (data, None)
        return [VideoFrames(frames, metadata, options.background, options.max_frames)]

    def _file(self, data: Any, modality: Modality) -> MediaFile:
        if isinstance(data, MediaURL):
            return self._fetcher.load(data.url, modality)
        if isinstance(data, str) and (self._serving or _URL.match(data)):
            return self._fetcher.load(data, modality)
        if isinstance(data, str | os.PathLike):
            return MediaFile.from_path(data)
        if isinstance(data, io.BytesIO):
            data = data.getvalue()
        elif isinstance(data, io.IOBase):
            if data.closed or isinstance(data, io.TextIOBase):
                raise RequestError("its file must be open, in binary mode.")
            chunks, size, read = [], 0, cast(BinaryIO, data).read
            while size <= MAX_BYTES[modality] and (chunk := read(1 << 20)):
                chunks.append(chunk)
                size += len(chunk)
            data = b"".join(chunks)
        return MediaFile.from_bytes(data)


def listed(modality: Modality, data: Any) -> list[Any]:
    """The items of one modality, which may be given as one item or as a list of them."""
    if not isinstance(data, list | tuple):
        batch = getattr(data, "ndim", 0) == {"image": 4, "video": 5}.get(modality)
        return list(data) if batch else [data]
    if not data:
        return []
    if modality == "audio":
        single = isinstance(data[-1], Real)
        pair = single and len(data) == 2 and not isinstance(data[0], Real)
        return [tuple(data) if pair else data] if single else list(data)
    if modality == "video":
        is_frame = hasattr(data[0], "getpixel") or getattr(data[0], "ndim", 0) in (2, 3)
        return [data] if is_frame or has_metadata(data) else list(data)
    return list(data)


def has_metadata(data: object) -> bool:
    """Whether this is a clip's `(frames, metadata)` pair."""
    if not isinstance(data, tuple) or len(data) != 2:
        return False
    return data[1] is None or isinstance(data[1], dict) or hasattr(data[1], "fps")


def _is_file(data: object) -> bool:
    kinds = (MediaURL, str, os.PathLike, bytes, bytearray, memoryview, io.IOBase)
    return isinstance(data, kinds)
