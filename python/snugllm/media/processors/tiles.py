"""What the families whose encoder takes square tiles of one size have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from snugllm.arrays import Array
from snugllm.config.section import Section
from snugllm.media.processors.interface import Layout, Processor, Slice
from snugllm.media.processors.pixels import Pixels, Size, cut_patches, square_blocks

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class TiledLayout(Layout):
    grid: Size = (1, 1)
    """Columns and rows of tiles or crops, leaving out the view of the whole picture."""
    source_size: Size = (0, 0)
    """The size of the picture that the grid was chosen for."""


class TileProcessor(Processor):
    """The payload is `[tiles, height, width, 3]`, and each tile is one slice."""

    def __init__(self, vision: Section, merge: int, pixels: Pixels) -> None:
        """Each `merge` x `merge` block of patches becomes one embedding."""
        self.tile = vision.count("image_size")
        self.patch = vision.count("patch_size")
        self.side = self.tile // self.patch
        if merge < 1 or self.side < merge or self.side % merge:
            raise vision.invalid("image_size", f"a multiple of {merge} patches")
        self.merge = merge
        self.tile_tokens = (self.side // merge) ** 2
        self.pixels = pixels

    def tile_rows(self) -> dict[str, int]:
        return {"patches": self.side**2, "features": self.tile_tokens, "segments": 2}

    def tiled(
        self,
        text: str,
        num_tiles: int,
        frame_size: Size,
        source_size: Size,
        grid: Size = (1, 1),
        frames: tuple[int, ...] = (0,),
    ) -> TiledLayout:
        return TiledLayout(
            text=text,
            slices=(Slice("vision", self.tile_rows(), self.tile_tokens),) * num_tiles,
            payload_shape=(num_tiles, self.tile, self.tile, 3),
            frame_size=frame_size,
            frames=frames,
            grid=grid,
            source_size=source_size,
        )

    def as_tile(self, picture: Image) -> Array:
        return np.asarray(self.pixels.resize(picture, (self.tile, self.tile)))

    def cut_tiles(self, picture: Image, grid: Size, payload: Array) -> Image:
        """Stretches the picture over the grid, stores its tiles row by row, and returns it."""
        (columns, rows), tile = grid, self.tile
        picture = self.pixels.resize(picture, (columns * tile, rows * tile))
        for index in range(columns * rows):
            left, top = index % columns * tile, index // columns * tile
            payload[index] = np.asarray(picture.crop((left, top, left + tile, top + tile)))
        return picture

    def encoder_inputs(self, layout: Layout, payload: Array, index: int) -> dict[str, Array]:
        patches = cut_patches(payload[index], self.patch)
        return {
            "pixels": self.pixels.normalize(patches.transpose(0, 3, 1, 2), channel_axis=1),
            "positions": np.arange(len(patches), dtype=np.int32),
            "segments": np.array([0, len(patches)], np.int32),
            "blocks": square_blocks(self.side, self.side, self.merge),
        }
