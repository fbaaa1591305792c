"""Fuyu: the Persimmon decoder, fed with projected patches. It has no vision tower."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.graph.model import Model
from snugllm.layers.decoder import Decoder, DecoderNames, trace_model
from snugllm.layers.encoder import embed_patches
from snugllm.layers.layer import Layer, Norms
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope
from snugllm.models.family import Variant
from snugllm.models.llama import (
    count_layers,
    read_attention,
    read_decoder,
    read_mlp,
)

_RENAMES = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\b", "language_model.lm_head"),
    (r"^model\.vision_embed_tokens\b", "vision_embed_tokens"),
)


def _persimmon(config: Section) -> Decoder:
    config = config.with_defaults({"hidden_act": "relu2", "partial_rotary_factor": 0.5})
    norm = Norm("layer", config.number("layer_norm_eps", 1e-5))
    attention = replace(
        read_attention(config),
        layout="grouped",
        inputs=("query_key_value",),
        input_biases=(True,),
        output="dense",
        output_bias=True,
        head_norm=norm if config.flag("qk_layernorm", True) else None,
        head_norms=("q_layernorm", "k_layernorm"),
    )
    up, down = "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"
    mlp = replace(read_mlp(config), bias=True, gate=None, up=up, down=down)
    decoder = read_decoder(config, [Layer(attention, mlp, Norms(norm))] * count_layers(config))
    return replace(decoder, names=DecoderNames(final_norm="final_layernorm"))


def trace(root: Scope, variant: Variant) -> Model:
    config = variant.config
    # The published file is flat, or has a text_config that holds only a model_type.
    text = config.child("text_config").with_defaults({"rope_theta": 25_000, **config.values})
    decoder = _persimmon(text).named("language_model.model", "language_model.lm_head")
    if "image" not in variant.modalities:
        return trace_model(root, decoder, {}, _RENAMES, ["vision_embed_tokens"])
    shape = (decoder.hidden_size, 3 * config.count("patch_size", 30) ** 2)
    vision = root.ops.finish(embed_patches(root / "vision_embed_tokens", shape, bias=True))
    return trace_model(root, decoder, {"vision": vision}, _RENAMES)
