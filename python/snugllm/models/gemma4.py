"""The text side of Gemma 4. Its vision and audio towers are left unread."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from snugllm.config.section import Section
from snugllm.graph import ops
from snugllm.graph.model import OUTPUTS, Model
from snugllm.graph.values import Value
from snugllm.graph.weights import FloatType
from snugllm.layers.attention import Attention, read_heads
from snugllm.layers.decoder import Decoder, SideTable, trace_model
from snugllm.layers.experts import RoutedMLP, read_router
from snugllm.layers.layer import Layer, Norms, Stream
from snugllm.layers.linear import linear
from snugllm.layers.mlp import ACTIVATIONS, MLP
from snugllm.layers.norm import Norm
from snugllm.layers.rotary import read_rotary
from snugllm.layers.scope import Scope
from snugllm.layers.shared_attention import SharedAttention
from snugllm.models import gemma3, llama
from snugllm.models.family import Variant
from snugllm.record import record

_DEFAULTS = {
    **gemma3.TEXT_DEFAULTS,
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    },
}
_UNIFIED_DEFAULTS = {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
_TOWERS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
_BODY = "model.language_model"
# A text-only export may keep its tensors directly under `model.`.
_RENAMES = ((rf"^model\.(?!(language_model|{'|'.join(_TOWERS)})\.)", f"{_BODY}."),)
# Of each of the two parts of a layer's own embedding.
_SIDE_SHARE = 0.5**0.5
_PER_LAYER_SIZES = {"head_dim", "num_key_value_heads"}


@record
class _Layer(Layer):
    """After its ffn it may mix in an embedding of its own. Then it scales all that it passes on."""

    index: int
    fills_last_cache: bool
    """The layers after it only read caches, so only the output rows need them."""
    side_width: int
    mlp: MLP
    experts: RoutedMLP | None

    def __call__(self, at: Scope, stream: Stream, is_last: bool) -> None:
        ffn = partial(self._with_experts, stream, self.experts) if self.experts else self.mlp
        Layer(self.mixer, ffn, self.norms)(at, stream, self.fills_last_cache)
        x = stream.settled(at)
        if self.side_width:
            gate = linear(at / "per_layer_input_gate", x, self.side_width, bias=False)
            x = at.ops.emit(ops.Multiply(self._side_input(at, stream), gate, self.mlp.activation))
            x = linear(at / "per_layer_projection", x, stream.residual.width, bias=False)
            stream.branch = self.norms.norm(at / "post_per_layer_input_norm", x)
        at.ops.emit(ops.Scale(stream.settled(at), at.vector("layer_scalar", 1)))

    def _with_experts(self, stream: Stream, experts: RoutedMLP, at: Scope, x: Value) -> Value:
        """The dense MLP, the experts and their router each normalise the residual their own way."""
        norm, residual = self.norms.norm, stream.residual
        dense = norm(at / "post_feedforward_layernorm_1", self.mlp(at, x))
        gains = at.vector("router.scale", x.width)
        routing = at.ops.emit(ops.Norm(residual, False, gains, None, norm.eps))
        x = experts(at, norm(at / "pre_feedforward_layernorm_2", residual), routing)
        return at.ops.emit(ops.Add(dense, norm(at / "post_feedforward_layernorm_2", x)))

    def _side_input(self, at: Scope, stream: Stream) -> Value:
        """This layer's columns of the token's side row, and of a projection of its embedding."""
        width, body = self.side_width, replace(at, prefix=f"{_BODY}.")
        if self.fills_last_cache:
            rows = at.ops.indices("output_rows", OUTPUTS)
            stream.kept = [at.ops.emit(ops.TakeRows(each, rows)) for each in stream.kept]
        embedding, side = stream.kept
        own = range(self.index * width, (self.index + 1) * width)
        shape = (side.width, embedding.width)
        weight = body.matrix("per_layer_model_projection.weight", shape, (own,))
        weight = replace(weight, name=f"{weight.name}[{self.index}]")
        x = at.ops.emit(
            ops.Linear(embedding, (ops.Projection(weight),), scale=embedding.width**-0.5)
        )
        x = self.norms.norm(body / "per_layer_projection_norm", x)
        return at.ops.emit(ops.Add(side.columns(own.start, width), x, _SIDE_SHARE))


def trace(root: Scope, variant: Variant) -> Model:
    config = variant.config
    text = config.child("text_config") if config.has("text_config") else config
    if "unified" in str(config.get("model_type")):
        text = text.with_defaults(_UNIFIED_DEFAULTS)
    decoder = _decoder(text.with_defaults(_DEFAULTS), variant.dtype).named(_BODY, "lm_head")
    decoder = replace(decoder, tied=config.flag("tie_word_embeddings", decoder.tied))
    unused = [f"model.{name}" for name in _TOWERS] + [
        f"{_BODY}.layers.{index}.self_attn.{name}"
        for index, layer in enumerate(decoder.layers)
        for name in ("k_proj", "v_proj", "k_norm", "v_norm")
        if isinstance(layer.mixer, SharedAttention)
    ]
    return trace_model(root, decoder, {}, _RENAMES, unused)


def _decoder(config: Section, dtype: FloatType) -> Decoder:
    if config.get("use_bidirectional_attention", "vision") != "vision":
        raise config.invalid("use_bidirectional_attention", "unset or 'vision'")
    norms = Norms(llama.read_norm(config), *gemma3.NORMS)
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    usual = MLP(config.count("intermediate_size"), activation)
    wide = replace(usual, width=usual.width * (1 + config.flag("use_double_wide_mlp")))
    mixers = list(_mixers(config, norms.norm))
    num_caches = sum(not isinstance(each, SharedAttention) for each in mixers)
    side_width = config.count("hidden_size_per_layer_input", 0, least=0)
    layers, experts = [], None
    if config.flag("enable_moe_block"):
        router = replace(
            read_router(config, "top_k_experts"),
            name="router.proj",
            logit_scale=config.count("hidden_size") ** -0.5,
            expert_scales="router.per_expert_scale",
        )
        experts = RoutedMLP(router, config.count("moe_intermediate_size"), activation, "experts")
    for index, mixer in enumerate(mixers):
        mlp = usual if index < num_caches else wide
        layers.append(
            _Layer(mixer, mlp, norms, index, index == num_caches - 1, side_width, mlp, experts)
        )
    decoder = llama.read_decoder(config, layers)
    decoder = replace(decoder, embedding_scale=gemma3.rounded(decoder.hidden_size**0.5, dtype))
    if config.has("final_logit_softcapping"):
        decoder = replace(decoder, logit_cap=config.number("final_logit_softcapping"))
    if not side_width:
        return decoder
    shape = (config.count("vocab_size_per_layer_input", 262_144), side_width * len(layers))
    scale = gemma3.rounded(side_width**0.5, dtype) * _SIDE_SHARE
    return replace(decoder, side_table=SideTable("embed_tokens_per_layer", shape, scale))


def _mixers(config: Section, norm: Norm) -> Iterator[Attention]:
    count, bias = llama.count_layers(config), config.flag("attention_bias")
    slides = llama.sliding_layers(config, [(index + 1) % 6 > 0 for index in range(count)])
    slides[-1] = False
    first_shared = count - config.count("num_kv_shared_layers", 0, least=0)
    latest: dict[bool, Attention] = {}
    for index, windowed in enumerate(slides):
        heads = read_heads(_sized(config, index, windowed), config.count("hidden_size"))
        known = latest.get(windowed)
        if known and known.heads != heads:
            raise config.invalid("per_layer_config", "the same for all layers of one type")
        if index >= first_shared:
            if not known:
                raise config.invalid(
                    "num_kv_shared_layers", "few enough to leave each type a cache"
                )
            yield SharedAttention(**vars(known))
            continue
        kind = "sliding_attention" if windowed else "full_attention"
        rope = config.child("rope_parameters").child(kind)
        inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
        inputs = inputs[: 2 if config.flag("attention_k_eq_v") and not windowed else 3]
        latest[windowed] = known or Attention(
            heads,
            inputs=inputs,
            input_biases=(bias,) * len(inputs),
            output_bias=bias,
            head_norm=norm,
            value_norm_eps=norm.eps,
            custom_scale=1.0,
            rotary=read_rotary(rope, heads.size, 1e4 if windowed else 1e6),
            window=config.count("sliding_window") if windowed else None,
        )
        yield latest[windowed]


def _sized(config: Section, index: int, windowed: bool) -> Section:
    """With one layer's heads. Published files give the global ones, and re-saved files each's."""
    sizes: dict[str, object] = {}
    if "per_layer_config" in config.values:
        table = config.child("per_layer_config")
        for key in table.values:
            if str(key).lstrip("0") == str(index).lstrip("0"):
                sizes = dict(table.child(key).values)
        if not sizes.keys() <= _PER_LAYER_SIZES:
            raise config.invalid("per_layer_config", "limited to head_dim and num_key_value_heads")
    elif not windowed:
        sizes = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
            sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return replace(config, values={**config.values, **sizes})
