"""Adapters' factors, at fixed addresses so that captured graphs see each one that is loaded."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from snugllm.backends.torch.devices import Device
from snugllm.graph.adapters import AdapterRoom, Factors, LowRank
from snugllm.graph.program import Program


class Adapters:
    """A row goes down through every slot, and keeps only its own. No shape depends on the batch."""

    def __init__(
        self, room: AdapterRoom, decoder: Program, device: Device, dtype: torch.dtype
    ) -> None:
        self._slots = torch.arange(1, room.num_slots + 1, device=device.where).view(1, 1, -1, 1)
        self._downs: dict[int, Tensor] = {}
        """By the `id` of an op: `[sites, slots, rank, inputs]`."""
        self._sites: dict[int, tuple[Tensor, Tensor]] = {}
        """Each site's part of that, and its `[outputs, slots, rank]`."""
        self.num_bytes = 0
        narrow = (room.num_slots, room.max_rank)
        for op in (each for each in decoder.ops if isinstance(each, LowRank)):
            downs = device.empty((len(op.sites), *narrow, op.x.width), dtype).zero_()
            self._downs[id(op)] = downs
            for down, (site, width) in zip(downs, op.sites, strict=True):
                self._sites[site] = down, device.empty((width, *narrow), dtype).zero_()
                self.num_bytes += sum(each.nbytes for each in self._sites[site])

    def load(self, slot: int, factors: Iterable[Factors]) -> None:
        for down, up in self._sites.values():
            down[slot - 1].zero_()
            up[:, slot - 1].zero_()
        for site, given_down, given_up, scale in factors:
            (down, up), rank = self._sites[site], len(given_down)
            down[slot - 1, :rank].copy_(torch.from_numpy(given_down))
            up[:, slot - 1, :rank].copy_(torch.from_numpy(given_up * scale))

    def add(self, op: LowRank, x: Tensor, slots: Tensor, total: Tensor) -> None:
        downs = self._downs[id(op)]
        narrow = functional.linear(x, downs.flatten(0, 2)).view(len(x), *downs.shape[:3])
        narrow = narrow.masked_fill_(slots.view(-1, 1, 1, 1) != self._slots, 0).flatten(2)
        start = 0
        for index, (site, width) in enumerate(op.sites):
            up = self._sites[site][1].flatten(1)
            total.narrow(1, start, width).add_(functional.linear(narrow.select(1, index), up))
            start += width
