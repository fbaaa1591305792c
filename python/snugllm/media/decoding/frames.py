"""Clips that the caller has already decoded: an array or a list of frames."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from PIL import Image

from snugllm.errors import RequestError
from snugllm.media.decoding.color import Color
from snugllm.media.decoding.image import open_image
from snugllm.media.decoding.item import as_array
from snugllm.media.decoding.limits import MAX_FRAMES, check_pixels
from snugllm.media.processors.interface import Header, Layout


class VideoFrames:
    """With metadata that gives a rate, frames are sampled as a file's are. Otherwise all count."""

    def __init__(self, data: Any, metadata: Any, background: Color, max_frames: int | None) -> None:
        if not isinstance(data, Sequence):
            data = as_array(data, "an array or list of frames, a path or bytes")
            if data.ndim != 4:
                raise RequestError(
                    f"its shape is {data.shape}, and must be (frames, height, width, channels)."
                )
        if not 0 < len(data) <= MAX_FRAMES:
            raise RequestError(f"it has {len(data):,} frames, and must have 1 to {MAX_FRAMES:,}.")
        self._frames = [open_image(frame, background) for frame in data]
        first = self._frames[0].header
        check_pixels("video", first.width, first.height)
        if any(frame.header != first for frame in self._frames):
            raise RequestError("its frames differ in size. Resize them to one.")
        whole = Header("video", first.width, first.height, len(data), _rate(metadata, len(data)))
        self.header = thin(whole, max_frames)

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(frame.digest() for frame in self._frames)).digest()

    def decode_bytes(self, layout: Layout) -> int:
        # The frame before is still held while the next is made.
        held = 4 * self.header.width * self.header.height
        return held + max(frame.decode_bytes(layout) for frame in self._frames)

    def decode(self, layout: Layout) -> Iterator[Image.Image]:
        for index in layout.frames:
            frame = self._frames[index * len(self._frames) // self.header.num_frames]
            yield from frame.decode(layout)


def thin(header: Header, max_frames: int | None) -> Header:
    """The same clip, with at most `max_frames` evenly spaced frames."""
    if max_frames is None or header.num_frames <= max_frames:
        return header
    fps = header.fps and header.fps * max_frames / header.num_frames
    return replace(header, num_frames=max_frames, fps=fps)


def _rate(metadata: Any, num_frames: int) -> float | None:
    """The rate of the frames given, which may be a sample of those that the metadata counts."""

    def field(name: str) -> Any:
        return (
            metadata.get(name) if isinstance(metadata, Mapping) else getattr(metadata, name, None)
        )

    def number(name: str) -> float | None:
        value = field(name)
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise RequestError(f"its metadata's {name} must be a positive number, not {value!r}.")
        return None if value is None else float(value)

    fps, total, duration = map(number, ("fps", "total_num_frames", "duration"))
    if field("do_sample_frames") is False:
        return None
    if fps and (total or not duration):
        return fps * num_frames / (total or num_frames)
    return duration and num_frames / duration
