"""Qwen3.5 and LFM2, with their published tensor names."""

from tests.checkpoints import qwen3_vl
from tests.checkpoints.family import Family
from tests.checkpoints.text import SIZES, head_size, write_chatml


def add_qwen3_5(tensors, config):
    text = config.get("text_config", config)
    body, width = "model" if text is config else "model.language_model", text["hidden_size"]
    tensors.normal(f"{body}.embed_tokens.weight", text["vocab_size"], width)
    for index, kind in enumerate(text["layer_types"]):
        layer = f"{body}.layers.{index}"
        (_add_attention if kind == "full_attention" else _add_delta_net)(tensors, text, layer)
        _add_qwen_ffn(tensors, text, f"{layer}.mlp")
        for name in ("input", "post_attention"):
            tensors.norm(f"{layer}.{name}_layernorm", width, mean=0.0)
    tensors.norm(f"{body}.norm", width, mean=0.0)
    tensors.linear("mtp.fc", width, 2 * width)
    if text.get("mtp_num_hidden_layers"):
        _add_attention(tensors, text, "mtp.layers.0")
        _add_qwen_ffn(tensors, text, "mtp.layers.0.mlp")
        layer = [f"layers.0.{name}_layernorm" for name in ("input", "post_attention")]
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", *layer):
            tensors.norm(f"mtp.{name}", width, mean=0.0)
    if text is not config:
        qwen3_vl.add_tower(tensors, config["vision_config"])
    if not text["tie_word_embeddings"]:
        tensors.normal("lm_head.weight", text["vocab_size"], width)


def _add_attention(tensors, config, layer):
    width, size, bias = config["hidden_size"], head_size(config), config.get("attention_bias")
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    for name, rows in (("q", 2 * queries), ("k", keys), ("v", keys)):
        tensors.linear(f"{layer}.self_attn.{name}_proj", rows, width, bias=bias)
    tensors.linear(f"{layer}.self_attn.o_proj", width, queries, bias=bias)
    for name in "qk":
        tensors.norm(f"{layer}.self_attn.{name}_norm", size, mean=0.0)


def _add_delta_net(tensors, config, layer):
    at, width = f"{layer}.linear_attn", config["hidden_size"]
    heads = config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    columns = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    for name, rows in (("qkv", columns), ("z", values), ("a", heads), ("b", heads)):
        tensors.linear(f"{at}.in_proj_{name}", rows, width)
    tensors.linear(f"{at}.conv1d", columns, 1, config["linear_conv_kernel_dim"])
    # Some heads forget at once, and others remember a whole prompt.
    tensors.normal(f"{at}.A_log", heads, mean=-2.5, deviation=2.5)
    tensors.normal(f"{at}.dt_bias", heads)
    tensors.norm(f"{at}.norm", config["linear_value_head_dim"])
    tensors.linear(f"{at}.out_proj", width, values)


def _add_mlp(tensors, at, names, inner, width):
    for name, shape in zip(names, ((inner, width), (inner, width), (width, inner)), strict=True):
        tensors.linear(f"{at}.{name}", *shape)


def _add_qwen_ffn(tensors, config, at):
    names, width = ("gate_proj", "up_proj", "down_proj"), config["hidden_size"]
    if not (count := config.get("num_experts")):
        _add_mlp(tensors, at, names, config["intermediate_size"], width)
        return
    inner = config["moe_intermediate_size"]
    tensors.linear(f"{at}.gate", count, width)
    tensors.normal(f"{at}.experts.gate_up_proj", count, 2 * inner, width, deviation=0.15)
    tensors.normal(f"{at}.experts.down_proj", count, width, inner, deviation=0.15)
    _add_mlp(
        tensors, f"{at}.shared_expert", names, config["shared_expert_intermediate_size"], width
    )
    tensors.linear(f"{at}.shared_expert_gate", 1, width)


def add_lfm2(tensors, config):
    width, size, bias = config["hidden_size"], head_size(config), config["conv_bias"]
    types = config.get("layer_types") or ()
    attending = [index for index, kind in enumerate(types) if kind == "full_attention"]
    tensors.normal("model.embed_tokens.weight", config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        if index in (attending or config["full_attn_idxs"]):
            keys = size * config["num_key_value_heads"]
            for name, rows in (("q", width), ("k", keys), ("v", keys), ("out", width)):
                tensors.linear(f"{layer}.self_attn.{name}_proj", rows, width)
            for name in "qk":
                tensors.norm(f"{layer}.self_attn.{name}_layernorm", size)
        else:
            tensors.linear(f"{layer}.conv.in_proj", 3 * width, width, bias=bias)
            tensors.linear(f"{layer}.conv.conv", width, 1, config["conv_L_cache"], bias=bias)
            tensors.linear(f"{layer}.conv.out_proj", width, width, bias=bias)
        _add_lfm2_ffn(tensors, config, index)
        for name in ("operator_norm", "ffn_norm"):
            tensors.norm(f"{layer}.{name}", width)
    tensors.norm("model.embedding_norm", width)
    if not config.get("tie_embedding", True):
        tensors.normal("lm_head.weight", config["vocab_size"], width)


def _add_lfm2_ffn(tensors, config, index):
    at, names = f"model.layers.{index}.feed_forward", ("w1", "w3", "w2")
    width = config["hidden_size"]
    if index < config.get("num_dense_layers", index + 1):
        inner = config.get("block_ff_dim") or config["intermediate_size"]
        if config.get("block_auto_adjust_ff_dim"):
            inner = int(2 * inner // 3 * config["block_ffn_dim_multiplier"])
            inner += -inner % config["block_multiple_of"]
        _add_mlp(tensors, at, names, inner, width)
        return
    tensors.linear(f"{at}.gate", config["num_experts"], width)
    if config.get("use_expert_bias", True):
        tensors.normal(f"{at}.expert_bias", config["num_experts"])
    for expert in range(config["num_experts"]):
        _add_mlp(tensors, f"{at}.experts.{expert}", names, config["moe_intermediate_size"], width)


def _without(*keys):
    return {key: value for key, value in SIZES.items() if key not in keys}


def _family(add_tensors, architecture, model_type, settings):
    config = {"architectures": [architecture], "model_type": model_type, **settings}
    return Family(config, add_tensors, write_chatml)


def _with_tower(text, architecture, model_type):
    config = {
        "architectures": [architecture],
        "model_type": model_type,
        **qwen3_vl.TOKEN_IDS,
        "text_config": {key: each for key, each in text.config.items() if key != "architectures"},
        "vision_config": {**qwen3_vl.VISION, "deepstack_visual_indexes": []},
    }
    return Family(config, add_qwen3_5, qwen3_vl.write_files)


QWEN3_5_SIZES = {
    **_without("rope_theta"),
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 20,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 40,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 20000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_LFM2_SIZES = {
    **_without("rms_norm_eps", "tie_word_embeddings"),
    "num_hidden_layers": 4,
    "norm_eps": 1e-4,
    "conv_L_cache": 3,
    "conv_bias": False,
}

QWEN3_5_TEXT = _family(add_qwen3_5, "Qwen3_5ForCausalLM", "qwen3_5_text", QWEN3_5_SIZES)
LFM2 = _family(
    add_lfm2,
    "Lfm2ForCausalLM",
    "lfm2",
    {
        **_LFM2_SIZES,
        "full_attn_idxs": [2],
        "block_ff_dim": 200,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.1,
        "block_multiple_of": 24,
    },
)
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
QWEN3_5_MOE_TEXT = _family(
    add_qwen3_5,
    "Qwen3_5MoeForCausalLM",
    "qwen3_5_moe_text",
    {**QWEN3_5_SIZES, **_EXPERTS, "shared_expert_intermediate_size": 56},
)
QWEN3_5 = _with_tower(QWEN3_5_TEXT, "Qwen3_5ForConditionalGeneration", "qwen3_5")
QWEN3_5_MOE = _with_tower(QWEN3_5_MOE_TEXT, "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe")
LFM2_MOE = _family(
    add_lfm2,
    "Lfm2MoeForCausalLM",
    "lfm2_moe",
    {
        **_LFM2_SIZES,
        **_EXPERTS,
        "layer_types": ["conv", "conv", "full_attention", "conv"],
        "num_dense_layers": 1,
        "routed_scaling_factor": 1.5,
    },
)
