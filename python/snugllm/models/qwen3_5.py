"""Qwen3.5, dense or routed: gated delta rules, with gated attention in every fourth layer."""

from collections.abc import Callable
from dataclasses import replace

from snugllm.config.section import Section
from snugllm.graph.model import Model
from snugllm.graph.ops import Multiply
from snugllm.graph.recurrent import DeltaHeads
from snugllm.graph.values import Value
from snugllm.layers.attention import read_heads
from snugllm.layers.decoder import Decoder, trace_model
from snugllm.layers.experts import read_routed_mlp
from snugllm.layers.gated_attention import GatedAttention
from snugllm.layers.layer import Layer, Norms
from snugllm.layers.linear import linear
from snugllm.layers.mlp import ACTIVATIONS, MLP
from snugllm.layers.norm import Norm
from snugllm.layers.prediction import PredictionHead
from snugllm.layers.recurrent import DeltaNet, Filter, attending_layers, count_taps
from snugllm.layers.rotary import read_rotary, rope_settings
from snugllm.layers.scope import Scope
from snugllm.models import llama
from snugllm.models.family import Variant
from snugllm.models.qwen3_vl import tower

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}
_TEXT_RENAMES = ((r"^model\.language_model\.", "model."),)
_UNUSED = ["mtp", "model.visual"]


def trace_text(root: Scope, variant: Variant) -> Model:
    return trace_model(root, read_decoder(variant.config, variant), {}, _TEXT_RENAMES, _UNUSED)


def trace(root: Scope, variant: Variant) -> Model:
    """The tower is Qwen3-VL's, and feeds the embedding alone."""
    config, sees = variant.config, bool(variant.modalities & {"image", "video"})
    decoder = read_decoder(config.child("text_config"), variant, spatial=sees)
    decoder = replace(decoder, tied=decoder.tied or config.flag("tie_word_embeddings"))
    decoder = decoder.named("model.language_model", "lm_head")
    if not sees:
        return trace_model(root, decoder, unused=_UNUSED)
    vision = tower(root / "model.visual", config.child("vision_config"), decoder.hidden_size, [])
    return trace_model(root, decoder, {"vision": vision}, unused=["mtp"])


def read_decoder(config: Section, variant: Variant, *, spatial: bool = False) -> Decoder:
    """With `spatial`, a token has three positions, as images need. In text they are all equal."""
    config = config.with_defaults(_DEFAULTS)
    norms = Norms(replace(llama.read_norm(config), offset=1.0))
    attention, recurrent = _attention(config, norms.norm, spatial), _delta_net(config)
    period, ffn = config.count("full_attention_interval", 4), _ffn(config)
    default = [(index + 1) % period == 0 for index in range(llama.count_layers(config))]
    attends = attending_layers(config, default, "linear_attention")
    layers = (Layer(attention if each else recurrent, ffn, norms) for each in attends)
    head = PredictionHead(Layer(attention, ffn, norms)) if variant.predicts_ahead else None
    return replace(llama.read_decoder(config, layers), prediction_head=head)


def _attention(config: Section, norm: Norm, spatial: bool) -> GatedAttention:
    heads, bias = read_heads(config, config.count("hidden_size")), config.flag("attention_bias")
    rope = rope_settings(config)
    sections = rope.get("mrope_section", [11, 11, 10]) if spatial else None
    values = {**rope.values, "mrope_section": sections, "mrope_interleaved": spatial}
    rotary = read_rotary(replace(rope, values=values), heads.size)
    return GatedAttention(
        heads, input_biases=(bias,) * 3, output_bias=bias, head_norm=norm, rotary=rotary
    )


def _delta_net(config: Section) -> DeltaNet:
    heads = DeltaHeads(
        config.count("linear_num_key_heads", 16),
        config.count("linear_key_head_dim", 128),
        config.count("linear_num_value_heads", 32),
        config.count("linear_value_head_dim", 128),
    )
    if heads.num_value_heads % heads.num_key_heads:
        expected = f"a multiple of linear_num_key_heads ({heads.num_key_heads})"
        raise config.invalid("linear_num_value_heads", expected)
    taps = count_taps(config, "linear_conv_kernel_dim", 4)
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    return DeltaNet(heads, Filter(taps, activation=activation), llama.read_norm(config))


def _ffn(config: Section) -> Callable[[Scope, Value], Value]:
    if not config.has("moe_intermediate_size"):
        return llama.read_mlp(config)
    routed = read_routed_mlp(config, "moe_intermediate_size")
    names = (f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down"))
    mlp = MLP(config.count("shared_expert_intermediate_size"), routed.activation, False, *names)

    def shared(at: Scope, x: Value) -> Value:
        gate = linear(replace(at, role="router") / "mlp.shared_expert_gate", x, 1, bias=False)
        return at.ops.emit(Multiply(mlp(at, x), gate, "sigmoid"))

    return replace(routed, shared=shared)
