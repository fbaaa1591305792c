"""Whisper's log-mel spectrogram."""

from dataclasses import dataclass

import numpy as np

from snugllm.arrays import Array

# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and gains 27 for each factor of 6.4.
_KNEE_HZ, _KNEE_MELS = 1000.0, 15.0
_LOG_STEP = np.log(6.4) / 27
_TOP_HZ = 8000.0
_FRAMES_AT_ONCE = 256


@dataclass(frozen=True)
class MelSpectrogram:
    sample_rate: int
    window_samples: int
    """Shorter audio counts as padded with silence to this length."""
    frame_samples: int
    hop_samples: int
    num_bins: int

    @property
    def window_frames(self) -> int:
        return self.window_samples // self.hop_samples

    def count_frames(self, num_samples: int) -> int:
        """The frames that hold sound, and one silent frame, which stands for all the later ones."""
        sounding = (num_samples + self.frame_samples // 2) // self.hop_samples + 1
        return min(sounding + 1, self.window_frames)

    def fill(self, samples: Array, out: Array) -> None:
        """`out` is `[count_frames(len(samples)), num_bins]`."""
        size = self.frame_samples
        length = min(len(out) * self.hop_samples + size, self.window_samples)
        signal = np.pad(samples[:length], (0, max(0, length - len(samples))))
        signal = np.pad(signal, size // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(signal, size)[:: self.hop_samples]
        taper, filters = np.hanning(size + 1)[:-1], self._filters()
        for start in range(0, len(out), _FRAMES_AT_ONCE):
            part = slice(start, min(start + _FRAMES_AT_ONCE, len(out)))
            power = np.abs(np.fft.rfft(frames[part] * taper)) ** 2
            # A matrix product would start BLAS, with threads and buffers of its own.
            out[part] = np.log10(np.maximum(np.einsum("tf,bf->tb", power, filters), 1e-10))
        np.maximum(out, out.max() - 8, out=out)
        out += 4
        out /= 4

    def _filters(self) -> Array:
        """`[bins, frequencies]`: triangles of equal area, evenly spaced in mels."""
        top = _KNEE_MELS + np.log(_TOP_HZ / _KNEE_HZ) / _LOG_STEP
        mels = np.linspace(0, top, self.num_bins + 2)[:, None]
        above = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
        edges = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)
        low, peak, high = edges[:-2], edges[1:-1], edges[2:]
        hertz = np.fft.rfftfreq(self.frame_samples, 1 / self.sample_rate)
        triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
        filters: Array = np.maximum(triangles, 0) * 2 / (high - low)
        return filters
