"""Each multimodal family's preprocessing. A family is imported only when it is used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from snugllm.media.processors.interface import Processor

if TYPE_CHECKING:
    from snugllm.config import ModelConfig

_FAMILIES = {
    "FuyuForCausalLM": ("fuyu", "FuyuProcessor"),
    "Gemma3ForConditionalGeneration": ("gemma3", "Gemma3Processor"),
    "Idefics3ForConditionalGeneration": ("smolvlm", "Idefics3Processor"),
    "InternVLChatModel": ("internvl", "InternVLProcessor"),
    "Qwen2_5_VLForConditionalGeneration": ("qwen2_5_vl", "QwenProcessor"),
    "Qwen3VLForConditionalGeneration": ("qwen3_vl", "Qwen3Processor"),
    "Qwen3VLMoeForConditionalGeneration": ("qwen3_vl", "Qwen3Processor"),
    "Qwen3_5ForConditionalGeneration": ("qwen3_vl", "Qwen3Processor"),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_vl", "Qwen3Processor"),
    "SmolVLMForConditionalGeneration": ("smolvlm", "SmolVLMProcessor"),
    "WhisperForConditionalGeneration": ("whisper", "WhisperProcessor"),
}


def load_processor(config: ModelConfig) -> Processor | None:
    """The model's processor, or None for a model that takes only text."""
    if config.architecture not in _FAMILIES:
        return None
    module, name = _FAMILIES[config.architecture]
    processor: Processor = getattr(import_module(f"{__name__}.{module}"), name)(config)
    return processor
