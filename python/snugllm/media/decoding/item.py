"""What the engine needs of an image, a clip or a piece of audio, whatever form it came in."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import numpy as np

from snugllm.arrays import Array
from snugllm.errors import RequestError
from snugllm.media.processors.interface import Header, Layout

if TYPE_CHECKING:
    from PIL.Image import Image

_HASH_STEP_BYTES = 1 << 20


class Item(Protocol):
    """An item whose header has been read and checked. Its errors start with "it"."""

    header: Header

    def digest(self) -> bytes:
        """A hash of everything that `decode` depends on."""

    def decode_bytes(self, layout: Layout) -> int:
        """The most memory that `decode` takes."""

    def decode(self, layout: Layout) -> Iterator[Image] | Array:
        """What `Processor.preprocess` takes."""


def as_array(data: object, expected: str) -> Array:
    """A numeric array from an array, a tensor or nested lists, without a copy where possible."""
    try:
        if hasattr(data, "detach"):
            data = data.detach().cpu()
        array = np.asarray(data)
    except (TypeError, ValueError, RuntimeError):
        array = np.empty(0, object)
    if array.dtype.kind not in "buif" or array.ndim == 0:
        raise RequestError(f"it is a {type(data).__name__}, and must be {expected}.")
    return array


def array_digest(array: Array) -> bytes:
    """Hashes a strided array too without copying all of it."""
    hasher = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    step = max(1, _HASH_STEP_BYTES * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array), step):
        hasher.update(np.ascontiguousarray(array[start : start + step]).data)
    return hasher.digest()
