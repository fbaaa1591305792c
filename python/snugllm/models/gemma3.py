"""Gemma 3: windowed and global layers, with SigLIP for images."""

from dataclasses import replace

import numpy as np

from snugllm.config.section import Section
from snugllm.graph.model import Model
from snugllm.graph.ops import Linear, MeanRows, Projection
from snugllm.graph.program import Program
from snugllm.graph.weights import FloatType
from snugllm.layers.attention import Attention
from snugllm.layers.decoder import Decoder, trace_model
from snugllm.layers.encoder import FEATURES
from snugllm.layers.layer import Layer, Norms
from snugllm.layers.mlp import ACTIVATIONS
from snugllm.layers.norm import Norm
from snugllm.layers.rotary import read_rotary, rope_settings
from snugllm.layers.scope import Scope
from snugllm.models import llama
from snugllm.models.family import Variant
from snugllm.models.siglip import patches_per_side, siglip

# Published files leave out the values that equal these.
TEXT_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
NORMS = (
    "input_layernorm",
    "pre_feedforward_layernorm",
    "post_attention_layernorm",
    "post_feedforward_layernorm",
)
_RENAMES = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\b", "language_model.lm_head"),
    (r"^model\.(vision_tower|multi_modal_projector)\.", r"\1."),
    (r"^vision_tower\.(?!vision_model\.)", "vision_tower.vision_model."),
)


def trace_text(root: Scope, variant: Variant) -> Model:
    return trace_model(root, _decoder(variant.config, variant.dtype))


def trace(root: Scope, variant: Variant) -> Model:
    config = variant.config
    decoder = _decoder(config.child("text_config"), variant.dtype)
    decoder = replace(decoder, tied=config.flag("tie_word_embeddings", decoder.tied))
    decoder = decoder.named("language_model.model", "language_model.lm_head")
    if "image" not in variant.modalities:
        return trace_model(root, decoder, {}, _RENAMES, ["vision_tower", "multi_modal_projector"])
    vision = _vision(root, config, decoder.hidden_size)
    return trace_model(root, decoder, {"vision": vision}, _RENAMES)


def _decoder(config: Section, dtype: FloatType) -> Decoder:
    config = config.with_defaults(TEXT_DEFAULTS)
    config.require_off(
        "final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"
    )
    norms = Norms(replace(llama.read_norm(config), offset=1.0), *NORMS)
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    mlp = replace(llama.read_mlp(config), activation=activation)
    layers = (Layer(mixer, mlp, norms) for mixer in _mixers(config, norms.norm))
    decoder = llama.read_decoder(config, layers)
    return replace(decoder, embedding_scale=rounded(decoder.hidden_size**0.5, dtype))


def _mixers(config: Section, norm: Norm) -> list[Attention]:
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    full = replace(llama.read_attention(config), head_norm=norm, custom_scale=scale)
    by_type = config.child("rope_parameters")
    far = by_type.child("full_attention")
    base = far.number("rope_theta", config.number("rope_theta", 1e6))
    if config.get("rope_scaling"):
        far = rope_settings(config)
    near = by_type.child("sliding_attention")
    full = replace(full, rotary=read_rotary(far, full.heads.size, base))
    rotary = read_rotary(near, full.heads.size, config.number("rope_local_base_freq", 1e4))
    windowed = replace(full, rotary=rotary, window=config.count("sliding_window", 4096))
    period = config.count("sliding_window_pattern", 6)
    slides = [(index + 1) % period > 0 for index in range(llama.count_layers(config))]
    return [windowed if each else full for each in llama.sliding_layers(config, slides)]


def rounded(value: float, dtype: FloatType) -> float:
    """The model was trained with its embedding scale rounded to the type of its weights."""
    if dtype != "bfloat16":
        return float(np.dtype(dtype).type(value))
    fraction, exponent = np.frexp(value)
    return float(np.ldexp(np.round(fraction * 256) / 256, exponent))


def _vision(root: Scope, config: Section, text_width: int) -> Program:
    ops, vision, at = root.ops, config.child("vision_config"), root / "multi_modal_projector"
    x = siglip(root / "vision_tower.vision_model", vision)
    pooled = patches_per_side(vision) ** 2 // config.count("mm_tokens_per_image", 256)
    x = ops.emit(MeanRows(x, ops.indices("blocks", FEATURES, pooled)))
    x = Norm("rms", vision.number("layer_norm_eps", 1e-6), 1.0)(at / "mm_soft_emb_norm", x)
    stored = at.matrix("mm_input_projection_weight", (x.width, text_width))
    weight = replace(stored, shape=stored.shape[::-1], transposed=True)
    return ops.finish(ops.emit(Linear(x, (Projection(weight),))))
