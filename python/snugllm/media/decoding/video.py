"""Video files. Packets give the timeline, since headers count frames that are never shown."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from snugllm.arrays import Array
from snugllm.errors import RequestError
from snugllm.media.decoding import limits
from snugllm.media.decoding.color import Color, to_rgb
from snugllm.media.decoding.container import open_container
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.frames import thin
from snugllm.media.decoding.hdr import HLG, PQ, tone_map
from snugllm.media.decoding.image import upright, upright_size
from snugllm.media.decoding.item import CLIP_SIZE, video_bytes
from snugllm.media.decoding.limits import MAX_FRAMES, check_pixels, check_seconds
from snugllm.media.errors import damaged
from snugllm.media.processors.interface import Header, Layout

# From the signs of a display matrix's 2x2 part to the EXIF orientation that does the same.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
# WebM rounds times to milliseconds, so a steady rate wavers by this much of a frame.
_JITTER = 0.25
_CODEC_PADDING = 128
# Only these give every frame its own time, and seek exactly. Others are decoded from the start.
_INDEXED = ("mov", "matroska", "gif")
# In those others, a stream may begin or end with frames that lack the ones they refer to.
_LOST_FRAMES = 16
# FFmpeg's fast conversion is two levels too dark, which tone mapping would magnify. PyAV names
# SWS_ACCURATE_RND and SWS_FULL_CHR_H_INT only from version 18, which Python 3.10 cannot have.
_EXACT = Interpolation.BILINEAR | 0x40000 | 0x2000


@dataclass(frozen=True)
class _Timeline:
    """In the stream's time base."""

    shown: Array
    """When each visible frame appears, in rising order."""
    keyframes: Array
    duration: float
    is_indexed: bool


class VideoFile:
    """Presents any clip as frames at a steady rate: each is what a player shows at that time."""

    def __init__(
        self,
        source: MediaFile,
        background: Color,
        max_frames: int | None,
        most_bytes: int | None = None,
    ) -> None:
        """A clip that needs more than `most_bytes` will be refused, so no frame of it is read."""
        self._source = source
        self._background = background
        with open_container(source, "video") as container:
            stream = _video_stream(container)
            width, height = stream.codec_context.width, stream.codec_context.height
            check_pixels("video", width or 1, height or 1)
            # Frames may grow on the way, as in a call's recording, but not without bound.
            sizes = ((width, height), CLIP_SIZE)
            self._max_pixels = max((w + _CODEC_PADDING) * (h + _CODEC_PADDING) for w, h in sizes)
            self._timeline = _read_timeline(container, stream)
            seconds = self._timeline.duration * float(stream.time_base or 0)
        self._size, self._orientation, self._bits_per_pixel = (width, height), 1, 12
        if most_bytes is None or video_bytes(Header("video", width, height)) <= most_bytes:
            self._read_first_frame()
        count = len(self._timeline.shown)
        size = upright_size(self._size, self._orientation)
        self.header = thin(Header("video", *size, count, round(count / seconds, 6)), max_frames)

    def _read_first_frame(self) -> None:
        """FFmpeg reports rotation only on a decoded frame."""
        with open_container(self._source, "video") as container:
            stream = _video_stream(container, self._max_pixels)
            first = next(_decode(container, stream), None)
            if first is None:
                raise damaged("no frame can be decoded")
            stretch = stream.sample_aspect_ratio or 1
            self._size = (max(1, round(first.width * stretch)), first.height)
            check_pixels("video", *self._size)
            self._orientation = _orientation(first)
            self._bits_per_pixel = first.format.padded_bits_per_pixel

    def digest(self) -> bytes:
        return self._source.digest

    def decode_bytes(self, layout: Layout) -> int:
        return video_bytes(self.header, self._bits_per_pixel) + self._source.open_bytes

    def decode(self, layout: Layout) -> Iterator[Image.Image]:
        timeline, shown = self._timeline, self._timeline.shown
        times = np.asarray(layout.frames) * (timeline.duration / self.header.num_frames)
        times += shown[0] + _JITTER * np.diff(shown).min(initial=math.ceil(timeline.duration))
        wanted = shown[np.searchsorted(shown, times, side="right") - 1]
        with open_container(self._source, "video") as container:
            reformatter = VideoReformatter()
            stream = _video_stream(container, self._max_pixels)
            try:
                for frame in _frames_at(container, stream, wanted.tolist(), timeline):
                    yield upright(self._picture(frame, reformatter), self._orientation)
            except MemoryError:
                raise
            except av.FFmpegError:
                # FFmpeg reports a frame past `max_pixels` as it does a damaged one.
                raise RequestError(
                    "a frame is corrupt or truncated, or is larger than both the first frame and "
                    "1080p. Save the clip again, at one size."
                ) from None

    def _picture(self, frame: av.VideoFrame, reformatter: VideoReformatter) -> Image.Image:
        if frame.is_corrupt:
            raise damaged(f"the frame at {frame.time:.1f} s is damaged")
        clear = frame.format.has_palette or any(each.is_alpha for each in frame.format.components)
        form = "rgba" if clear else "rgb24"
        hdr = frame.color_trc in (PQ, HLG)
        converted = reformatter.reformat(
            frame, *self._size, format=form, interpolation=_EXACT if hdr else None, threads=1
        )
        picture = Image.fromarray(converted.to_ndarray())
        if hdr:
            picture = picture.filter(tone_map(frame.color_trc))
        return to_rgb(picture, self._background)


def _video_stream(container: InputContainer, max_pixels: int = 1) -> av.VideoStream:
    for stream in container.streams.video:
        if stream.disposition & av.stream.Disposition.attached_pic:
            continue
        if stream.codec_context is None or not stream.time_base:
            raise RequestError("its video codec is not supported. Convert it to H.264 or VP9.")
        # Each further thread would hold frames of its own, and compete with the model's threads.
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"max_pixels": str(max_pixels)}
        return stream
    raise RequestError("it holds no video stream.")


def _read_timeline(container: InputContainer, stream: av.VideoStream) -> _Timeline:
    is_indexed = container.format.name.partition(",")[0] in _INDEXED
    # Broadcast formats restart their clock where files were joined, and bare streams have none.
    flags = av.format.Flags.ts_discont.value | av.format.Flags.no_timestamps.value
    has_clock = not container.format.flags & flags
    step = max(1, round(1 / ((stream.guessed_rate or 25) * (stream.time_base or 1))))
    shown, keyframes = array("q"), array("q")
    last, last_duration = -math.inf, 0
    for packet in container.demux(stream):
        limits.on_progress()
        if not is_indexed and packet.size:
            if not (shown or packet.is_keyframe):
                continue
            # Here times are only dealt out to the frames in order.
            if not has_clock or packet.dts is None:
                packet.pts = shown[-1] + max(packet.duration or step, 1) if shown else 0
            else:
                packet.pts = max(packet.dts, shown[-1] + 1) if shown else packet.dts
        if packet.pts is None or not packet.size:
            continue
        if packet.is_corrupt and has_clock:
            raise damaged("a frame is cut short")
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        if not packet.is_discard:
            shown.append(packet.pts)
            if packet.pts > last:
                last, last_duration = packet.pts, packet.duration or 0
            check_seconds("video", (last - shown[0]) * float(packet.time_base))
        if max(len(shown), len(keyframes)) > MAX_FRAMES:
            raise RequestError(f"it has more than {MAX_FRAMES:,} frames. Cut it into parts.")
    if not shown:
        raise damaged("it has no frames")
    times = np.unique(shown)
    span = int(times[-1] - times[0])
    usual = span / max(1, len(times) - 1)
    steady = np.abs(np.diff(times) - usual).max(initial=0) <= _JITTER * usual
    tail = (usual if steady else last_duration) or last_duration or usual or 1
    return _Timeline(times, np.unique(keyframes), span + tail, is_indexed)


def _decode(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    has_begun = False
    for packet in container.demux(stream):
        limits.on_progress()
        # A capture may start between keyframes.
        has_begun = has_begun or packet.is_keyframe
        if has_begun or container.format.name.partition(",")[0] in _INDEXED:
            yield from packet.decode()


def _frames_at(
    container: InputContainer, stream: av.VideoStream, wanted: list[int], timeline: _Timeline
) -> Iterator[av.VideoFrame]:
    """Decodes forwards, and jumps wherever a keyframe lies between here and the next wanted."""
    frames, times = _decode(container, stream), map(int, timeline.shown)
    frame: av.VideoFrame | None = None
    now = -math.inf
    for time in wanted:
        before = timeline.keyframes[: np.searchsorted(timeline.keyframes, time, side="right")]
        if timeline.is_indexed and frame is not None and len(before) and before[-1] > now:
            container.seek(int(before[-1]), stream=stream)
            frames = _decode(container, stream)
        while frame is None or now < time:
            following = next(frames, None)
            if following is None:
                # The last packet need not give a frame, as in a recording that was stopped.
                num_lost = np.count_nonzero(timeline.shown > now)
                if frame is None or num_lost > (1 if timeline.is_indexed else _LOST_FRAMES):
                    raise damaged("its last frames cannot be decoded")
                break
            shown_at = following.pts if timeline.is_indexed else next(times, None)
            frame, now = following, now if shown_at is None else shown_at
        yield frame


def _orientation(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(np.float64)
    a, b, c, d = map(int, np.rint(corner / max(np.abs(corner).max(), 1)))
    return _ORIENTATIONS.get((a, b, c, d), 1)
