"""Tells attention which rows belong to which sequence, and where each sequence's blocks are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from snugllm.arrays import Array
from snugllm.backends.interface import Batch

TILE_ROWS = 64
TABLES = "paging.tables"


@dataclass(frozen=True)
class Paging:
    positions: Tensor
    last_visible: Tensor
    tiles: Tensor
    """`[tiles, 3]`: first row, row count and sequence, over the sequences with several rows."""
    decodes: Tensor
    """`[sequences with one row, 2]`: the row and the sequence."""
    table_starts: Tensor
    """`[groups, sequences]`: where each block table starts in `tables`."""
    tables: Tensor
    """Flat, so that a step copies only as much of it as its longest sequence needs."""

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "Paging":
        return Paging(*(tensors[f"paging.{name}"] for name in Paging.__dataclass_fields__))


def paging_arrays(
    batch: Batch, num_padding: int, scratch_blocks: Sequence[int], widths: Sequence[int]
) -> dict[str, Array]:
    """The fields of `Paging`, with `TABLES` last. `widths` bounds each group's tables.

    Padding adds sequences of one token at position 0, which read only the scratch block.
    """
    starts = batch.query_starts
    num_sequences = len(starts) - 1
    if num_padding:
        starts = np.concatenate((starts, starts[-1] + 1 + np.arange(num_padding, dtype=np.int32)))
    counts = np.diff(starts)
    single = np.flatnonzero(counts == 1)
    tiles = [
        (row, min(TILE_ROWS, starts[sequence + 1] - row), sequence)
        for sequence in np.flatnonzero(counts > 1)
        for row in range(starts[sequence], starts[sequence + 1], TILE_ROWS)
    ]
    pieces: list[Array] = []
    table_starts = np.empty((len(widths), len(counts)), np.int32)
    end = 0
    for group, whole in enumerate(batch.block_tables):
        table = whole[:, : widths[group]]
        rows = np.minimum(np.arange(len(counts)), num_sequences)
        table_starts[group] = end + rows * table.shape[1]
        # As wide as the rest, because in a cross-attention group padding reads a whole table.
        pieces += [table.ravel(), np.full(table.shape[1], scratch_blocks[group], np.int32)]
        end += table.size + table.shape[1]
    return {
        "paging.positions": padded(batch.positions, num_padding),
        "paging.last_visible": padded(batch.last_visible, num_padding),
        "paging.tiles": np.array(tiles, np.int32).reshape(-1, 3),
        "paging.decodes": np.stack((starts[single], single), axis=1),
        "paging.table_starts": table_starts,
        TABLES: np.concatenate(pieces),
    }


def padded(array: Array, num_padding: int, fill: int = 0) -> Array:
    if not num_padding:
        return array
    return np.concatenate((array, np.full((num_padding, *array.shape[1:]), fill, array.dtype)))
