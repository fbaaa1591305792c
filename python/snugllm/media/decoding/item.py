"""An image, a clip or a piece of audio in any form, and the memory that decoding it takes."""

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

PHOTO_SIZE = (4096, 3072)
CLIP_SIZE = (1920, 1080)
"""The sources that are planned for when there is no size hint."""

PHOTO_BYTES_PER_PIXEL = 8
"""Pillow keeps 4 bytes a pixel, and turning or converting a picture makes a second copy."""
BUFFERED_BYTES_PER_PIXEL = {"WEBP": 16, "TIFF": 12, "AVIF": 16, "HEIF": 8}
"""These formats pass through whole-picture buffers of their own, and hold the file too."""
HINTED_BYTES_PER_PIXEL = 20

WORST_VIDEO_BITS_PER_PIXEL = 32

_DECODER_BYTES = 8 << 20
_REFERENCE_FRAMES = 18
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


def video_bytes(header: Header, bits_per_pixel: int = 12) -> int:
    """A codec's reference frames, and one frame on its way to upright RGB."""
    per_pixel = _REFERENCE_FRAMES * bits_per_pixel // 8 + 16
    return _DECODER_BYTES + per_pixel * header.width * header.height


def audio_bytes(header: Header) -> int:
    """The decoder, and a piece's samples while they are joined."""
    return _DECODER_BYTES + 8 * header.num_samples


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
