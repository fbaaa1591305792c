"""Tells the recurrent ops where each sequence's rows lie, and which state they start from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from snugllm.arrays import Array

NO_SLOT, ZERO_STATE = -1, -2


@dataclass(frozen=True)
class Recurrence:
    starts: Tensor
    """Each sequence's first row, and then the number of rows."""
    ages: Tensor
    """For each row: how many rows of its sequence come before it in this step."""
    sources: Tensor
    """For each row: the slot that its sequence starts from, which is negative for zeros."""
    writers: Tensor
    """The rows that write a slot."""
    writes: Tensor
    """As in the batch."""

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "Recurrence":
        names = Recurrence.__dataclass_fields__
        return Recurrence(*(tensors[f"recurrence.{name}"] for name in names))


def recurrence_arrays(reads: Array, writes: Array) -> dict[str, Array]:
    starts = np.append(np.flatnonzero(reads != NO_SLOT), len(reads))
    firsts = np.repeat(starts[:-1], np.diff(starts))
    return {
        "recurrence.starts": starts,
        "recurrence.ages": np.arange(len(reads)) - firsts,
        "recurrence.sources": reads[firsts],
        "recurrence.writers": np.flatnonzero(writes != NO_SLOT),
        "recurrence.writes": writes,
    }
