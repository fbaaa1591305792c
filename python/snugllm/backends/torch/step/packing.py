"""Carries all of a step's arrays to the device in one copy."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from snugllm.arrays import Array
from snugllm.backends.torch.devices import Device

# Each array starts on 16 bytes. Triton compiles a kernel anew for each pattern of alignment.
_ALIGNMENT = 4


class Packing:
    """Where named arrays lie in a run of 32-bit words. They become int32 or float32."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._places: dict[str, tuple[int, int, tuple[int, ...], bool]] = {}
        self.num_words = 0
        for name, array in arrays.items():
            start = self.num_words
            self._places[name] = (start, start + array.size, array.shape, array.dtype.kind == "f")
            self.num_words += -(-array.size // _ALIGNMENT) * _ALIGNMENT

    def end_of(self, name: str) -> int:
        return self._places[name][1]

    def upload(self, arrays: Mapping[str, Array], device: Device) -> Tensor:
        staging = device.staging(self.num_words)
        words = staging.numpy()
        for name, (start, stop, shape, is_float) in self._places.items():
            run = words[start:stop].view(np.float32) if is_float else words[start:stop]
            run.reshape(shape)[...] = arrays[name]
        return device.upload(staging)

    def views(self, words: Tensor, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        floats, found = words.view(torch.float32), {}
        for name in self._places if names is None else names:
            start, stop, shape, is_float = self._places[name]
            found[name] = (floats if is_float else words).narrow(0, start, stop - start).view(shape)
        return found


def upload(arrays: Mapping[str, Array], device: Device) -> dict[str, Tensor]:
    packing = Packing(arrays)
    return packing.views(packing.upload(arrays, device))
