"""The storage of recurrent state."""

import mmap
import sys

import numpy as np
import torch

from snugllm.arrays import Ints
from snugllm.backends.torch.devices import Device, anonymous_pages
from snugllm.backends.torch.storage.kv_cache import release_idle_pages


class StateSlots:
    """The slots, then a scratch slot that takes the writes of padding rows."""

    def __init__(self, num_slots: int, slot_floats: int, device: Device) -> None:
        shape = (num_slots + 1, slot_floats)
        self._pages: mmap.mmap | None = None
        self._resident = np.full(num_slots + 1, device.where.type != "cpu")
        if device.where.type == "cpu" and slot_floats:
            self._pages = anonymous_pages(4 * shape[0] * shape[1])
            self.floats = torch.frombuffer(self._pages, dtype=torch.float32).view(shape)
        else:
            self.floats = device.empty(shape, torch.float32)

    @property
    def num_bytes(self) -> int:
        return 4 * int(self._resident.sum()) * self.floats.shape[1]

    def part(self, offset: int, *shape: int) -> torch.Tensor:
        """One op's state, as `[slots, *shape]`."""
        return torch.unflatten(self.floats.narrow(1, offset, int(np.prod(shape))), 1, shape)

    def note_written(self, writes: Ints) -> None:
        self._resident[writes[writes >= 0]] = True

    def release(self, slots: Ints) -> None:
        """Gives a CPU's pages back."""
        if self._pages and sys.platform != "win32":
            self._resident[slots] = False
            release_idle_pages(self._pages, self._resident)
