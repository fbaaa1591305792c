"""Qwen3-VL and Qwen3.5: as Qwen2.5-VL, with no windows, and each frame pair after its time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugllm.arrays import Array, Ints
from snugllm.config.multimodal import Modality
from snugllm.config.section import Section
from snugllm.media.processors.interface import Header, Layout, Options
from snugllm.media.processors.pixels import BICUBIC, Pixels, Size, square_blocks
from snugllm.media.processors.qwen2_5_vl import (
    FEWEST_FRAMES,
    MOST_FRAMES,
    MOST_PIXELS,
    QwenProcessor,
)
from snugllm.media.processors.settings import bad_option, read_settings, whole_option

if TYPE_CHECKING:
    from snugllm.config import ModelConfig

_MOST_FRAME_CELLS = 768
_MOST_CLIP_PIXELS = (1 << 31) - 1


class Qwen3Processor(QwenProcessor):
    """For a video, `size` bounds the area of all frames together, and `max_pixels` that of one."""

    placeholders: ClassVar[Mapping[Modality, str]] = {
        "image": QwenProcessor.placeholders["image"],
        "video": QwenProcessor.chat_placeholders["video"],
    }
    usual_pixels = Pixels(BICUBIC)
    # One window holds any picture.
    usual_vision: ClassVar[Mapping[str, int]] = {
        "patch_size": 16,
        "hidden_size": 1152,
        "window_size": 1 << 30,
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        vision = Section(config.hf).child("vision_config")
        self._table_side = math.isqrt(vision.count("num_position_embeddings", 2304))
        size = read_settings(config, "video_processor").child("size")
        self._clip_size = {
            "shortest_edge": size.count("shortest_edge", 128 * self._cell**2),
            "longest_edge": size.count("longest_edge", _MOST_FRAME_CELLS * self._cell**2),
        }

    def defaults(self, modality: Modality) -> dict[str, Any]:
        usual = super().defaults(modality)
        return usual | {"size": dict(self._clip_size)} if modality == "video" else usual

    def largest(self, modality: Modality, options: Options) -> Header:
        if modality != "video":
            return super().largest(modality, options)
        # As many frames as still leaves each its largest area.
        most = int(self._frame_areas(options, self._depth)[1])
        count = max(options["size"]["longest_edge"] // most // self._depth, 1) * self._depth
        count = min(count, whole_option(options, "max_frames", MOST_FRAMES))
        return Header(modality, *self._fullest(most), count)

    def layout(self, header: Header, options: Options) -> Layout:
        layout = super().layout(header, options)
        if header.modality != "video":
            return layout
        frames, fps = layout.frames, header.fps or options["fps"]
        pads = self.embedding_tokens["video"] * layout.slices[0].num_embeddings
        text = ""
        for start in range(0, len(frames), self._depth):
            run = frames[start : start + self._depth]
            seconds = (run[0] / fps + run[-1] / fps) / 2
            text += f"<{seconds:.1f} seconds><|vision_start|>{pads}<|vision_end|>"
        return replace(layout, text=text)

    def encoder_inputs(self, layout: Layout, payload: Array, index: int) -> dict[str, Array]:
        """Adds each patch's place in the learned grid, stretched from corner to corner."""
        inputs = super().encoder_inputs(layout, payload, index)
        del inputs["windows"]
        columns, rows = (side // self._patch for side in layout.frame_size)
        row, column = np.divmod(square_blocks(rows, columns, self._merge).ravel(), columns)
        corners = [
            (y * self._table_side + x, down * across)
            for y, down in self._neighbours(row, rows)
            for x, across in self._neighbours(column, columns)
        ]
        inputs |= {f"corner.{number}": ids for number, (ids, _) in enumerate(corners)}
        return inputs | {"shares": np.stack([share for _, share in corners], 1, dtype=np.float32)}

    def _neighbours(self, places: Ints, length: int) -> list[tuple[Array, Array]]:
        """The grid's lines on each side of each place, with their shares."""
        last = self._table_side - 1
        before, past = np.divmod(places * last / max(length - 1, 1), 1)
        lines = before.astype(np.int32)
        return [(lines, 1 - past), (np.minimum(lines + 1, last), past)]

    def _cells(self, header: Header, options: Options, num_frames: int) -> Size:
        if header.modality != "video":
            return super()._cells(header, options, num_frames)
        if (scale := self._cell / min(header.width, header.height)) > 1:
            width, height = int(header.width * scale), int(header.height * scale)
            header = replace(header, width=width, height=height)
        return self._grid(header, *self._frame_areas(options, num_frames))

    def _frame_areas(self, options: Options, num_frames: int) -> tuple[float, float]:
        """A bound on a frame that the user gave moves the others out of its way."""
        cell_area, padded = self._cell**2, -(-num_frames // self._depth) * self._depth
        least, most = (
            whole_option(options["size"], key, _MOST_CLIP_PIXELS) / padded
            for key in ("shortest_edge", "longest_edge")
        )
        if options["max_pixels"] is None:
            most = min(most, _MOST_FRAME_CELLS * cell_area)
        else:
            most = min(most, whole_option(options, "max_pixels", MOST_PIXELS, cell_area))
        if options["min_pixels"] is not None:
            least = whole_option(options, "min_pixels", MOST_PIXELS)
            if least > (options["max_pixels"] or least):
                raise bad_option(f"min_pixels ({least}) must not pass max_pixels")
            most = max(most, least)
        return min(least, most), max(most, cell_area)

    def _sample(self, header: Header, options: Options) -> tuple[tuple[int, ...], float]:
        total, most = header.num_frames, whole_option(options, "max_frames", MOST_FRAMES)
        if header.fps is None:
            return tuple(range(total)), options["fps"]
        count = int(min(max(total / header.fps * options["fps"], FEWEST_FRAMES), most, total))
        return tuple(np.linspace(0, total - 1, count).round().astype(int).tolist()), header.fps

    def _positions(self, steps: int, rows: int, columns: int, fps: float) -> Ints:
        """Of one frame pair: its time is in the text before it."""
        return np.indices((1, rows, columns), np.int32).reshape(3, -1).T
