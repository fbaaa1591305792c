"""Whisper: an audio encoder that fills the cache which its decoder attends across to."""

from dataclasses import KW_ONLY, replace

from snugllm.config.section import Section
from snugllm.graph.model import KVGroup, Model, Shard
from snugllm.graph.ops import PagedAttention, Projection, TakeRows
from snugllm.graph.program import Program
from snugllm.graph.values import Rows, Value
from snugllm.layers.attention import Attention, read_heads, write_kv
from snugllm.layers.decoder import Decoder, DecoderNames, trace_model
from snugllm.layers.encoder import PATCHES, Encoder, add_positions
from snugllm.layers.layer import Layer, Mixer, Norms, Stream
from snugllm.layers.linear import project, projection
from snugllm.layers.mlp import ACTIVATIONS, MLP
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope
from snugllm.models.family import Variant
from snugllm.models.llama import count_layers
from snugllm.record import record

_FRAMES = Rows("frames")
_NORM = Norm("layer", 1e-5)
_LAYER_NORMS = ("self_attn_layer_norm", "final_layer_norm")
_TAPS = 3


@record
class _CrossAttention(Attention):
    """Attends to the keys and values that the encoder wrote."""

    _: KW_ONLY
    num_tokens: int

    def cache(self, shard: Shard) -> KVGroup:
        return replace(super().cache(shard), cross_tokens=self.num_tokens)

    def mix(self, at: Scope, x: Value, stream: Stream) -> Value:
        queries = project(at, x, self.projections(at, x.width)[0])
        return at.ops.emit(PagedAttention(queries, *stream.claim(self.cache(at.shard)), self.scale))


@record
class _Layer(Layer):
    cross: _CrossAttention

    def mixers(self) -> dict[str, Mixer]:
        return super().mixers() | {"encoder_attn_layer_norm": self.cross}


def trace(root: Scope, variant: Variant) -> Model:
    """The decoder cannot run without the encoder, so that is there whatever the modalities."""
    config = variant.config
    config.require_off("scale_embedding")
    attention, mlp = _layer(config, "decoder")
    num_tokens = config.count("max_source_positions", 1500)
    cross = replace(_CrossAttention(**vars(attention), num_tokens=num_tokens), name="encoder_attn")
    layer = _Layer(attention, mlp, Norms(_NORM, *_LAYER_NORMS), cross)
    decoder = Decoder(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("d_model"),
        layers=(layer,) * count_layers(config, "decoder_layers"),
        tied=config.flag("tie_word_embeddings", True),
        names=DecoderNames(body="model.decoder", head="proj_out", final_norm="layer_norm"),
        learned_positions=config.count("max_target_positions", 448),
    )
    return trace_model(root, decoder, {"audio": _audio(root, config, decoder, cross)})


def _layer(config: Section, side: str) -> tuple[Attention, MLP]:
    heads = read_heads(config, config.count("d_model"), f"{side}_attention_heads")
    activation = config.choice("activation_function", ACTIVATIONS, "gelu")
    mlp = MLP(config.count(f"{side}_ffn_dim"), activation, True, None, "fc1", "fc2")
    biases = (True, False, True)
    return Attention(heads, input_biases=biases, output="out_proj", output_bias=True), mlp


def _audio(root: Scope, config: Section, decoder: Decoder, cross: _CrossAttention) -> Program:
    """`mel` holds each frame with its neighbours, and `taps` the frames of each strided step."""
    ops, at, width = root.ops, root / "model.encoder", decoder.hidden_size
    num_bins = config.count("num_mel_bins", 80)
    x = ops.floats("mel", _FRAMES, num_bins * _TAPS)
    x = project(at, x, projection(at / "conv1", (width, num_bins, _TAPS), True), activation="gelu")
    x = ops.emit(TakeRows(x, ops.indices("taps", PATCHES, _TAPS)))
    kernel, bias = projection(at / "conv2", (width, width, _TAPS), True)
    x = project(at, x, Projection(replace(kernel, channels_last=True), bias), activation="gelu")
    x = add_positions(at, x, "embed_positions.weight", cross.num_tokens)
    num_layers = count_layers(config, "encoder_layers")
    encoder = Encoder(num_layers, *_layer(config, "encoder"), _NORM, _LAYER_NORMS)
    x = encoder(at / "layers", x, at / "layer_norm")
    layers = replace(root, role="linear") / decoder.names.body / "layers"
    group = decoder.caches(root.shard).index(cross.cache(root.shard))
    for index in range(len(decoder.layers)):
        packed = project(root, x, *cross.projections(layers / index, width)[1:])
        keys, vals = packed.split(packed.width // 2, packed.width // 2)
        write_kv(root, keys, vals, group, index)
    return ops.finish(None)
