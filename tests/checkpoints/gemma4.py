"""Gemma 4: a text-only export, and the published form with its towers."""

from tests.checkpoints.family import Family
from tests.checkpoints.text import SIZES, write_chatml

_TEXT = {
    "model_type": "gemma4_text",
    **{key: value for key, value in SIZES.items() if key != "rope_theta"},
    "intermediate_size": 104,
    "num_hidden_layers": 7,
    "layer_types": [
        f"{kind}_attention"
        for kind in ("sliding", "full", "sliding", "full", "sliding", "sliding", "full")
    ],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "head_dim": 16,
    "global_head_dim": 40,
    "sliding_window": 24,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
    "final_logit_softcapping": 6.0,
    "tie_word_embeddings": True,
}


def _add_text(tensors, config, body="model", unread=False):
    """With `unread`, layers that share a cache have keys and values too, as when published."""
    width, count = config["hidden_size"], config["num_hidden_layers"]
    side = config["hidden_size_per_layer_input"]
    tensors.normal(f"{body}.embed_tokens.weight", config["vocab_size"], width)
    tensors.norm(f"{body}.norm", width)
    if side:
        tensors.normal(f"{body}.embed_tokens_per_layer.weight", config["vocab_size"], count * side)
        tensors.linear(f"{body}.per_layer_model_projection", count * side, width)
        tensors.norm(f"{body}.per_layer_projection_norm", side)
    for index, kind in enumerate(config["layer_types"]):
        layer, shares = f"{body}.layers.{index}", index >= count - config["num_kv_shared_layers"]
        _add_attention(tensors, config, layer, kind == "full_attention", unread or not shares)
        inner = config["intermediate_size"] * (1 + (shares and config["use_double_wide_mlp"]))
        tensors.linear(f"{layer}.mlp.gate_proj", inner, width)
        tensors.linear(f"{layer}.mlp.up_proj", inner, width)
        tensors.linear(f"{layer}.mlp.down_proj", width, inner)
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            tensors.norm(f"{layer}.{name}_layernorm", width)
        tensors.normal(f"{layer}.layer_scalar", 1, mean=0.8, deviation=0.1)
        if side:
            tensors.linear(f"{layer}.per_layer_input_gate", side, width)
            tensors.linear(f"{layer}.per_layer_projection", width, side)
            tensors.norm(f"{layer}.post_per_layer_input_norm", width)
        if config.get("enable_moe_block"):
            _add_experts(tensors, config, layer)


def _add_attention(tensors, config, layer, is_global, has_keys):
    at, width = f"{layer}.self_attn", config["hidden_size"]
    size = config["global_head_dim" if is_global else "head_dim"]
    keys_are_values = is_global and config.get("attention_k_eq_v")
    num_kv_heads = config[
        "num_global_key_value_heads" if keys_are_values else "num_key_value_heads"
    ]
    tensors.linear(f"{at}.q_proj", size * config["num_attention_heads"], width)
    tensors.linear(f"{at}.o_proj", width, size * config["num_attention_heads"])
    # Nothing else scales the scores.
    tensors.normal(f"{at}.q_norm.weight", size, mean=size**-0.5, deviation=0.3 * size**-0.5)
    if has_keys:
        tensors.norm(f"{at}.k_norm", size)
        for name in "k" if keys_are_values else "kv":
            tensors.linear(f"{at}.{name}_proj", size * num_kv_heads, width)


def _add_experts(tensors, config, layer):
    width, count, inner = (
        config[key] for key in ("hidden_size", "num_experts", "moe_intermediate_size")
    )
    tensors.linear(f"{layer}.router.proj", count, width)
    tensors.normal(f"{layer}.router.scale", width, mean=8.0, deviation=2.0)
    tensors.normal(f"{layer}.router.per_expert_scale", count, mean=1.0)
    tensors.normal(f"{layer}.experts.gate_up_proj", count, 2 * inner, width, deviation=0.15)
    tensors.normal(f"{layer}.experts.down_proj", count, width, inner, deviation=0.15)
    for name in (
        "post_feedforward_layernorm_1",
        "pre_feedforward_layernorm_2",
        "post_feedforward_layernorm_2",
    ):
        tensors.norm(f"{layer}.{name}", width)


def _add_tensors(tensors, config):
    text = config["text_config"]
    _add_text(tensors, text, "model.language_model", unread=True)
    # The towers are never read, so a little of them stands for all.
    for name in ("vision_tower.patch_embedder.input_proj", "embed_audio.embedding_projection"):
        tensors.linear(f"model.{name}", text["hidden_size"], 16)


GEMMA4_TEXT = Family({"architectures": ["Gemma4ForCausalLM"], **_TEXT}, _add_text, write_chatml)
_ROUTING = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 72,
}
GEMMA4_MOE = Family(GEMMA4_TEXT.config | _ROUTING, _add_text, write_chatml)
GEMMA4 = Family(
    {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": _TEXT,
        "vision_config": None,
        "audio_config": None,
    },
    _add_tensors,
    write_chatml,
)
