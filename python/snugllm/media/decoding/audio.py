"""Audio, as mono float32 at the model's rate, in pieces that fit the model's window."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

import av
import numpy as np

from snugllm.arrays import Array, Floats
from snugllm.errors import RequestError
from snugllm.media.decoding.container import open_container
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.item import array_digest, as_array, audio_bytes
from snugllm.media.decoding.limits import check_seconds
from snugllm.media.errors import damaged
from snugllm.media.processors.interface import Header, Layout

Chunks = Generator[Floats, None, None]

_MAX_CHANNELS = 64
_RATES = (1_000, 768_000)
_CHUNK_SAMPLES = 1 << 14
# A cut falls in the quietest of this many stretches of the last sixth of a window.
_CUT_CANDIDATES = 50


def open_audio(data: object, sample_rate: int, window_samples: int) -> list[Piece]:
    recording = Recording(data, sample_rate, window_samples)
    return [
        Piece(recording, start, Header("audio", num_samples=stop - start))
        for start, stop in pairwise(recording.cuts)
    ]


class Recording:
    """Is scanned once, keeping only its length, its hash and where to cut it.

    Pieces are then read from one stream in order, which is exact where seeking is not.
    """

    def __init__(self, data: object, sample_rate: int, window_samples: int) -> None:
        if isinstance(data, MediaFile):
            self._open: Callable[[], Chunks] = lambda: _file_chunks(data, sample_rate)
            self._identify = data.digest
        else:
            samples, rate = _samples(data, sample_rate)
            self._open = lambda: _array_chunks(samples, rate, sample_rate)
            self._identify = lambda: array_digest(samples) + str(rate).encode()
        self.cuts = _find_cuts(self._open(), sample_rate, window_samples)
        self._digest = b""
        self._lock = threading.Lock()
        self._reader: _Reader | None = None

    def digest(self) -> bytes:
        self._digest = self._digest or self._identify()
        return self._digest

    def read(self, start: int, count: int) -> Floats:
        with self._lock:
            reader, self._reader = self._reader, None
            if reader is None or reader.position > start:
                reader = _Reader(self._open())
            while reader.position < start:
                if not len(reader.take(min(start - reader.position, count))):
                    break
            samples = reader.take(count)
            if len(samples) != count:
                raise damaged("it became shorter while it was queued")
            if reader.position < self.cuts[-1]:
                self._reader = reader
            return samples


@dataclass
class Piece:
    recording: Recording
    start: int
    header: Header

    def digest(self) -> bytes:
        return hashlib.sha256(self.recording.digest() + str(self.start).encode()).digest()

    def decode_bytes(self, layout: Layout) -> int:
        return audio_bytes(self.header)

    def decode(self, layout: Layout) -> Array:
        return self.recording.read(self.start, self.header.num_samples)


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


def _find_cuts(chunks: Chunks, sample_rate: int, window: int) -> list[int]:
    """Where pieces start and end. Cutting in a pause keeps words whole."""
    reader = _Reader(chunks)
    stretch = max(1, window // 6 // _CUT_CANDIDATES)
    first = window - stretch * _CUT_CANDIDATES
    cuts = [0]
    ahead = reader.take(window + 1)
    while len(ahead) > window:
        energies = np.square(ahead[first:window]).reshape(-1, stretch).sum(axis=1)
        cut = first + int(energies.argmin()) * stretch + stretch // 2
        cuts.append(cuts[-1] + cut)
        check_seconds("audio", cuts[-1] / sample_rate)
        ahead = np.concatenate((ahead[cut:], reader.take(cut)))
    if not len(ahead):
        raise RequestError("it holds no samples.")
    return [*cuts, cuts[-1] + len(ahead)]


def _file_chunks(source: MediaFile, sample_rate: int) -> Chunks:
    with open_container(source, "audio") as container:
        if not container.streams.audio:
            raise RequestError("it holds no audio stream.")
        stream = container.streams.audio[0]
        if stream.codec_context is None:
            raise RequestError("its audio codec is not supported. Convert it to WAV or FLAC.")
        stream.codec_context.thread_count = 1
        stated = (container.duration or 0) / av.time_base
        check_seconds("audio", stated)
        count = 0
        for chunk in _resample(container.decode(stream), sample_rate):
            count += len(chunk)
            yield chunk
        # Of the formats whose size cannot be checked, only FLAC states its length exactly.
        if container.format.name == "flac" and count / sample_rate < stated - 0.01:
            raise damaged(f"it ends after {count / sample_rate:.1f} of {stated:.1f} seconds")


def _array_chunks(samples: Array, rate: int, sample_rate: int) -> Chunks:
    kind, bits = samples.dtype.kind, 8 * samples.itemsize
    scale = np.float32(1 if kind == "f" else 2.0 ** (1 - bits))

    def frames() -> Iterator[av.AudioFrame]:
        for start in range(0, len(samples), _CHUNK_SAMPLES):
            chunk = samples[start : start + _CHUNK_SAMPLES].astype(np.float32).mean(axis=1)
            mono = chunk * scale - np.float32(kind == "u")
            frame = av.AudioFrame.from_ndarray(mono[None], format="flt", layout="mono")
            frame.sample_rate = rate
            yield frame

    yield from _resample(frames(), sample_rate)


def _resample(frames: Iterable[av.AudioFrame], sample_rate: int) -> Iterator[Floats]:
    """Channels are averaged here, because FFmpeg's own mix of floats raises the level."""
    resampler, form = None, None
    for frame in frames:
        # Files that were joined end to end change their form on the way.
        if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
            _check_rate(frame.sample_rate)
            yield from _mono(resampler.resample(None) if resampler else [])
            resampler = av.AudioResampler("flt", rate=sample_rate)
        assert resampler is not None
        frame.pts = None
        yield from _mono(resampler.resample(frame))
    yield from _mono(resampler.resample(None) if resampler else [])


def _mono(frames: Iterable[av.AudioFrame]) -> Iterator[Floats]:
    for frame in frames:
        mono = frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1, dtype=np.float32)
        if not np.isfinite(mono).all():
            raise RequestError("its samples hold NaN or infinity.")
        yield mono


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
