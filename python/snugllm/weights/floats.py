"""Converts among the float types. numpy has no bfloat16, so that one is held as uint16 bits."""

import numpy as np

from snugllm.arrays import Array, Floats
from snugllm.graph.weights import FloatType


def widen(values: Array) -> Floats:
    """As float32, which holds every 16-bit float exactly."""
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def convert(values: Array, target: FloatType) -> Array:
    """Rounds to nearest, ties to even. Raises FloatingPointError if float16 overflows."""
    if target == "bfloat16":
        return values if values.dtype == np.uint16 else _to_bfloat16(widen(values))
    if values.dtype == target:
        return values
    with np.errstate(over="raise", under="ignore"):
        return widen(values).astype(target, copy=False)


def _to_bfloat16(values: Floats) -> Array:
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    result = rounded.astype(np.uint16)
    # The carry would turn some NaNs into numbers.
    result[np.isnan(values)] = 0x7FC0
    return result
