"""Mixes channels down, and measures where a piece of audio holds sound."""

from __future__ import annotations

import numpy as np

from snugllm.arrays import Floats
from snugllm.errors import RequestError
from snugllm.media.processors.interface import Sound

# Channels that correlate by more than this, either way, carry the same signal.
_ALIKE = 0.3
_STRETCHES_PER_SECOND = 10
# Sound stands this far above the piece's background, and at most this far below its loudest.
_ABOVE_BACKGROUND, _BELOW_LOUDEST = 2.0, 100.0


class Mixer:
    """Averages channels, after inverting any that opposes the loudest and so would cancel it.

    FFmpeg's own mix does neither, and raises the level of floats.
    """

    def __init__(self) -> None:
        self._signs = np.ones(0, np.float32)

    def mix(self, block: Floats) -> Floats:
        """From `[samples, channels]`. A channel keeps its sign until a block says otherwise."""
        if not np.isfinite(block).all():
            raise RequestError("its samples hold NaN or infinity.")
        if block.shape[1] == 1:
            return block[:, 0]
        if len(self._signs) != block.shape[1]:
            self._signs = np.ones(block.shape[1], np.float32)
        channels = np.ascontiguousarray(block.T)
        # Changes weigh speech above hum and offsets. A matrix product would start BLAS.
        changes = np.diff(channels).astype(np.float64)
        energies = np.einsum("ct,ct->c", changes, changes)
        loudest = int(energies.argmax())
        products = np.einsum("ct,t->c", changes, changes[loudest])
        alike = np.abs(products) > _ALIKE * np.sqrt(energies * energies[loudest])
        self._signs[alike] = self._signs[loudest] * np.sign(products[alike])
        mono: Floats = np.einsum("ct,c->t", channels, self._signs / len(channels))
        return mono


def measure_sound(samples: Floats, sample_rate: int) -> Sound:
    size = min(sample_rate // _STRETCHES_PER_SECOND, len(samples))
    stretches = samples[: len(samples) // size * size].reshape(-1, size)
    level = float(stretches.std(axis=1).max())
    # Changes weigh speech above rumble, whose level wanders.
    levels = np.diff(stretches, prepend=stretches[:, :1]).std(axis=1)
    background = np.sort(levels)[len(levels) // 10]
    least = max(_ABOVE_BACKGROUND * background, levels.max() / _BELOW_LOUDEST)
    sounding = np.flatnonzero(levels > least)
    if not len(sounding):
        return Sound(level)
    start, end, count = int(sounding[0]), int(sounding[-1]) + 1, len(sounding)
    return Sound(level, *(each * size / sample_rate for each in (start, end, count)))
