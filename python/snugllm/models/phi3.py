"""Phi-3 and Phi-4: Llama with fused projections, and LongRoPE."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.layers.attention import Attention, read_heads
from snugllm.layers.decoder import Decoder
from snugllm.layers.layer import Layer, Norms
from snugllm.layers.rotary import read_rotary, rope_settings
from snugllm.models import llama

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
}
_FUSED = "mlp.gate_up_proj"


def phi3(config: Section) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    heads, rope = read_heads(config, config.count("hidden_size")), rope_settings(config)
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
        # The family's first files have these names for LongRoPE.
        rope = replace(rope, values={**rope.values, "rope_type": "longrope"})
    longest = config.count("max_position_embeddings")
    window = config.count("sliding_window", longest)
    attention = Attention(
        heads,
        layout="stacked",
        inputs=("qkv_proj",),
        input_biases=(False,),
        rotary=read_rotary(rope, heads.size),
        window=window if window < longest else None,
    )
    mlp = replace(llama.read_mlp(config), bias=False, gate=_FUSED, up=_FUSED)
    layer = Layer(attention, mlp, Norms(llama.read_norm(config)))
    return llama.read_decoder(config, [layer] * llama.count_layers(config))
