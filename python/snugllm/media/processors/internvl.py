"""InternVL2 stretches a picture over the grid of tiles nearest its shape, and adds a thumbnail."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugllm.arrays import Array
from snugllm.config.multimodal import Modality
from snugllm.config.section import Section
from snugllm.media.processors.interface import Header, Layout, Options
from snugllm.media.processors.pixels import BICUBIC, Pixels, Size
from snugllm.media.processors.settings import bad_option, whole_option
from snugllm.media.processors.tiles import TiledLayout, TileProcessor

if TYPE_CHECKING:
    from PIL.Image import Image

    from snugllm.config import ModelConfig

_IMAGENET = Pixels(BICUBIC, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_MOST_TILES = 256


class InternVLProcessor(TileProcessor):
    max_items: ClassVar[Mapping[Modality, int | None]] = {"image": None}
    placeholders: ClassVar[Mapping[Modality, str]] = {"image": "<image>"}
    chat_placeholders: ClassVar[Mapping[Modality, str]] = {"image": "<image>\n"}
    embedding_tokens: ClassVar[Mapping[Modality, str]] = {"image": "<IMG_CONTEXT>"}

    def __init__(self, config: ModelConfig) -> None:
        hf = Section(config.hf)
        merge = round(1 / hf.number("downsample_ratio", 0.5))
        super().__init__(hf.child("vision_config"), merge, _IMAGENET)
        self._thumbnail = hf.flag("use_thumbnail")
        self._transposes: bool = hf.choice("ps_version", {"v1": True, "v2": False}, "v1")
        self._defaults = {
            "min_dynamic_patch": hf.count("min_dynamic_patch", 1),
            "max_dynamic_patch": hf.count("max_dynamic_patch", 12),
            "dynamic_image_size": hf.flag("dynamic_image_size"),
        }

    def defaults(self, modality: Modality) -> dict[str, Any]:
        return dict(self._defaults)

    def largest(self, modality: Modality, options: Options) -> Header:
        count = _tile_counts(options)[-1]
        rows = max(each for each in range(1, math.isqrt(count) + 1) if count % each == 0)
        return Header(modality, count // rows * self.tile, rows * self.tile)

    def layout(self, header: Header, options: Options) -> Layout:
        columns, rows = grid = self._grid(header, _tile_counts(options))
        count = columns * rows + (self._thumbnail and grid != (1, 1))
        text = f"<img>{'<IMG_CONTEXT>' * (count * self.tile_tokens)}</img>"
        frame_size = (columns * self.tile, rows * self.tile)
        return self.tiled(text, count, frame_size, (header.width, header.height), grid)

    def preprocess(self, layout: Layout, decoded: Iterator[Image] | Array, payload: Array) -> None:
        assert isinstance(layout, TiledLayout)
        picture = next(iter(decoded))
        self.cut_tiles(picture, layout.grid, payload)
        if len(payload) > math.prod(layout.grid):
            payload[-1] = self.as_tile(picture)

    def tile_rows(self) -> dict[str, int]:
        return {**super().tile_rows(), "patches": self.side**2 + 1, "tiles": 1}

    def encoder_inputs(self, layout: Layout, payload: Array, index: int) -> dict[str, Array]:
        """Row 0 is the class token's."""
        inputs, count = super().encoder_inputs(layout, payload, index), self.side**2 + 1
        blocks = inputs["blocks"] + 1
        if self._transposes:
            side = self.side // self.merge
            blocks = blocks.reshape(side, side, -1).swapaxes(0, 1).reshape(blocks.shape)
        return {
            "pixels": np.pad(inputs["pixels"], ((1, 0), (0, 0))),
            "positions": np.arange(count, dtype=np.int32),
            "segments": np.array([0, count], np.int32),
            "blocks": blocks,
            "class_ids": np.zeros(1, np.int32),
            "class_rows": np.zeros(1, np.int32),
        }

    def _grid(self, header: Header, counts: range) -> Size:
        """Of grids that are equally near, a larger wins if the picture fills over half of it."""
        best, least = (1, 1), math.inf
        for count in counts:
            fills = 2 * header.width * header.height > count * self.tile**2
            for columns in (each for each in range(1, count + 1) if count % each == 0):
                distance = abs(header.width / header.height - columns / (count // columns))
                if distance < least or (distance == least and fills):
                    best, least = (columns, count // columns), distance
        return best


def _tile_counts(options: Options) -> range:
    fewest = whole_option(options, "min_dynamic_patch", _MOST_TILES)
    most = whole_option(options, "max_dynamic_patch", _MOST_TILES)
    if fewest > most:
        raise bad_option(f"min_dynamic_patch ({fewest}) must not pass max_dynamic_patch ({most})")
    return range(fewest, most + 1) if options["dynamic_image_size"] else range(1, 2)
