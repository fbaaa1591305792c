"""The native backend's collectives, over Gloo's point-to-point messages.

Gloo's own all-reduce adds in an order that depends on where a value lies in the tensor, so a
row's result would depend on its batch. Here every sum is taken in the order of the ranks.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import distributed

from snugllm.arrays import Floats

# Values in flight at a time, over all peers. This bounds the memory that a collective takes.
_PIECE_VALUES = 1 << 18
# Below this, one round of whole copies is quicker than two rounds of shares.
_SHARED_VALUES = 1 << 14


class GlooCollectives:
    """Implements `Collectives` on torch's default process group."""

    def __init__(self, on_entry: Callable[[], None]) -> None:
        self._on_entry = on_entry
        self._group = distributed.group.WORLD
        self._rank, self._size = distributed.get_rank(), distributed.get_world_size()
        self._peers = [rank for rank in range(self._size) if rank != self._rank]

    def all_reduce(self, x: Floats) -> Floats:
        self._on_entry()
        flat = x.reshape(-1)
        for start in range(0, len(flat), _PIECE_VALUES):
            piece = flat[start : start + _PIECE_VALUES]
            if self._size == 2 or len(piece) < _SHARED_VALUES:
                self._sum([piece] * self._size)
            else:
                shares = np.array_split(piece, self._size)
                self._sum(shares)
                self._swap([shares[self._rank]] * self._size, shares)
        return flat.reshape(x.shape)

    def all_gather(self, x: Floats, widths: Sequence[int]) -> Floats:
        self._on_entry()
        whole = np.empty((len(x), sum(widths)), np.float32)
        step = max(_PIECE_VALUES // sum(widths), 1)
        for start in range(0, len(x), step):
            own = np.ascontiguousarray(x[start : start + step])
            parts = [np.empty((len(own), width), np.float32) for width in widths]
            parts[self._rank] = own
            self._swap([own] * self._size, parts)
            np.concatenate(parts, axis=1, out=whole[start : start + step])
        return whole

    def _sum(self, shares: Sequence[Floats]) -> None:
        """Sends each rank its share, and replaces our own by the sum of everyone's."""
        own = shares[self._rank]
        terms = [own if rank == self._rank else np.empty_like(own) for rank in range(self._size)]
        self._swap(shares, terms)
        total = terms[0]
        for term in terms[1:-1]:
            total += term
        np.add(total, terms[-1], out=own)

    def _swap(self, sent: Sequence[Floats], received: Sequence[Floats]) -> None:
        """Both are indexed by peer."""
        group = self._group
        assert group is not None
        works = [group.recv([torch.from_numpy(received[peer])], peer, 0) for peer in self._peers]
        works += [group.send([torch.from_numpy(sent[peer])], peer, 0) for peer in self._peers]
        for work in works:
            work.wait()
