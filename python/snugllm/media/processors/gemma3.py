"""Gemma 3 sees a picture squeezed into one tile, and with pan and scan, crops of it too."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from snugllm.arrays import Array
from snugllm.config.multimodal import Modality
from snugllm.config.section import Section
from snugllm.media.processors.interface import Header, Layout, Options
from snugllm.media.processors.pixels import BILINEAR, Pixels
from snugllm.media.processors.settings import bad_option, read_settings, whole_option
from snugllm.media.processors.tiles import TiledLayout, TileProcessor

if TYPE_CHECKING:
    from PIL.Image import Image

    from snugllm.config import ModelConfig

_MIN_SIZE = "pan_and_scan_min_crop_size"
_MAX_CROPS = "pan_and_scan_max_num_crops"
_MIN_RATIO = "pan_and_scan_min_ratio_to_activate"
_MOST_CROPS = 64
_MOST_CROP_SIZE = 1 << 14


class Gemma3Processor(TileProcessor):
    max_items: ClassVar[Mapping[Modality, int | None]] = {"image": None}
    placeholders: ClassVar[Mapping[Modality, str]] = {"image": "<start_of_image>"}
    chat_placeholders = placeholders
    embedding_tokens: ClassVar[Mapping[Modality, str]] = {"image": "<image_soft_token>"}
    bidirectional = True

    def __init__(self, config: ModelConfig) -> None:
        hf, settings = Section(config.hf), read_settings(config, "image_processor")
        vision = hf.child("vision_config")
        side = vision.count("image_size") // vision.count("patch_size")
        num_tokens = hf.count("mm_tokens_per_image", 256)
        pixels = Pixels(BILINEAR).overridden_by(settings)
        super().__init__(vision, side // math.isqrt(num_tokens), pixels)
        if self.tile_tokens != num_tokens:
            raise hf.invalid("mm_tokens_per_image", f"the square of a divisor of {side}")
        self._defaults = {
            "do_pan_and_scan": settings.flag("do_pan_and_scan"),
            _MIN_SIZE: settings.count(_MIN_SIZE, 256),
            _MAX_CROPS: settings.count(_MAX_CROPS, 4),
            _MIN_RATIO: settings.number(_MIN_RATIO, 1.2),
        }

    def defaults(self, modality: Modality) -> dict[str, Any]:
        return dict(self._defaults)

    def largest(self, modality: Modality, options: Options) -> Header:
        min_size, max_crops, min_ratio = _crop_limits(options)
        if not options["do_pan_and_scan"]:
            return Header(modality, self.tile, self.tile)
        height = max(min_size, self.tile)
        return Header(modality, height * max(max_crops, math.ceil(min_ratio)), height)

    def layout(self, header: Header, options: Options) -> Layout:
        size, count = (header.width, header.height), _count_crops(header, options)
        text = f"\n\n<start_of_image>{'<image_soft_token>' * self.tile_tokens}<end_of_image>\n\n"
        if not count:
            return self.tiled(text, 1, (self.tile, self.tile), size)
        crops = " ".join([text] * count)
        text = (
            f"Here is the original image {text} and here are some crops to help you see better "
            f"{crops}"
        )
        columns, rows = grid = (count, 1) if header.width >= header.height else (1, count)
        return self.tiled(text, 1 + count, (columns * self.tile, rows * self.tile), size, grid)

    def preprocess(self, layout: Layout, decoded: Iterator[Image] | Array, payload: Array) -> None:
        assert isinstance(layout, TiledLayout)
        picture, (columns, rows) = next(iter(decoded)), layout.grid
        payload[0] = self.as_tile(picture)
        for index in range(len(payload) - 1):
            left, right = _span(picture.width, columns, index % columns)
            top, bottom = _span(picture.height, rows, index // columns)
            payload[1 + index] = self.as_tile(picture.crop((left, top, right, bottom)))


def _crop_limits(options: Options) -> tuple[int, int, float]:
    if options[_MIN_RATIO] > _MOST_CROPS:
        raise bad_option(f"{_MIN_RATIO} must be at most {_MOST_CROPS}, not {options[_MIN_RATIO]}")
    min_size = whole_option(options, _MIN_SIZE, _MOST_CROP_SIZE)
    return min_size, whole_option(options, _MAX_CROPS, _MOST_CROPS), options[_MIN_RATIO]


def _count_crops(header: Header, options: Options) -> int:
    """Near-square crops along the long side, or none if they would be too small."""
    min_size, max_crops, min_ratio = _crop_limits(options)
    short, long = sorted((header.width, header.height))
    if not options["do_pan_and_scan"] or long / short < min_ratio:
        return 0
    count = min(max(2, min(long // min_size, int(long / short + 0.5))), max_crops)
    return count if min(short, -(-long // count)) >= min_size else 0


def _span(length: int, count: int, index: int) -> tuple[int, int]:
    """One of `count` equal runs, of which the last may be short but is never empty."""
    step = -(-length // count)
    return min(index * step, length - 1), min((index + 1) * step, length)
