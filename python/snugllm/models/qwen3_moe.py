"""Qwen3-MoE: Qwen3, with experts in all or some of its layers."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.layers.decoder import Decoder
from snugllm.layers.experts import read_routed_mlp
from snugllm.models import llama


def qwen3_moe(config: Section, renormalise: bool | None = None) -> Decoder:
    """`renormalise` takes the place of `norm_topk_prob`, for families that ignore that key."""
    # Unlike in Qwen3, a window covers every layer, and heads are not 128 wide by default.
    config = config.with_defaults({"head_dim": None, "intermediate_size": 6144})
    settings = {**config.values, "max_window_layers": 0, "layer_types": None}
    decoder = llama.qwen3(replace(config, values=settings))
    ffn = read_routed_mlp(config, "moe_intermediate_size")
    renormalise = config.flag("norm_topk_prob") if renormalise is None else renormalise
    ffn = replace(ffn, router=replace(ffn.router, renormalise=renormalise))
    dense, step = config.counts("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    layers = (
        layer if index in dense or (index + 1) % step else replace(layer, ffn=ffn)
        for index, layer in enumerate(decoder.layers)
    )
    return replace(decoder, layers=tuple(layers))
