"""Seeded pictures, clips and sounds with detail everywhere, so that any misplacement shows."""

import numpy as np
from PIL import Image


def picture(width, height, seed=0):
    random = np.random.default_rng([width, height, seed])
    coarse = Image.fromarray(random.integers(0, 200, (7, 9, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + random.integers(0, 56, smooth.shape, np.uint8))


def clip(width, height, num_frames):
    return np.stack([np.asarray(picture(width, height, seed)) for seed in range(num_frames)])


def sound(num_samples):
    time = np.arange(num_samples) / 16_000
    noise = np.random.default_rng(num_samples).normal(0, 0.02, num_samples)
    return (0.4 * np.sin(2 * np.pi * (200 + 900 * time) * time) + noise).astype(np.float32)
