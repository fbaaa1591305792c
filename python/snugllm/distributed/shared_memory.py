"""Small collectives among ranks on one Linux machine, through memory that has no name to leak.

A decode step has two for each layer, and Gloo puts a rank to sleep in every one. Here a rank writes
its operand to its own slot, and sends each peer a byte through a pipe, which also orders the writes
on any CPU. Rounds alternate between two slots: no rank can be two rounds ahead of another.
"""

from __future__ import annotations

import mmap
import os
import select
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from snugllm.arrays import Floats
from snugllm.backends.interface import Collectives
from snugllm.distributed.messages import Job, Noticeboard

_SLOT_VALUES = 1 << 17
_SPIN_SECONDS = 0.01


def share_memory(
    job: Job, board: Noticeboard, large: Collectives, on_entry: Callable[[], None], stack: ExitStack
) -> Collectives:
    """`large` alone, unless every rank can open the others' memory. `stack` gets what is opened."""
    if sys.platform != "linux" or not job.shares_memory:
        return large

    def own(descriptor: int) -> int:
        stack.callback(os.close, descriptor)
        return descriptor

    ranks = range(job.args.tensor_parallel_size)
    memory = own(os.memfd_create("snugllm-collectives"))
    os.ftruncate(memory, 2 * 4 * _SLOT_VALUES)
    inbox, bell = map(own, os.pipe())
    os.set_blocking(inbox, False)
    folder = f"/proc/{os.getpid()}/fd"
    board.post(f"memory {job.rank}", f"{folder}/{memory} {folder}/{bell}".encode())
    slots, bells = [], []
    try:
        for rank in ranks:
            memory_path, bell_path = board.read(f"memory {rank}").split()
            pages = mmap.mmap(own(os.open(memory_path, os.O_RDWR)), 0)
            slots.append(np.frombuffer(pages, np.float32).reshape(2, _SLOT_VALUES))
            if rank != job.rank:
                bells.append(own(os.open(bell_path, os.O_WRONLY)))
    except OSError:  # Some sandboxes hide other processes.
        slots = []
    board.post(f"sharing {job.rank}", b"yes" if slots else b"no")
    if any(board.read(f"sharing {rank}") != b"yes" for rank in ranks):
        return large
    return _SharedCollectives(job, slots, inbox, bells, large, on_entry)


class _SharedCollectives:
    """Sums are taken in the order of the ranks, as in `large`, so both give the same bits."""

    def __init__(
        self,
        job: Job,
        slots: Sequence[Floats],
        inbox: int,
        bells: Sequence[int],
        large: Collectives,
        on_entry: Callable[[], None],
    ) -> None:
        self._rank = job.rank
        self._spin_seconds = _SPIN_SECONDS if job.settings.spin else 0.0
        self._rounds = [[each[turn] for each in slots] for turn in (0, 1)]
        self._inbox = inbox
        self._bells = bells
        self._large = large
        self._on_entry = on_entry
        self._poll = select.poll()
        self._poll.register(inbox, select.POLLIN)

    def all_reduce(self, x: Floats) -> Floats:
        if x.size > _SLOT_VALUES:
            return self._large.all_reduce(x)
        first, second, *rest = (slot[: x.size] for slot in self._exchange(x))
        total = first + second
        for term in rest:
            total += term
        return total.reshape(x.shape)

    def all_gather(self, x: Floats, widths: Sequence[int]) -> Floats:
        rows = len(x)
        if rows * max(widths) > _SLOT_VALUES:
            return self._large.all_gather(x, widths)
        parts = zip(self._exchange(x), widths, strict=True)
        return np.concatenate([slot[: rows * n].reshape(rows, n) for slot, n in parts], axis=1)

    def _exchange(self, x: Floats) -> Sequence[Floats]:
        """Every rank's slot, once all have written theirs."""
        self._on_entry()
        self._rounds.reverse()
        slots = self._rounds[0]
        slots[self._rank][: x.size] = x.reshape(-1)
        for bell in self._bells:
            os.write(bell, b".")
        # A byte from the next round serves as well: its sender has seen this one complete.
        missing, sleep_at = len(self._bells), time.perf_counter() + self._spin_seconds
        while missing:
            if self._poll.poll(0 if time.perf_counter() < sleep_at else None):
                missing -= len(os.read(self._inbox, missing))
        return slots
