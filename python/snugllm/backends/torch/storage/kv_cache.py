"""The paged KV cache's storage."""

import math
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snugllm.arrays import Array, Ints
from snugllm.backends.interface import BackendSettings
from snugllm.backends.torch.devices import Device, anonymous_pages
from snugllm.graph.footprint import KVType, kv_bytes_per_token
from snugllm.graph.model import KVGroup


@dataclass(frozen=True)
class KVLayer:
    group: KVGroup
    kv_type: KVType
    keys: Tensor
    """`[blocks, heads, block_size, head_size]`, contiguous within a block. fp8 is held as uint8."""
    vals: Tensor
    key_scales: Tensor | None = None
    """`[blocks, heads, block_size]` in float32, for int8."""
    val_scales: Tensor | None = None

    @property
    def scale_stride(self) -> int:
        return 0 if self.key_scales is None else self.key_scales.stride(0)


class KVCache:
    """One group's blocks, then a scratch block that takes the writes of padding rows.

    On a GPU each layer is contiguous, which keeps a kernel's reads within few pages. On a CPU each
    block is, so that a sequence commits only its own blocks' pages, and can give them back.
    """

    def __init__(
        self, group: KVGroup, num_blocks: int, settings: BackendSettings, device: Device
    ) -> None:
        self._device = device
        self._block_size = settings.block_size
        self._block_bytes = kv_bytes_per_token(group, settings.kv_type) * settings.block_size
        self._pages: list[mmap.mmap] = []
        self._resident = np.full(num_blocks + 1, device.where.type != "cpu")
        kv_type = settings.kv_type
        dtype = torch.uint8 if kv_type.startswith("fp8") else getattr(torch, kv_type)
        block = (group.num_kv_heads, settings.block_size)
        parts = [self._allocate(group, (*block, group.head_size), dtype)]
        if kv_type == "int8":
            parts.append(self._allocate(group, block, torch.float32))
        self.layers = [
            KVLayer(group, kv_type, *(half for part in parts for half in part.select(0, layer)))
            for layer in range(group.num_layers)
        ]

    @property
    def num_bytes(self) -> int:
        return int(self._resident.sum()) * self._block_bytes

    def note_written(self, slots: Ints) -> None:
        self._resident[slots // self._block_size] = True

    def release(self, blocks: Ints) -> None:
        """Gives a CPU's pages back. A GPU's cache is one allocation, and stays."""
        if not self._pages or sys.platform == "win32":
            return
        self._resident[blocks] = False
        for pages in self._pages:
            release_idle_pages(pages, self._resident)

    def _allocate(self, group: KVGroup, block: Sequence[int], dtype: torch.dtype) -> Tensor:
        """`[layers, keys or values, blocks, *block]`."""
        num_blocks = len(self._resident)
        if self._device.where.type != "cpu":
            return self._device.empty((group.num_layers, 2, num_blocks, *block), dtype).zero_()
        shape = (num_blocks, group.num_layers, 2, *block)
        self._pages.append(anonymous_pages(math.prod(shape) * dtype.itemsize))
        return torch.frombuffer(self._pages[-1], dtype=dtype).view(shape).movedim(0, 2)


def release_idle_pages(pages: mmap.mmap, resident: Array) -> None:
    """`pages` holds a unit for each flag. Whole runs go, since a page can straddle two units."""
    unit_bytes = len(pages) // len(resident)
    edges = np.flatnonzero(np.diff(resident, prepend=True, append=True))
    for first, stop in edges.reshape(-1, 2).tolist():
        start = -(-first * unit_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        end = stop * unit_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end:
            pages.madvise(mmap.MADV_DONTNEED, start, end - start)
