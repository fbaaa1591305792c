"""Resizing, normalising and cutting pictures into patches, as every image family does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from snugllm.arrays import Array, Floats, Ints
from snugllm.config.section import Section

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]
"""Width and height."""
Color = tuple[float, float, float]

# Pillow's numbers for its filters, which checkpoints store.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
_NUM_FILTERS = 6


@dataclass(frozen=True)
class Pixels:
    """How one model wants its pixels. Payloads stay 8-bit, and are normalised on use."""

    resample: int
    mean: Color = (0.5, 0.5, 0.5)
    deviation: Color = (0.5, 0.5, 0.5)
    rescale: float = 1 / 255

    def overridden_by(self, settings: Section) -> Pixels:
        if not settings.flag("do_resize", True):
            raise settings.invalid("do_resize", "true")
        resample = settings.count("resample", self.resample, least=0)
        if resample >= _NUM_FILTERS:
            raise settings.invalid("resample", f"one of Pillow's filters, below {_NUM_FILTERS}")
        rescales = settings.flag("do_rescale", True)
        rescale = settings.number("rescale_factor", self.rescale) if rescales else 1.0
        if not settings.flag("do_normalize", True):
            return Pixels(resample, (0, 0, 0), (1, 1, 1), rescale)
        deviation = _color(settings, "image_std", self.deviation)
        if 0 in deviation:
            raise settings.invalid("image_std", "above 0")
        return Pixels(resample, _color(settings, "image_mean", self.mean), deviation, rescale)

    def resize(self, picture: Image, size: Size) -> Image:
        return picture if picture.size == size else picture.resize(size, self.resample)

    def normalize(self, patches: Array, channel_axis: int) -> Floats:
        """One float32 row for each entry of the first axis of 8-bit `patches`."""
        shape = [3 if axis == channel_axis else 1 for axis in range(patches.ndim)]
        deviation = np.reshape(self.deviation, shape)
        rows = patches.astype(np.float32, order="C")
        rows *= (self.rescale / deviation).astype(np.float32)
        rows -= (np.reshape(self.mean, shape) / deviation).astype(np.float32)
        return rows.reshape(len(rows), -1)


def cut_patches(pixels: Array, patch: int) -> Array:
    """`[..., height, width, 3]` as `[..., patches, patch, patch, 3]`, in reading order."""
    *frames, height, width, _ = pixels.shape
    rows, columns = height // patch, width // patch
    grid = pixels[..., : rows * patch, : columns * patch, :]
    grid = grid.reshape(*frames, rows, patch, columns, patch, 3).swapaxes(-4, -3)
    return grid.reshape(*frames, rows * columns, patch, patch, 3)


def square_blocks(rows: int, columns: int, side: int) -> Ints:
    """The cells of each `side` x `side` block of a grid. Both are in reading order."""
    cells = np.arange(rows * columns, dtype=np.int32)
    blocks = cells.reshape(rows // side, side, columns // side, side).swapaxes(1, 2)
    return np.ascontiguousarray(blocks.reshape(-1, side * side))


def _color(settings: Section, key: str, default: Color) -> Color:
    try:
        red, green, blue = np.broadcast_to(np.array(settings.get(key, default), float), 3).tolist()
    except (TypeError, ValueError):
        raise settings.invalid(key, "one number or three") from None
    return red, green, blue
