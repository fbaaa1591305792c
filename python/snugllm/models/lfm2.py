"""LFM2, dense or routed: gated short convolutions, with attention in a few layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from snugllm.config.section import Section
from snugllm.graph.values import Value
from snugllm.layers.decoder import Decoder, DecoderNames
from snugllm.layers.experts import RoutedMLP, read_router
from snugllm.layers.layer import Layer, Norms
from snugllm.layers.mlp import MLP
from snugllm.layers.norm import Norm
from snugllm.layers.recurrent import Filter, ShortConv, attending_layers, count_taps
from snugllm.layers.scope import Scope
from snugllm.models import llama

_DEFAULTS = {"rope_theta": 1e6, "num_key_value_heads": 8}


def lfm2(config: Section) -> Decoder:
    config = config.with_defaults({"block_ffn_dim_multiplier": 1})
    width = config.count("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        width = max(1, 2 * width // 3)
        if config.has("block_ffn_dim_multiplier"):
            width = max(1, int(width * config.number("block_ffn_dim_multiplier")))
            width += -width % config.count("block_multiple_of", 256)
    return _decoder(config, [_mlp(width)] * llama.count_layers(config))


def lfm2_moe(config: Section) -> Decoder:
    router = replace(
        read_router(config),
        name="feed_forward.gate",
        scoring="sigmoid",
        renormalise=config.flag("norm_topk_prob", True),
        eps=1e-6,
        scale=config.number("routed_scaling_factor", 1),
        selection_bias="feed_forward.expert_bias" if config.flag("use_expert_bias", True) else None,
    )
    width = config.count("moe_intermediate_size")
    routed = RoutedMLP(router, width, name="feed_forward.experts", modules=("w1", "w3", "w2"))
    dense = _mlp(config.count("intermediate_size"))
    first = config.count("num_dense_layers", 2, least=0)
    layers = range(llama.count_layers(config))
    return _decoder(config, [dense if index < first else routed for index in layers])


def _mlp(width: int) -> MLP:
    return MLP(width, "silu", False, "feed_forward.w1", "feed_forward.w3", "feed_forward.w2")


def _decoder(config: Section, ffns: Sequence[Callable[[Scope, Value], Value]]) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    norms = Norms(Norm("rms", config.number("norm_eps", 1e-5)), "operator_norm", "ffn_norm")
    attention = replace(
        llama.read_attention(config),
        output="out_proj",
        head_norm=norms.norm,
        head_norms=("q_layernorm", "k_layernorm"),
    )
    conv = ShortConv(Filter(count_taps(config, "conv_L_cache", 3), config.flag("conv_bias")))
    listed = config.counts("full_attn_idxs", list(range(len(ffns))))
    attends = attending_layers(config, [index in listed for index in range(len(ffns))], "conv")
    pairs = zip(attends, ffns, strict=True)
    layers = (Layer(attention if each else conv, ffn, norms) for each, ffn in pairs)
    return replace(
        llama.read_decoder(config, layers),
        tied=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
        names=DecoderNames(final_norm="embedding_norm"),
    )
