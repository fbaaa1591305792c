"""SmolVLM cuts a picture into tiles and adds the whole. SmolVLM2 takes a tile a frame of video."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugllm.arrays import Array
from snugllm.config.multimodal import Modality
from snugllm.config.section import Section
from snugllm.errors import RequestError
from snugllm.media.processors.interface import Header, Layout, Options
from snugllm.media.processors.pixels import LANCZOS, Pixels, Size
from snugllm.media.processors.settings import read_settings, whole_option
from snugllm.media.processors.tiles import TiledLayout, TileProcessor

if TYPE_CHECKING:
    from PIL.Image import Image

    from snugllm.config import ModelConfig

_FENCE = "<fake_token_around_image>"
_LONGEST_EDGE = 4096
_MOST_FRAMES = 999
_UNITS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


class Idefics3Processor(TileProcessor):
    max_items: ClassVar[Mapping[Modality, int | None]] = {"image": None}
    placeholders: ClassVar[Mapping[Modality, str]] = {"image": "<image>", "video": "<video>"}
    chat_placeholders = placeholders
    embedding_tokens: ClassVar[Mapping[Modality, str]] = {"image": "<image>", "video": "<image>"}

    def __init__(self, config: ModelConfig) -> None:
        hf, settings = Section(config.hf), read_settings(config, "image_processor")
        pixels = Pixels(LANCZOS).overridden_by(settings)
        super().__init__(hf.child("vision_config"), hf.count("scale_factor", 2), pixels)
        tile_size = settings.child("max_image_size")
        if tile_size.count("longest_edge", self.tile) != self.tile:
            raise tile_size.invalid("longest_edge", f"the vision tower's image_size ({self.tile})")
        self._edge = settings.child("size").count("longest_edge", 4 * self.tile)
        self._splits = settings.flag("do_image_splitting", True)
        self._tokens = "<image>" * self.tile_tokens
        self._whole = f"{_FENCE}<global-img>{self._tokens}{_FENCE}"

    def defaults(self, modality: Modality) -> dict[str, Any]:
        return {"size": {"longest_edge": self._edge}, "do_image_splitting": self._splits}

    def largest(self, modality: Modality, options: Options) -> Header:
        edge = whole_option(options["size"], "longest_edge", _LONGEST_EDGE)
        return Header(modality, edge, edge)

    def layout(self, header: Header, options: Options) -> Layout:
        size = _with_longest_edge(header, self.largest("image", options).width)
        columns, rows = grid = self._grid(size) if options["do_image_splitting"] else (1, 1)
        frame_size = (max(size[0], columns * self.tile), max(size[1], rows * self.tile))
        if grid == (1, 1):
            return self.tiled(self._whole, 1, frame_size, size)
        text = ""
        for row in range(1, rows + 1):
            marks = (f"{_FENCE}<row_{row}_col_{column + 1}>" for column in range(columns))
            text += "".join(mark + self._tokens for mark in marks) + "\n"
        return self.tiled(f"{text}\n{self._whole}", columns * rows + 1, frame_size, size, grid)

    def preprocess(self, layout: Layout, decoded: Iterator[Image] | Array, payload: Array) -> None:
        assert isinstance(layout, TiledLayout)
        for index, picture in enumerate(decoded):
            picture = self.pixels.resize(picture, layout.source_size)
            if layout.grid == (1, 1):
                payload[index] = self.as_tile(picture)
            else:
                picture = self.cut_tiles(picture, layout.grid, payload)
                payload[-1] = self.as_tile(picture)

    def _grid(self, size: Size) -> Size:
        """The long side is rounded up to whole tiles, and then the short side in proportion."""
        width, height = size
        along = -(-max(size) // self.tile)
        ratio = width / height
        short = int(along * self.tile / ratio if width >= height else along * self.tile * ratio)
        across = max(1, -(-short // self.tile))
        return (along, across) if width >= height else (across, along)


class SmolVLMProcessor(Idefics3Processor):
    max_items: ClassVar[Mapping[Modality, int | None]] = {"image": None, "video": None}
    # The published chat template leaves video parts out.
    chat_as_text: ClassVar[frozenset[Modality]] = frozenset({"video"})

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        settings = read_settings(config, "video_processor")
        sampling = settings.child("video_sampling")
        self._fps = sampling.number("fps", settings.number("fps", 1))
        self._max_frames = sampling.count("max_frames", settings.count("num_frames", 64))
        self._frame_edge = sampling.child("video_size").count("longest_edge", self.tile)

    def defaults(self, modality: Modality) -> dict[str, Any]:
        if modality != "video":
            return super().defaults(modality)
        return {"fps": self._fps, "max_frames": self._max_frames}

    def largest(self, modality: Modality, options: Options) -> Header:
        if modality != "video":
            return super().largest(modality, options)
        num_frames = whole_option(options, "max_frames", _MOST_FRAMES)
        return Header(modality, self._frame_edge, self._frame_edge, num_frames)

    def layout(self, header: Header, options: Options) -> Layout:
        if header.modality != "video":
            return super().layout(header, options)
        frames, fps = _sample(header, options), header.fps or options["fps"]
        duration = timedelta(seconds=int(min(header.num_frames / fps, 1e9)))
        text = (
            f"You are provided the following series of {_in_words(len(frames))} frames from a "
            f"{duration} [H:MM:SS] video.\n"
        )
        for frame in frames:
            minutes, seconds = divmod(int(min(frame / fps, 1e9)), 60)
            text += f"\nFrame from {minutes:02}:{seconds:02}:{self._whole}"
        size = _with_longest_edge(header, self._frame_edge)
        frame_size = (max(size[0], self.tile), max(size[1], self.tile))
        return self.tiled(text + "\n\n", len(frames), frame_size, size, frames=frames)


def _with_longest_edge(header: Header, edge: int) -> Size:
    """Keeps the proportions, with the short side rounded up to an even number."""
    ratio = header.width / header.height
    short = int(edge / ratio if ratio >= 1 else edge * ratio)
    short = max(1, short + short % 2)
    return (edge, short) if ratio >= 1 else (short, edge)


def _sample(header: Header, options: Options) -> tuple[int, ...]:
    """Evenly spread frames. A long clip loses its first and last second, as in training."""
    total, most = header.num_frames, whole_option(options, "max_frames", _MOST_FRAMES)
    if header.fps is None:
        if total > _MOST_FRAMES:
            problem = f"A video of {total} frames is past this model's limit of {_MOST_FRAMES}."
            raise RequestError(f"{problem} Send fewer frames.", "video")
        return tuple(range(total))
    seconds = total / header.fps
    first, last = 0, total - 1
    if seconds - 2 > most * options["fps"]:
        first, last = int(header.fps), min(int(total - header.fps), last)
    count = max(1, round(min(seconds * options["fps"], most)))
    return tuple(sorted(set(np.linspace(first, max(first, last), count, dtype=int).tolist())))


def _in_words(number: int) -> str:
    """1 to 999, in the British spelling that the model was trained on."""
    if number < 20:
        return _UNITS[number]
    if number < 100:
        return _TENS[number // 10 - 2] + (f"-{_UNITS[number % 10]}" if number % 10 else "")
    rest = f" and {_in_words(number % 100)}" if number % 100 else ""
    return f"{_UNITS[number // 100]} hundred{rest}"
