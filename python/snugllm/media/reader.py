"""Opens an item in any of the forms that `multi_modal_data` takes."""

from __future__ import annotations

import hashlib
import io
import os
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any, BinaryIO, cast

from snugllm.config.multimodal import Modality
from snugllm.errors import RequestError
from snugllm.media.decoding import jobs
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.item import Item
from snugllm.media.decoding.limits import MAX_BYTES, check_bytes, cpu_seconds
from snugllm.media.decoding.process import Job
from snugllm.media.fetch import Fetcher, MediaURL, on_hold
from snugllm.media.processors.interface import Header, Layout, Options, Processor
from snugllm.media.settings import ReadOptions
from snugllm.media.workshop import Workshop
from snugllm.record import record

_URL = re.compile(r"data:|[a-z]{2,8}://", re.IGNORECASE)


@record
class FileItem:
    """An item, or a piece of one, that only the decoder process reads."""

    file: MediaFile
    reading: ReadOptions
    header: Header
    needed_bytes: int
    recording: int = 0
    start: int = 0
    """Of a piece of audio, in samples."""

    def digest(self) -> bytes:
        return hashlib.sha256(self.file.digest + str(self.start).encode()).digest()

    def decode_bytes(self, layout: Layout) -> int:
        return self.needed_bytes + self.file.open_bytes

    def job(self, processor: Processor, layout: Layout) -> Job:
        header, modality = self.header, self.header.modality
        seconds = cpu_seconds(self.file.num_bytes, header.width * header.height)
        if modality != "audio":
            arguments = (modality, processor, layout, self.reading)
            return Job(modality, jobs.fill_pictures, arguments, seconds)
        span = (self.start, header.num_samples)
        return Job(modality, jobs.fill_audio, (processor, layout, self.recording, span), seconds)


@record
class Opened:
    pieces: Sequence[Item | FileItem]
    """One, except for audio that is longer than the model's window."""


class Reader:
    """Files go to the decoder process. What the caller has already decoded is read in place."""

    def __init__(
        self, processor: Processor, fetcher: Fetcher, workshop: Workshop, serving: bool
    ) -> None:
        self._processor = processor
        self._fetcher = fetcher
        self._workshop = workshop
        self._serving = serving

    def open(self, modality: Modality, data: Any, options: Options, reading: ReadOptions) -> Opened:
        if isinstance(data, Opened):
            return data
        if modality == "video" and has_metadata(data) and _is_file(data[0]):
            data = data[0]
        file = self._file(data, modality) if _is_file(data) else None
        if modality == "image" and hasattr(data, "getpixel"):
            from snugllm.media.decoding.image import file_behind

            file = file_behind(data)
        if file is None:
            return Opened(self._decoded(modality, data, reading))
        check_bytes(modality, file.num_bytes)
        return Opened(self._described(modality, file, options, reading))

    def _described(
        self, modality: Modality, file: MediaFile, options: Options, reading: ReadOptions
    ) -> list[FileItem]:
        workshop = self._workshop
        arguments = (modality, self._processor, options, reading, workshop.most_bytes)
        job = Job(modality, jobs.describe, arguments, cpu_seconds(file.num_bytes))
        with workshop.turn():
            found = workshop.run(job, file, is_abandoned=_has_ended)
        recording = workshop.name_recording(file) if modality == "audio" else 0
        pieces, start = [], 0
        for header, needed_bytes in found:
            pieces.append(FileItem(file, reading, header, needed_bytes, recording, start))
            start += header.num_samples
        return pieces

    def _decoded(self, modality: Modality, data: object, reading: ReadOptions) -> Sequence[Item]:
        if modality == "image":
            from snugllm.media.decoding.image import open_image

            return [open_image(data, reading.background)]
        if modality == "audio":
            from snugllm.media.decoding.audio import open_audio

            return open_audio(data, self._processor.sample_rate, self._processor.window_samples)
        from snugllm.media.decoding.frames import VideoFrames

        frames, metadata = data if isinstance(data, tuple) and has_metadata(data) else (data, None)
        return [VideoFrames(frames, metadata, reading.background, reading.max_frames)]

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


def _has_ended() -> bool:
    """A server's request raises here once its client has gone."""
    if hold := on_hold.get():
        hold(0)
    return False


def _is_file(data: object) -> bool:
    kinds = (MediaURL, str, os.PathLike, bytes, bytearray, memoryview, io.IOBase)
    return isinstance(data, kinds)
