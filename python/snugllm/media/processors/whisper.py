"""Whisper hears one window of audio, as a spectrogram."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugllm.arrays import Array
from snugllm.config.multimodal import Modality
from snugllm.config.section import Section
from snugllm.media.processors.interface import Header, Layout, Options, Processor, Slice, Tokenize
from snugllm.media.processors.mel import MelSpectrogram
from snugllm.media.processors.settings import read_settings

if TYPE_CHECKING:
    from PIL.Image import Image

    from snugllm.config import ModelConfig


class WhisperProcessor(Processor):
    max_items: ClassVar[Mapping[Modality, int | None]] = {"audio": 1}
    chat_placeholders: ClassVar[Mapping[Modality, str]] = {"audio": ""}

    def __init__(self, config: ModelConfig) -> None:
        hf, settings = Section(config.hf), read_settings(config, "feature_extractor")
        self.sample_rate = settings.count("sampling_rate", 16_000)
        hop = settings.count("hop_length", 160)
        # The encoder's second convolution halves the frames.
        self.window_samples = 2 * hf.count("max_source_positions", 1500) * hop
        self._mel = MelSpectrogram(
            self.sample_rate,
            self.window_samples,
            settings.count("n_fft", 400),
            hop,
            hf.count("num_mel_bins", 80),
        )

    def defaults(self, modality: Modality) -> dict[str, Any]:
        return {}

    def largest(self, modality: Modality, options: Options) -> Header:
        return Header(modality, num_samples=self.window_samples)

    def layout(self, header: Header, options: Options) -> Layout:
        frames = self._mel.window_frames
        return Layout(
            text="",
            slices=(Slice("audio", {"frames": frames, "patches": frames // 2, "segments": 2}, 0),),
            payload_shape=(self._mel.count_frames(header.num_samples), self._mel.num_bins),
            payload_type="float32",
        )

    def preprocess(self, layout: Layout, decoded: Iterator[Image] | Array, payload: Array) -> None:
        assert isinstance(decoded, np.ndarray)
        self._mel.fill(decoded, payload)

    def encoder_inputs(self, layout: Layout, payload: Array, index: int) -> dict[str, Array]:
        frames = self._mel.window_frames
        mel = np.pad(payload, ((0, frames - len(payload)), (0, 0)), "edge")
        mel = np.pad(mel, ((1, 1), (0, 0)))
        positions = np.arange(frames // 2, dtype=np.int32)
        return {
            "mel": np.stack((mel[:-2], mel[1:-1], mel[2:]), axis=2).reshape(frames, -1),
            "taps": 2 * positions[:, None] + np.array([-1, 0, 1], np.int32),
            "positions": positions,
            "segments": np.array([0, len(positions)], np.int32),
        }

    def build_prompt(
        self, prompt: str | Sequence[int], layouts: Sequence[Layout], tokenize: Tokenize
    ) -> list[int]:
        """`speech.Prompter` has made it."""
        assert not isinstance(prompt, str)
        return list(prompt)
