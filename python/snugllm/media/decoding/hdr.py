"""Maps HDR video, which phones record by default, to sRGB. The curves are ITU-R BT.2100's."""

from functools import cache

import numpy as np
from PIL import ImageFilter

from snugllm.arrays import Array

PQ, HLG = 16, 18
"""The numbers by which a stream names these transfer functions."""

_GRID = 52
_WHITE_NITS = 203
# Light is kept as it is up to this share of white, and compressed above.
_KNEE = 0.7
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_SRGB_PRIMARIES = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


@cache
def tone_map(transfer: int) -> ImageFilter.Color3DLUT:
    # Red changes fastest in Pillow's tables.
    signal = np.indices((_GRID,) * 3, np.float32).reshape(3, -1).T[:, ::-1] / (_GRID - 1)
    nits = _pq_nits(signal) if transfer == PQ else _hlg_nits(signal)
    light = (nits @ _TO_SRGB_PRIMARIES.T).clip(0) / _WHITE_NITS
    light = np.minimum(light, _KNEE + (1 - _KNEE) * np.tanh((light - _KNEE) / (1 - _KNEE)))
    srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_GRID, srgb.astype(np.float32).ravel())


def _pq_nits(signal: Array) -> Array:
    power = signal ** (32 / 2523)
    linear = (power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)
    nits: Array = 10_000 * linear ** (8192 / 1305)
    return nits


def _hlg_nits(signal: Array) -> Array:
    """On the reference display of 1,000 nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    nits: Array = 1000 * scene * (scene @ _LUMINANCE)[:, None] ** 0.2
    return nits
