"""Turns a config.json into a traced model. No weights are read."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugllm.config.section import Section
from snugllm.errors import ConfigError, ModelError
from snugllm.graph.model import Model, Shard
from snugllm.layers.decoder import trace_model
from snugllm.layers.scope import Scope
from snugllm.models.family import Family, Variant

if TYPE_CHECKING:
    from snugllm.config import ModelConfig

__all__ = ["ARCHITECTURES", "build_model"]


def _find(function: str) -> Any:
    """`module.name`, in this package. A start imports only the family that it runs."""
    module, name = function.split(".")
    return getattr(import_module(f"{__name__}.{module}"), name)


def _traced_by(family: str) -> Family:
    return lambda root, variant: _find(family)(root, variant)


def _text_only(read_decoder: str) -> Family:
    return lambda root, variant: trace_model(root, _find(read_decoder)(variant.config))


ARCHITECTURES: dict[str, Family] = {
    "FuyuForCausalLM": _traced_by("fuyu.trace"),
    "Gemma3ForCausalLM": _traced_by("gemma3.trace_text"),
    "Gemma3ForConditionalGeneration": _traced_by("gemma3.trace"),
    "Gemma4ForCausalLM": _traced_by("gemma4.trace"),
    "Gemma4ForConditionalGeneration": _traced_by("gemma4.trace"),
    "Gemma4UnifiedForCausalLM": _traced_by("gemma4.trace"),
    "Gemma4UnifiedForConditionalGeneration": _traced_by("gemma4.trace"),
    "GptOssForCausalLM": _text_only("gpt_oss.gpt_oss"),
    "GraniteForCausalLM": _text_only("llama.granite"),
    "GraniteMoeForCausalLM": _traced_by("granite_moe.trace"),
    "Idefics3ForConditionalGeneration": _traced_by("smolvlm.trace"),
    "InternVLChatModel": _traced_by("internvl.trace"),
    "Lfm2ForCausalLM": _text_only("lfm2.lfm2"),
    "Lfm2MoeForCausalLM": _text_only("lfm2.lfm2_moe"),
    "LlamaForCausalLM": _text_only("llama.llama"),
    "Ministral3ForCausalLM": _text_only("mistral3.ministral3"),
    "Mistral3ForConditionalGeneration": _traced_by("mistral3.trace"),
    "MistralForCausalLM": _text_only("llama.mistral"),
    "MixtralForCausalLM": _traced_by("mixtral.trace"),
    "OlmoeForCausalLM": _text_only("olmoe.olmoe"),
    "Phi3ForCausalLM": _text_only("phi3.phi3"),
    "Qwen2ForCausalLM": _text_only("llama.qwen2"),
    "Qwen2_5_VLForConditionalGeneration": _traced_by("qwen2_5_vl.trace"),
    "Qwen3ForCausalLM": _text_only("llama.qwen3"),
    "Qwen3MoeForCausalLM": _text_only("qwen3_moe.qwen3_moe"),
    "Qwen3VLForConditionalGeneration": _traced_by("qwen3_vl.trace"),
    "Qwen3VLMoeForConditionalGeneration": _traced_by("qwen3_vl.trace_moe"),
    "Qwen3_5ForCausalLM": _traced_by("qwen3_5.trace_text"),
    "Qwen3_5ForConditionalGeneration": _traced_by("qwen3_5.trace"),
    "Qwen3_5MoeForCausalLM": _traced_by("qwen3_5.trace_text"),
    "Qwen3_5MoeForConditionalGeneration": _traced_by("qwen3_5.trace"),
    "SmolLM3ForCausalLM": _text_only("smollm3.smollm3"),
    "SmolVLMForConditionalGeneration": _traced_by("smolvlm.trace"),
    "WhisperForConditionalGeneration": _traced_by("whisper.trace"),
}

_WHOLE = Shard()


def build_model(
    config: ModelConfig, shard: Shard = _WHOLE, modalities: frozenset[str] = frozenset()
) -> Model:
    """One rank's part of the model, with the encoders that `modalities` need."""
    variant = Variant(Section(config.hf), config.dtype, modalities, config.predicts_ahead)
    if config.pooling:
        from snugllm.models.pooling import trace_pooling

        return trace_pooling(Scope(shard), variant, config.pooling, ARCHITECTURES)
    family = ARCHITECTURES.get(config.architecture)
    if family is None:
        raise ModelError(
            f"{config.name} has the architecture {config.architecture!r}, which is not supported. "
            f"Choose a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    model = family(Scope(shard), variant)
    if shard.expert_parallel and not any(spec.bank for spec in model.weights.values()):
        raise ConfigError(f"{config.name} has no experts. Remove enable_expert_parallel.")
    if config.predicts_ahead and not model.drafter:
        raise ConfigError(
            f"The speculative method 'mtp' needs a Qwen3.5 model, and {config.name} is "
            f"{config.architecture}. Use the method 'ngram', or a draft model."
        )
    return model
