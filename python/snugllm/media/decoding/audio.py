"""Audio, as mono float32 at the model's rate, in pieces that fit the model's window."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from numbers import Real
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from snugllm.arrays import Array, Floats
from snugllm.errors import RequestError
from snugllm.media.decoding import limits
from snugllm.media.decoding.container import open_container
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.item import array_digest, as_array, audio_bytes
from snugllm.media.decoding.limits import check_seconds
from snugllm.media.decoding.sound import Mixer, measure_sound
from snugllm.media.errors import damaged
from snugllm.media.processors.interface import Header, Layout

Chunks = Generator[Floats, None, None]

_MAX_CHANNELS = 64
_RATES = (1_000, 768_000)
_CHUNK_SAMPLES = 1 << 12
_SKIPPED_SAMPLES = 1 << 18
# A cut falls in the quietest of this many stretches of the last sixth of a window.
_CUT_CANDIDATES = 50
# Damage is passed over up to this many packets, and one more for each ten that are sound.
_DAMAGED_PACKETS = 16


def open_audio(data: object, sample_rate: int, window_samples: int) -> list[Piece]:
    """Scans the recording once, and keeps only where to cut it and what each piece holds."""
    stream = Stream(data, sample_rate)
    headers = list(_cut(stream.chunks(), sample_rate, window_samples))
    starts = accumulate((each.num_samples for each in headers), initial=0)
    return [Piece(stream, start, header) for start, header in zip(starts, headers, strict=False)]


class Stream:
    """Pieces are read in order from one decoder, which is exact where seeking is not."""

    def __init__(self, data: object, sample_rate: int) -> None:
        if isinstance(data, MediaFile):
            self.chunks: Callable[[], Chunks] = lambda: _file_chunks(data, sample_rate)
            self._identify: Callable[[], bytes] = lambda: data.digest
        else:
            samples, rate = _samples(data, sample_rate)
            self.chunks = lambda: _array_chunks(samples, rate, sample_rate)
            self._identify = lambda: array_digest(samples) + str(rate).encode()
        self._lock = threading.Lock()
        self._reader: _Reader | None = None

    @cached_property
    def digest(self) -> bytes:
        return self._identify()

    def read(self, start: int, count: int) -> Floats:
        with self._lock:
            reader, self._reader = self._reader, None
            if reader is None or reader.position > start:
                reader = _Reader(self.chunks())
            while reader.position < start:
                if not len(reader.take(min(start - reader.position, _SKIPPED_SAMPLES))):
                    break
            samples = reader.take(count)
            if len(samples) != count:
                raise damaged("it became shorter while it was queued")
            self._reader = reader if reader.has_more() else None
            return samples


@dataclass
class Piece:
    stream: Stream
    start: int
    header: Header

    def digest(self) -> bytes:
        return hashlib.sha256(self.stream.digest + str(self.start).encode()).digest()

    def decode_bytes(self, layout: Layout) -> int:
        return audio_bytes(self.header)

    def decode(self, layout: Layout) -> Array:
        return self.stream.read(self.start, self.header.num_samples)


class _Reader:
    def __init__(self, chunks: Chunks) -> None:
        self.position = 0
        self._chunks = chunks
        self._rest = np.empty(0, np.float32)

    def take(self, count: int) -> Floats:
        """Fewer than `count` only at the end."""
        parts, total = [self._rest], len(self._rest)
        while total < count and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            total += len(chunk)
        joined = np.concatenate(parts)
        self._rest = joined[count:].copy()
        self.position += min(count, total)
        return joined[:count]

    def has_more(self) -> bool:
        if not len(self._rest):
            self._rest = next(self._chunks, self._rest)
        return bool(len(self._rest))


def _cut(chunks: Chunks, sample_rate: int, window: int) -> Iterator[Header]:
    """Cutting in a pause keeps words whole."""
    reader = _Reader(chunks)
    stretch = max(1, window // 6 // _CUT_CANDIDATES)
    first = window - stretch * _CUT_CANDIDATES
    ahead = reader.take(window + 1)
    if not len(ahead):
        raise RequestError("it holds no samples.")
    while len(ahead):
        cut = len(ahead)
        if cut > window:
            energies = np.square(ahead[first:window]).reshape(-1, stretch).sum(axis=1)
            # A stop consonant is as quiet as a pause, but for one stretch only.
            around = np.convolve(np.pad(energies, 1, "edge"), (1, 2, 1), "valid")
            cut = first + int(around.argmin()) * stretch + stretch // 2
        yield Header("audio", num_samples=cut, sound=measure_sound(ahead[:cut], sample_rate))
        ahead = np.concatenate((ahead[cut:], reader.take(cut)))
        check_seconds("audio", reader.position / sample_rate)


def _file_chunks(source: MediaFile, sample_rate: int) -> Chunks:
    with open_container(source, "audio") as container:
        if not container.streams.audio:
            raise RequestError("it holds no audio stream.")
        stream = container.streams.audio[0]
        if stream.codec_context is None:
            raise RequestError("its audio codec is not supported. Convert it to WAV or FLAC.")
        stream.codec_context.thread_count = 1
        check_seconds("audio", (container.duration or 0) / av.time_base)
        yield from _resample(_frames(container, stream), sample_rate)


def _frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    """Goes on past a damaged packet as a player does, and past the tags between joined files."""
    num_sound = num_damaged = 0
    last, end = None, 0.0
    is_flac = container.format.name == "flac"
    for packet in container.demux(stream):
        limits.on_progress()
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            num_damaged += 1
            if isinstance(error, MemoryError) or num_damaged > _DAMAGED_PACKETS + num_sound // 10:
                raise
            if not is_flac:
                yield from _silence(float((packet.duration or 0) * (packet.time_base or 0)), last)
            continue
        num_sound += bool(frames)
        for frame in frames:
            start = end if frame.time is None else frame.time
            # FLAC's damaged packets may have no stated length, but its times are exact.
            if is_flac:
                yield from _silence(start - end, last)
            last, end = frame, max(end, start + frame.samples / (frame.sample_rate or 1))
            yield frame
    if num_damaged > num_sound:
        raise damaged("most of it cannot be decoded")
    # Of the formats whose size cannot be checked, only FLAC states its length exactly.
    stated = (container.duration or 0) / av.time_base
    if is_flac and end < stated - 0.01:
        raise damaged(f"it ends after {end:.1f} of {stated:.1f} seconds")


def _silence(seconds: float, like: av.AudioFrame | None) -> list[av.AudioFrame]:
    """Takes the place of what was lost, so that what follows keeps its time."""
    if like is None or (count := round(min(seconds, 1) * like.sample_rate)) < 1:
        return []
    frame = av.AudioFrame(like.format.name, like.layout, count)
    frame.sample_rate = like.sample_rate
    for plane in frame.planes:
        plane.update((b"\x80" if like.format.bits == 8 else b"\0") * plane.buffer_size)
    return [frame]


def _array_chunks(samples: Array, rate: int, sample_rate: int) -> Chunks:
    kind, bits = samples.dtype.kind, 8 * samples.itemsize
    scale = np.float32(1 if kind == "f" else 2.0 ** (1 - bits))

    def frames() -> Iterator[av.AudioFrame]:
        mixer, step = Mixer(), _CHUNK_SAMPLES * rate // sample_rate
        for start in range(0, len(samples), step):
            block = samples[start : start + step].astype(np.float32)
            mono = mixer.mix(block * scale - np.float32(kind == "u"))
            frame = av.AudioFrame.from_ndarray(mono[None], format="flt", layout="mono")
            frame.sample_rate = rate
            yield frame

    yield from _resample(frames(), sample_rate)


def _resample(frames: Iterable[av.AudioFrame], sample_rate: int) -> Iterator[Floats]:
    resampler, form, mixer = None, None, Mixer()

    def push(frame: av.AudioFrame | None) -> Iterator[Floats]:
        blocks: list[av.AudioFrame] = resampler.resample(frame) if resampler else []
        for each in blocks:
            yield mixer.mix(np.asarray(each.to_ndarray(), np.float32).reshape(each.samples, -1))

    for frame in frames:
        # Files that were joined end to end change their form on the way.
        if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
            _check_rate(frame.sample_rate)
            yield from push(None)
            resampler = av.AudioResampler("flt", rate=sample_rate, frame_size=_CHUNK_SAMPLES)
        frame.pts = None
        yield from push(frame)
    yield from push(None)


def _samples(data: Any, default_rate: int) -> tuple[Array, int]:
    """`[samples, channels]` and their rate."""
    rate = default_rate
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], Real):
        data, rate = data
    _check_rate(rate)
    samples = as_array(data, "a (samples, rate) pair, a path or bytes")
    if samples.ndim == 1:
        samples = samples[:, None]
    elif samples.ndim == 2 and 0 < samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if samples.ndim != 2 or not 0 < samples.shape[1] <= _MAX_CHANNELS:
        raise RequestError(
            f"its shape is {samples.shape}, and must be (samples,) or have a second axis of at "
            f"most {_MAX_CHANNELS} channels."
        )
    if samples.dtype.kind != "f" and (samples.dtype.kind == "b" or samples.itemsize > 4):
        raise RequestError(
            f"its samples are {samples.dtype}, which has no usual full scale. Pass floats from -1 "
            "to 1, int16 or int32."
        )
    check_seconds("audio", len(samples) / rate)
    return samples, round(rate)


def _check_rate(rate: object) -> None:
    if not isinstance(rate, Real) or not _RATES[0] <= float(rate) <= _RATES[1]:
        raise RequestError(
            f"its sample rate is {rate!r:.40}, and must be from {_RATES[0]:,} to {_RATES[1]:,} Hz."
        )
