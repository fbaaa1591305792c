"""Qwen2.5-VL keeps a picture's shape within a range of areas, and takes video in frame pairs."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugllm._native import rotary_table
from snugllm.arrays import Array, Floats, Ints
from snugllm.config.multimodal import Modality
from snugllm.config.section import Section
from snugllm.errors import RequestError
from snugllm.graph.model import Rotary
from snugllm.media.processors.interface import Header, Layout, Options, Processor, Slice
from snugllm.media.processors.pixels import BICUBIC, Pixels, Size, cut_patches, square_blocks
from snugllm.media.processors.settings import bad_option, read_settings, whole_option

if TYPE_CHECKING:
    from PIL.Image import Image

    from snugllm.config import ModelConfig

logger = logging.getLogger(__name__)

_CLIP = Pixels(BICUBIC, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
_DEFAULT_MAX_CELLS = 1280
MOST_PIXELS = 1 << 26
_MOST_ASPECT = 200
FEWEST_FRAMES = 4
MOST_FRAMES = 768
_LAST_POSITION = 1 << 30
# Several times any context of this family. It bounds the text and positions that a layout holds.
_MOST_TOKENS = 1 << 19


class QwenProcessor(Processor):
    """A cell is the square of patches that becomes one token. The payload is the resized frames."""

    max_items: ClassVar[Mapping[Modality, int | None]] = {"image": None, "video": None}
    placeholders: ClassVar[Mapping[Modality, str]] = {
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
    }
    chat_placeholders: ClassVar[Mapping[Modality, str]] = {
        modality: f"<|vision_start|>{pad}<|vision_end|>" for modality, pad in placeholders.items()
    }
    embedding_tokens = placeholders
    usual_pixels = _CLIP
    usual_vision: ClassVar[Mapping[str, int]] = {
        "patch_size": 14,
        "hidden_size": 1280,
        "window_size": 112,
    }
    """What a vision config may leave out."""

    def __init__(self, config: ModelConfig) -> None:
        vision = Section(config.hf).child("vision_config").with_defaults(self.usual_vision)
        self._patch = vision.count("patch_size")
        self._merge = vision.count("spatial_merge_size", 2)
        self._depth = vision.count("temporal_patch_size", 2)
        self._cell = self._patch * self._merge
        self._window = vision.count("window_size", least=self._cell) // self._cell
        self._head_size = vision.count("hidden_size") // vision.count("num_heads", 16)
        self._positions_per_second = vision.number("tokens_per_second", 4)
        image = read_settings(config, "image_processor")
        self._pixels = self.usual_pixels.overridden_by(image)
        self._usual_most = _DEFAULT_MAX_CELLS * self._cell**2
        self._areas: dict[Modality, tuple[int, int]] = {
            "image": _stored_areas(image, self._usual_most),
            "video": _stored_areas(read_settings(config, "video_processor"), self._usual_most),
        }

    def defaults(self, modality: Modality) -> dict[str, Any]:
        """`min_pixels` and `max_pixels` are other names for the areas in `size`, and win."""
        least, most = self._areas[modality]
        size = {"shortest_edge": least, "longest_edge": min(most, self._usual_most)}
        video = {"fps": 2.0, "max_frames": 32} if modality == "video" else {}
        return {"min_pixels": None, "max_pixels": None, "size": size, **video}

    def largest(self, modality: Modality, options: Options) -> Header:
        most = self._area_range(modality, options)[1]
        if options["max_pixels"] is None and most == self._usual_most < self._areas[modality][1]:
            _log_default_area(most, self._areas[modality][1])
        is_video = modality == "video"
        num_frames = whole_option(options, "max_frames", MOST_FRAMES) if is_video else 1
        return Header(modality, *self._fullest(most), num_frames)

    def layout(self, header: Header, options: Options) -> Layout:
        frames, fps = self._sample(header, options) if header.modality == "video" else ((0,), 1.0)
        columns, rows = self._cells(header, options, len(frames))
        steps, count = -(-len(frames) // self._depth), columns * rows
        if steps * count > _MOST_TOKENS:
            raise RequestError(
                f"This video would take {steps * count} tokens, past the limit of {_MOST_TOKENS}. "
                "Send fewer frames, or lower max_pixels or max_frames in mm_processor_kwargs.",
                header.modality,
            )
        num_windows = -(-columns // self._window) * -(-rows // self._window)
        num_rows = {
            "patches": count * self._merge**2,
            "features": count,
            "segments": 2,
            "windows": num_windows + 1,
        }
        return Layout(
            text=self.embedding_tokens[header.modality] * (steps * count),
            slices=(Slice("vision", num_rows, count),) * steps,
            payload_shape=(len(frames), rows * self._cell, columns * self._cell, 3),
            frame_size=(columns * self._cell, rows * self._cell),
            frames=frames,
            positions=self._positions(steps, rows, columns, fps),
        )

    def preprocess(self, layout: Layout, decoded: Iterator[Image] | Array, payload: Array) -> None:
        for index, picture in enumerate(decoded):
            payload[index] = np.asarray(self._pixels.resize(picture, layout.frame_size))

    def encoder_inputs(self, layout: Layout, payload: Array, index: int) -> dict[str, Array]:
        """Patches go window by window, and cell by cell within a window."""
        merge, window = self._merge, self._window
        columns, rows = (side // self._cell for side in layout.frame_size)
        row, column = np.divmod(np.arange(rows * columns), columns)
        window_of_cell = row // window * -(-columns // window) + column // window
        cell_order = np.argsort(window_of_cell, kind="stable")
        order = square_blocks(rows * merge, columns * merge, merge)[cell_order].ravel()
        # An image, or a last frame with no partner, is repeated in time.
        frames = np.minimum(np.arange(self._depth) + index * self._depth, len(payload) - 1)
        patches = cut_patches(payload[frames], self._patch)[:, order].transpose(1, 4, 0, 2, 3)
        window_ends = np.cumsum(np.bincount(window_of_cell)) * merge**2
        places = np.arange(len(order), dtype=np.int32).reshape(-1, merge**2)
        return {
            "pixels": self._pixels.normalize(patches, channel_axis=1),
            "rotary": self._rotation(np.stack(np.divmod(order, columns * merge), axis=1)),
            "segments": np.array([0, len(order)], np.int32),
            "windows": np.array([0, *window_ends], np.int32),
            "blocks": places[np.argsort(cell_order)],
        }

    def _fullest(self, most: int) -> Size:
        """The size of a picture that keeps as many cells as an area of `most` allows."""
        cell, num_cells = self._cell, most // self._cell**2
        sizes = []
        for rows in range(math.isqrt(num_cells), 0, -1):
            width = num_cells // rows * cell
            height = max(rows * cell, -(-width // _MOST_ASPECT))
            if round(height / cell) == rows:
                sizes.append((rows * width, width, height))
        return max(sizes, key=lambda size: size[0])[1:]

    def _cells(self, header: Header, options: Options, num_frames: int) -> Size:
        return self._grid(header, *self._area_range(header.modality, options))

    def _area_range(self, modality: Modality, options: Options) -> tuple[int, int]:
        """A bound that the user gave moves the other out of its way."""
        size, bounds = options["size"], []
        for name, key, least in (
            ("min_pixels", "shortest_edge", 1),
            ("max_pixels", "longest_edge", self._cell**2),
        ):
            holder, given = (size, key) if options[name] is None else (options, name)
            bounds.append(whole_option(holder, given, MOST_PIXELS, least))
        least, most = bounds
        usual_least, usual_most = self.defaults(modality)["size"].values()
        if least <= most or least == usual_least:
            return min(least, most), most
        if most == usual_most and options["max_pixels"] is None:
            return least, least
        raise bad_option(f"min_pixels ({least}) must not pass max_pixels ({most})")

    def _grid(self, header: Header, least: float, most: float) -> Size:
        """Columns and rows of cells, whose area never passes `most`."""
        sides, cell, area = (header.width, header.height), self._cell, header.width * header.height
        if max(sides) > _MOST_ASPECT * min(sides):
            raise RequestError(
                f"This {header.modality} is {header.width}x{header.height}, but the model takes "
                f"none with one side over {_MOST_ASPECT} times the other. Crop or pad it.",
                header.modality,
            )
        columns, rows = (round(side / cell) for side in sides)
        if columns * rows * cell**2 < least:
            columns, rows = (math.ceil(side * math.sqrt(least / area) / cell) for side in sides)
        if columns * rows * cell**2 > most:
            cells = (int(side / math.sqrt(area / most) / cell) for side in sides)
            columns, rows = (min(max(1, each), int(most // cell**2)) for each in cells)
        return columns, rows

    def _sample(self, header: Header, options: Options) -> tuple[tuple[int, ...], float]:
        """The frames to use, and their rate. `fps` describes frames that are already sampled."""
        total, most = header.num_frames, whole_option(options, "max_frames", MOST_FRAMES)
        if header.fps is None:
            return tuple(range(total)), options["fps"]
        count = int(min(max(total / header.fps * options["fps"], FEWEST_FRAMES), most, total))
        count = count - count % self._depth or count
        frames = tuple(index * total // count for index in range(count))
        return frames, count / total * header.fps

    def _positions(self, steps: int, rows: int, columns: int, fps: float) -> Ints:
        """Time, row and column of each token. Time counts seconds, not frames."""
        if steps * self._positions_per_second * self._depth > _LAST_POSITION * fps:
            raise bad_option(f"fps must be higher than {fps:g} for a video of this length")
        interval = np.float32(self._positions_per_second) * np.float32(self._depth / fps)
        times = (np.arange(steps, dtype=np.float32) * interval).astype(np.int32)
        positions = np.indices((steps, rows, columns), np.int32).reshape(3, -1).T.copy()
        positions[:, 0] = times[positions[:, 0]]
        return positions

    def _rotation(self, places: Ints) -> Floats:
        """Half of the frequencies follow a patch's row, and half its column."""
        count = self._head_size // 4
        frequencies = (10_000.0 ** -(np.arange(count) / count)).astype(np.float32)
        axes = np.repeat(np.arange(2, dtype=np.int32), count)
        return rotary_table(Rotary(np.tile(frequencies, 2), axes=axes), places.astype(np.int32))


def _stored_areas(settings: Section, usual_most: int) -> tuple[int, int]:
    size = settings.child("size")
    return (
        settings.count("min_pixels", size.count("shortest_edge", 56 * 56)),
        settings.count("max_pixels", size.count("longest_edge", usual_most)),
    )


@cache
def _log_default_area(used: int, stored: int) -> None:
    logger.info(
        "Pictures are scaled down to %d pixels, where the checkpoint allows %d. "
        'mm_processor_kwargs={"max_pixels": ...} changes that.',
        used,
        stored,
    )
