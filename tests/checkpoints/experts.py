"""The mixtures of experts, with their published tensor names."""

from functools import partial

from tests.checkpoints import text
from tests.checkpoints.family import Family

WIDTH = 72
"""Of an expert: no multiple of a panel, and neither the hidden size nor half of it."""
ROUTING = {"num_local_experts": 6, "num_experts_per_tok": 3}


def add_experts(
    tensors, prefix, count, width, inner, modules=("gate_proj", "up_proj", "down_proj")
):
    for expert in range(count):
        for module, shape in zip(modules, [(inner, width)] * 2 + [(width, inner)], strict=True):
            tensors.linear(f"{prefix}.{expert}.{module}", *shape)


def _add_routed(tensors, config, add_ffn, like="llama", dense=lambda config, index: False):
    text.add_llama(tensors, {**config, "model_type": like})
    count = config.get("num_local_experts") or config["num_experts"]
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    for index in range(config["num_hidden_layers"]):
        if not dense(config, index):
            layer = f"model.layers.{index}"
            for name in ("gate", "up", "down"):
                del tensors[f"{layer}.mlp.{name}_proj.weight"]
            add_ffn(tensors, layer, config, count, config["hidden_size"], inner)


def _granite(tensors, layer, config, count, width, inner):
    block = f"{layer}.block_sparse_moe"
    tensors.linear(f"{block}.router.layer", count, width)
    tensors.normal(f"{block}.input_linear.weight", count, 2 * inner, width, deviation=0.15)
    tensors.normal(f"{block}.output_linear.weight", count, width, inner, deviation=0.15)


def _mixtral(tensors, layer, config, count, width, inner):
    tensors.linear(f"{layer}.block_sparse_moe.gate", count, width)
    add_experts(
        tensors, f"{layer}.block_sparse_moe.experts", count, width, inner, ("w1", "w3", "w2")
    )


def _qwen(tensors, layer, config, count, width, inner):
    tensors.linear(f"{layer}.mlp.gate", count, width)
    add_experts(tensors, f"{layer}.mlp.experts", count, width, inner)


def _qwen_is_dense(config, index):
    step = config.get("decoder_sparse_step", 1)
    return index in config.get("mlp_only_layers", []) or (index + 1) % step


def _olmoe(tensors, layer, config, *sizes):
    _qwen(tensors, layer, config, *sizes)
    for name in ("q", "k"):
        width = len(tensors[f"{layer}.self_attn.{name}_proj.weight"])
        tensors.norm(f"{layer}.self_attn.{name}_norm", width)


def _gpt_oss(tensors, layer, config, count, width, inner):
    tensors.normal(f"{layer}.self_attn.sinks", config["num_attention_heads"], deviation=2)
    tensors.linear(f"{layer}.mlp.router", count, width, bias=True)
    for name, shape in (("gate_up_proj", (width, 2 * inner)), ("down_proj", (inner, width))):
        tensors.normal(f"{layer}.mlp.experts.{name}", count, *shape, deviation=0.15)
        tensors.normal(f"{layer}.mlp.experts.{name}_bias", count, shape[1])


def _family(prefix, model_type, add_tensors, /, **settings):
    names = {"architectures": [f"{prefix}ForCausalLM"], "model_type": model_type}
    config = {**text.SIZES, "intermediate_size": WIDTH, **settings, **names}
    return Family(config, add_tensors, text.write_chatml)


GRANITE_MOE = _family(
    "GraniteMoe",
    "granitemoe",
    partial(_add_routed, add_ffn=_granite),
    **{**text.GRANITE.config, "intermediate_size": WIDTH, **ROUTING},
)
MIXTRAL = _family("Mixtral", "mixtral", partial(_add_routed, add_ffn=_mixtral), **ROUTING)
QWEN3_MOE = _family(
    "Qwen3Moe",
    "qwen3_moe",
    partial(_add_routed, add_ffn=_qwen, like="qwen3", dense=_qwen_is_dense),
    head_dim=32,
    intermediate_size=128,
    moe_intermediate_size=WIDTH,
    num_experts=6,
    num_experts_per_tok=3,
    norm_topk_prob=True,
)
OLMOE = _family(
    "Olmoe", "olmoe", partial(_add_routed, add_ffn=_olmoe), num_experts=6, num_experts_per_tok=3
)
GPT_OSS = _family(
    "GptOss",
    "gpt_oss",
    partial(_add_routed, add_ffn=_gpt_oss),
    **ROUTING,
    # As in the real ones, the down projection is square.
    intermediate_size=64,
    head_dim=24,
    attention_bias=True,
    sliding_window=24,
    # Low enough that many values meet it.
    swiglu_limit=1.5,
    rope_theta=150000.0,
    rope_scaling={
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 64,
        "truncate": False,
    },
)
