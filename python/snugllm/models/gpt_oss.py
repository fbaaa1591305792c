"""gpt-oss: attention with sinks, windowed on every other layer, and experts that clamp."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.graph.experts import Clamp
from snugllm.layers.decoder import Decoder
from snugllm.layers.experts import RoutedMLP, read_router
from snugllm.layers.layer import Layer, Norms
from snugllm.models import llama

_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "sliding_window": 128,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def gpt_oss(config: Section) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    if not config.has("rope_scaling"):
        config = config.with_defaults({"rope_parameters": _YARN})
    full = replace(llama.read_attention(config), sinks="sinks")
    windowed = replace(full, window=config.count("sliding_window"))
    ffn = RoutedMLP(
        replace(read_router(config), name="mlp.router", logit_bias=True),
        config.count("intermediate_size"),
        bias=True,
        clamp=Clamp(config.number("swiglu_limit", 7.0), config.number("swiglu_alpha", 1.702)),
        interleaved=True,
    )
    slides = llama.sliding_layers(config, [i % 2 == 0 for i in range(llama.count_layers(config))])
    norms = Norms(llama.read_norm(config))
    return llama.read_decoder(
        config, (Layer(windowed if each else full, ffn, norms) for each in slides)
    )
