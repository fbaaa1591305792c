"""Rebuilds the config.json that a GGUF file was converted from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from snugllm.config.gguf.model import GgufModel
from snugllm.config.section import Section
from snugllm.errors import ModelError

Settings = dict[str, Any]

_MOST_LAYERS = 1024
# Those that keep their value, where the file has them.
_PLAIN = {
    "context_length": "max_position_embeddings",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class _File:
    """The architecture's keys, without their prefix."""

    def __init__(self, model: GgufModel) -> None:
        self.model, prefix = model, f"{model.architecture}."
        own = {k.removeprefix(prefix): v for k, v in model.values.items() if k.startswith(prefix)}
        self.keys = keys = Section(own, model.first.title, prefix)
        # Layers that only predict further tokens come last.
        self.num_layers = keys.count("block_count") - keys.count("nextn_predict_layers", 0, least=0)
        if not 0 < self.num_layers <= _MOST_LAYERS:
            raise keys.invalid("block_count", f"from 1 to {_MOST_LAYERS}")

    def renamed(self, names: dict[str, str]) -> Settings:
        return {new: self.keys.get(old) for old, new in names.items() if self.keys.has(old)}

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        if not isinstance(self.keys.get(key), list):
            return [self.keys.count(key, default, least=0)] * self.num_layers
        if len(counts := self.keys.counts(key)) < self.num_layers:
            raise self.keys.invalid(key, "a number for each layer")
        return counts[: self.num_layers]

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{index}.{tensor}" in self.model.tensors for index in range(self.num_layers)]


def model_settings(model: GgufModel) -> Settings:
    """As config.json would have them."""
    if model.architecture not in _FAMILIES:
        raise ModelError(
            f"{model.first.title} has the architecture {model.architecture[:100]!r}, which is not "
            f"supported. Choose a model of one of these: {', '.join(_FAMILIES)}."
        )
    file, (architecture, adjust) = _File(model), _FAMILIES[model.architecture]
    keys, num_heads = file.keys, max(file.by_layer("attention.head_count"))
    settings: Settings = file.renamed(_PLAIN) | {
        "architectures": [architecture],
        "num_hidden_layers": file.num_layers,
        "hidden_size": keys.count("embedding_length"),
        "intermediate_size": file.by_layer("feed_forward_length", 0)[0] or 1,
        "num_attention_heads": num_heads,
        "num_key_value_heads": max(file.by_layer("attention.head_count_kv", num_heads)),
        "attention_bias": any(file.layers_with("attn_output.bias")),
        "mlp_bias": any(file.layers_with("ffn_down.bias")),
        "sliding_window": keys.get("attention.sliding_window") or None,
        "dtype": "float16" if _is_mostly_f16(model) else "bfloat16",
    }
    if num_experts := keys.count("expert_count", 0, least=0):
        settings["num_local_experts"] = num_experts
    settings.setdefault("head_dim", keys.count("embedding_length") // max(num_heads, 1))
    settings["rope_parameters"] = _rope(file, Section(settings).count("head_dim"))
    adjust(file, settings)
    return settings


def tensor_settings(model: GgufModel) -> Settings:
    """What the converter may have changed, so that the original's config.json is wrong about it."""
    tied = "output.weight" not in model.tensors
    return {"vocab_size": model.shape("token_embd.weight")[0], "tie_word_embeddings": tied}


def generation_settings(model: GgufModel) -> Settings:
    given = {new: model.values.get(f"general.sampling.{old}") for old, new in _SAMPLING.items()}
    # Rounding undoes the file's float32.
    found = {key: round(each, 6) for key, each in given.items() if isinstance(each, int | float)}
    return found | {"eos_token_id": list(model.stop_ids)}


def _is_mostly_f16(model: GgufModel) -> bool:
    entries = (entry for _, entry in model.tensors.values())
    halves = sum(entry.num_bytes for entry in entries if entry.type.name == "F16")
    return 2 * halves > sum(model.file_sizes.values())


def _rope(file: _File, head_size: int) -> Settings:
    keys, tensors, rope = file.keys, file.model.tensors, file.renamed(_ROPE)
    kinds = {name: name for name in ("linear", "yarn", "longrope")} | {"none": "default"}
    rope["rope_type"] = keys.choice("rope.scaling.type", kinds, "none")
    if (width := keys.count("rope.dimension_count", head_size)) != head_size:
        # The half keeps the product from rounding down.
        rope["partial_rotary_factor"] = (width + 0.5) / head_size
    if "rope_factors_long.weight" in tensors:
        rope["rope_type"] = "longrope"
        for name in ("long", "short"):
            rope[f"{name}_factor"] = file.model.factors(f"rope_factors_{name}.weight")
    elif "rope_freqs.weight" in tensors:
        rope |= {"rope_type": "divided", "divisors": file.model.factors("rope_freqs.weight")}
    # Sections of M-RoPE are left out: in text, all three axes have the same position.
    return rope


def _as_it_is(file: _File, settings: Settings) -> None:
    pass


def _llama(file: _File, settings: Settings) -> None:
    if "num_local_experts" in settings:
        settings["architectures"] = ["MixtralForCausalLM"]
    elif settings["sliding_window"]:
        settings["architectures"] = ["MistralForCausalLM"]


def _granite(file: _File, settings: Settings) -> None:
    settings.setdefault("attention_multiplier", settings["head_dim"] ** -0.5)


def _mistral3(file: _File, settings: Settings) -> None:
    if not file.keys.has("attention.temperature_scale"):
        settings["architectures"] = ["MistralForCausalLM"]
        return
    strength = file.keys.get("rope.scaling.yarn_log_multiplier")
    settings["rope_parameters"] |= {
        "llama_4_scaling_beta": file.keys.get("attention.temperature_scale"),
        "mscale": 1.0,
        "mscale_all_dim": strength,
    }


def _qwen3_moe(file: _File, settings: Settings) -> None:
    dense = [index for index, has in enumerate(file.layers_with("ffn_down.weight")) if has]
    settings |= {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_5(file: _File, settings: Settings) -> None:
    keys, num_heads = file.keys, file.keys.count("ssm.time_step_rank")
    recurrent = file.layers_with("ssm_out.weight")
    settings |= file.renamed(
        {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
    )
    settings |= {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": num_heads,
        "linear_value_head_dim": keys.count("ssm.inner_size") // num_heads,
    }
    settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)


def _gemma3(file: _File, settings: Settings) -> None:
    # The file has neither the scale nor the pattern. Only the 27B model has 62 layers.
    narrow = settings["hidden_size"] // settings["num_attention_heads"]
    local = {"rope_theta": file.keys.get("rope.freq_base_swa", 1e4)}
    settings |= {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": narrow if file.num_layers == 62 else settings["head_dim"],
        "rope_parameters": {
            "full_attention": {"rope_theta": 1e6} | settings["rope_parameters"],
            "sliding_attention": local,
        },
    }
    if settings["sliding_window"] is None:
        settings["layer_types"] = ["full_attention"] * file.num_layers


def _gemma4(file: _File, settings: Settings) -> None:
    keys, widths = file.keys, file.by_layer("feed_forward_length")
    slides = keys.get("attention.sliding_window_pattern")
    if not isinstance(slides, list) or len(slides) < file.num_layers:
        raise keys.invalid("attention.sliding_window_pattern", "a flag for each layer")
    slides, kv_heads = slides[: file.num_layers], file.by_layer("attention.head_count_kv")
    sizes = [keys.count("attention.key_length"), keys.count("attention.key_length_swa")]
    has_keys, has_values = (file.layers_with(f"attn_{each}.weight") for each in "kv")
    _gemma3(file, settings)
    settings |= {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "per_layer_config": {
            str(index): {"head_dim": sizes[bool(each)], "num_key_value_heads": kv_heads[index]}
            for index, each in enumerate(slides)
        },
        "attention_k_eq_v": has_keys != has_values,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": any(file.layers_with("ffn_gate_inp.weight")),
        "top_k_experts": keys.get("expert_used_count"),
    }
    if settings["hidden_size_per_layer_input"]:
        settings["vocab_size_per_layer_input"] = file.model.shape("per_layer_token_embd.weight")[0]


def _lfm2(file: _File, settings: Settings) -> None:
    convolves = file.layers_with("shortconv.conv.weight")
    settings |= {
        "layer_types": ["conv" if each else "full_attention" for each in convolves],
        "conv_L_cache": file.keys.count("shortconv.l_cache"),
        "norm_eps": settings.get("rms_norm_eps"),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": file.keys.get("leading_dense_block_count", 0),
        "use_expert_bias": any(file.layers_with("exp_probs_b.bias")),
        "routed_scaling_factor": file.keys.get("expert_weights_scale", 1.0),
        "norm_topk_prob": True,
    }


def _gpt_oss(file: _File, settings: Settings) -> None:
    settings["intermediate_size"] = settings.get("moe_intermediate_size")
    settings["rope_parameters"]["truncate"] = False


def _phi3(file: _File, settings: Settings) -> None:
    original = settings["rope_parameters"].get("original_max_position_embeddings")
    settings["original_max_position_embeddings"] = original


_FAMILIES: dict[str, tuple[str, Callable[[_File, Settings], None]]] = {
    "gemma3": ("Gemma3ForCausalLM", _gemma3),
    "gemma4": ("Gemma4ForCausalLM", _gemma4),
    "gpt-oss": ("GptOssForCausalLM", _gpt_oss),
    "granite": ("GraniteForCausalLM", _granite),
    "granitemoe": ("GraniteMoeForCausalLM", _granite),
    "lfm2": ("Lfm2ForCausalLM", _lfm2),
    "lfm2moe": ("Lfm2MoeForCausalLM", _lfm2),
    "llama": ("LlamaForCausalLM", _llama),
    "mistral3": ("Ministral3ForCausalLM", _mistral3),
    "olmoe": ("OlmoeForCausalLM", _as_it_is),
    "phi3": ("Phi3ForCausalLM", _phi3),
    "qwen2": ("Qwen2ForCausalLM", _as_it_is),
    "qwen2vl": ("Qwen2ForCausalLM", _as_it_is),
    "qwen3": ("Qwen3ForCausalLM", _as_it_is),
    "qwen35": ("Qwen3_5ForCausalLM", _qwen3_5),
    "qwen35moe": ("Qwen3_5MoeForCausalLM", _qwen3_5),
    "qwen3moe": ("Qwen3MoeForCausalLM", _qwen3_moe),
    "qwen3vl": ("Qwen3ForCausalLM", _as_it_is),
    "qwen3vlmoe": ("Qwen3MoeForCausalLM", _qwen3_moe),
    "smollm3": ("SmolLM3ForCausalLM", _as_it_is),
}
