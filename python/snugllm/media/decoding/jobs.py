"""What the decoder process does with a file."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugllm.arrays import Array
from snugllm.config.multimodal import Modality
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.item import Item
from snugllm.media.processors.interface import Header, Layout, Options, Processor

if TYPE_CHECKING:
    from snugllm.media.decoding.audio import Stream
    from snugllm.media.settings import ReadOptions

streams: dict[int, Stream] = {}
"""Recordings that are part read, the longest unused first. Dropping one costs only time."""


def load_libraries(modality: Modality) -> None:
    import_module(f"snugllm.media.decoding.{modality}")


def describe(
    source: MediaFile,
    modality: Modality,
    processor: Processor,
    options: Options,
    reading: ReadOptions,
    most_bytes: int,
) -> list[tuple[Header, int]]:
    """Each piece's header, and the memory that decoding it takes."""
    pieces: list[Any]
    if modality == "audio":
        from snugllm.media.decoding.audio import open_audio

        pieces = open_audio(source, processor.sample_rate, processor.window_samples)
    else:
        pieces = [_open(source, modality, reading, most_bytes)]
    return [
        (each.header, each.decode_bytes(processor.layout(each.header, options))) for each in pieces
    ]


def fill_pictures(
    source: MediaFile,
    payload: Array,
    modality: Modality,
    processor: Processor,
    layout: Layout,
    reading: ReadOptions,
) -> None:
    processor.preprocess(layout, _open(source, modality, reading).decode(layout), payload)


def fill_audio(
    source: MediaFile,
    payload: Array,
    processor: Processor,
    layout: Layout,
    recording: int,
    span: tuple[int, int],
) -> None:
    from snugllm.media.decoding.audio import Stream

    stream = streams.pop(recording, None) or Stream(source, processor.sample_rate)
    processor.preprocess(layout, stream.read(*span), payload)
    streams[recording] = stream


def _open(
    source: MediaFile, modality: Modality, reading: ReadOptions, most_bytes: int | None = None
) -> Item:
    if modality == "image":
        from snugllm.media.decoding.image import open_image

        return open_image(source, reading.background)
    from snugllm.media.decoding.video import VideoFile

    return VideoFile(source, reading.background, reading.max_frames, most_bytes)
