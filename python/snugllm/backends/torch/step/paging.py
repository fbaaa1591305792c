"""Tells attention which rows belong to which sequence, and where each sequence's blocks are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from snugllm.arrays import Array
from snugllm.backends.interface import Batch

TILE_ROWS = 64
SHORT_ROWS = 8
"""A sequence with no more rows than this, as in speculation, attends a row at a time."""
TABLES = "paging.tables"


@dataclass(frozen=True)
class Paging:
    positions: Tensor
    last_visible: Tensor
    tiles: Tensor
    """`[tiles, 3]`: first row, row count and sequence, over the sequences that are not short."""
    decodes: Tensor
    """`[rows of short sequences, 2]`: the row and the sequence."""
    num_decodes: Tensor
    """How many of those are real."""
    table_starts: Tensor
    """`[groups, sequences]`: where each block table starts in `tables`."""
    tables: Tensor
    """Flat, so that a step copies only as much of it as its longest sequence needs."""

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "Paging":
        return Paging(*(tensors[f"paging.{name}"] for name in Paging.__dataclass_fields__))


def paging_arrays(
    batch: Batch, padding: Sequence[int], scratch_blocks: Sequence[int], widths: Sequence[int]
) -> dict[str, Array]:
    """The fields of `Paging`, with `TABLES` last. `widths` bounds each group's tables.

    `padding` has the lengths of further sequences, which lie at position 0 of the scratch block.
    """
    starts, num_padding = batch.query_starts, sum(padding)
    num_sequences = len(starts) - 1
    if padding:
        starts = np.concatenate((starts, starts[-1] + np.cumsum(padding, dtype=np.int32)))
    counts = starts[1:] - starts[:-1]
    owners = np.arange(len(counts)).repeat(counts)
    (single,) = (counts[owners] <= SHORT_ROWS).nonzero()
    tiles = [
        (row, min(TILE_ROWS, starts[sequence + 1] - row), sequence)
        for sequence in (counts > SHORT_ROWS).nonzero()[0]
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
        "paging.decodes": np.column_stack((single, owners[single])),
        "paging.num_decodes": np.array([len(single)]),
        "paging.table_starts": table_starts,
        TABLES: np.concatenate(pieces),
    }


def padded(array: Array, num_padding: int, fill: int = 0) -> Array:
    if not num_padding:
        return array
    return np.concatenate((array, np.full((num_padding, *array.shape[1:]), fill, array.dtype)))
