"""Whisper: an audio encoder that fills the cache which its decoder attends across to."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.graph.model import Model
from snugllm.graph.program import Program
from snugllm.graph.values import Rows
from snugllm.layers.attention import Attention, read_heads
from snugllm.layers.decoder import (
    CrossAttention,
    Decoder,
    DecoderNames,
    LayerKind,
    trace_model,
    write_cross_kv,
)
from snugllm.layers.encoder import PATCHES, Encoder, add_positions
from snugllm.layers.linear import project, projection
from snugllm.layers.mlp import ACTIVATIONS, MLP
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope
from snugllm.models.family import Variant
from snugllm.models.llama import count_layers

_FRAMES = Rows("frames")
_NORM = Norm("layer", 1e-5)
_LAYER_NORMS = ("self_attn_layer_norm", "final_layer_norm")
_TAPS = 3


def trace(root: Scope, variant: Variant) -> Model:
    """The decoder cannot run without the encoder, so that is there whatever the modalities."""
    config = variant.config
    config.require_off("scale_embedding")
    attention, mlp = _layer(config, "decoder")
    decoder = Decoder(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("d_model"),
        layers=(LayerKind(None),) * count_layers(config, "decoder_layers"),
        attention=attention,
        mlp=mlp,
        norm=_NORM,
        tied=config.flag("tie_word_embeddings", True),
        names=DecoderNames(
            body="model.decoder",
            head="proj_out",
            final_norm="layer_norm",
            attention_norm=_LAYER_NORMS[0],
            mlp_norm=_LAYER_NORMS[1],
        ),
        learned_positions=config.count("max_target_positions", 448),
        cross=CrossAttention(
            replace(attention, name="encoder_attn"),
            "encoder_attn_layer_norm",
            config.count("max_source_positions", 1500),
        ),
    )
    return trace_model(root, decoder, {"audio": _audio(root, config, decoder)})


def _layer(config: Section, side: str) -> tuple[Attention, MLP]:
    heads = read_heads(config, config.count("d_model"), f"{side}_attention_heads")
    activation = config.choice("activation_function", ACTIVATIONS, "gelu")
    return (
        Attention(heads, input_biases=(True, False, True), output="out_proj", output_bias=True),
        MLP(config.count(f"{side}_ffn_dim"), activation, True, None, "fc1", "fc2"),
    )


def _audio(root: Scope, config: Section, decoder: Decoder) -> Program:
    """`mel` holds each frame with its neighbours, and `taps` the frames of each strided step."""
    ops, at, width = root.ops, root / "model.encoder", decoder.hidden_size
    num_bins = config.count("num_mel_bins", 80)
    x = ops.floats("mel", _FRAMES, num_bins * _TAPS)
    x = project(at, x, projection(at / "conv1", (width, num_bins, _TAPS), True), activation="gelu")
    x = ops.take_rows(x, ops.indices("taps", PATCHES, _TAPS))
    kernel, bias = projection(at / "conv2", (width, width, _TAPS), True)
    x = project(at, x, (replace(kernel, channels_last=True), bias), activation="gelu")
    x = add_positions(at, x, "embed_positions.weight", config.count("max_source_positions", 1500))
    attention, mlp = _layer(config, "encoder")
    encoder = Encoder(count_layers(config, "encoder_layers"), attention, mlp, _NORM, _LAYER_NORMS)
    write_cross_kv(root, decoder, encoder(at / "layers", x, at / "layer_norm"))
    return ops.finish(None)
