"""Whisper hears one window of audio, and its prompt says what to do with it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugllm.arrays import Array
from snugllm.config.multimodal import Modality
from snugllm.config.section import Section
from snugllm.errors import RequestError
from snugllm.media.processors.interface import Header, Layout, Options, Processor, Slice, Tokenize
from snugllm.media.processors.mel import MelSpectrogram
from snugllm.media.processors.settings import read_settings

if TYPE_CHECKING:
    from PIL.Image import Image

    from snugllm.config import ModelConfig

_START = "<|startoftranscript|>"
# The English-only models have one token fewer.
_MULTILINGUAL_VOCAB_SIZE = 51865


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
        generation = Section(config.generation, "generation_config.json")
        large = hf.count("vocab_size") >= _MULTILINGUAL_VOCAB_SIZE
        self._multilingual = generation.flag("is_multilingual", large)
        self._languages = [token.strip("<|>") for token in generation.child("lang_to_id").values]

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
        """Text that does not hold Whisper's start token is taken as what was said before."""
        if isinstance(prompt, str) and _START in prompt:
            return tokenize(prompt)
        if isinstance(prompt, str) or not len(prompt):
            return tokenize(
                self.transcription_prompt(None, prompt if isinstance(prompt, str) else "")
            )
        return list(prompt)

    def transcription_prompt(self, language: str | None, context: str | None) -> str:
        known = self._languages if self._multilingual and self._languages else ["en"]
        code = (language or "en").lower()
        if code not in known:
            raise RequestError(
                f"This model does not know the language {language!r:.40}. "
                f"Give one of: {', '.join(known)}.",
                "language",
            )
        # Every special token starts with "<|", and the context must stay text.
        said = (context or "").strip().replace("<|", "< |")
        before = f"<|startofprev|> {said}" if said else ""
        task = f"<|{code}|><|transcribe|>" if self._multilingual else ""
        return f"{before}{_START}{task}<|notimestamps|>"
