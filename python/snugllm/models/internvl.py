"""InternVL2 in its published layout: InternViT, a pixel shuffle, and usually InternLM2."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.graph.model import Model
from snugllm.graph.ops import Embed, PutRows, TakeRows
from snugllm.graph.program import Program
from snugllm.graph.values import Rows
from snugllm.layers.attention import Attention, read_heads
from snugllm.layers.decoder import Decoder, DecoderNames, trace_model
from snugllm.layers.encoder import FEATURES, PATCHES, Encoder, add_positions, embed_patches
from snugllm.layers.layer import Layer, Norms
from snugllm.layers.linear import linear
from snugllm.layers.mlp import ACTIVATIONS, MLP
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope
from snugllm.models import llama
from snugllm.models.family import Variant
from snugllm.models.siglip import patches_per_side

_TILES = Rows("tiles", within=PATCHES)


def _internlm2(config: Section) -> Decoder:
    usual, bias = llama.read_attention(config), config.flag("bias", True)
    attention = Attention(usual.heads, "attention", "grouped", ("wqkv",), (bias,), "wo", bias)
    gate, up, down = (f"feed_forward.{name}" for name in ("w1", "w3", "w2"))
    layer = Layer(
        replace(attention, rotary=usual.rotary),
        replace(llama.read_mlp(config), gate=gate, up=up, down=down),
        Norms(llama.read_norm(config), "attention_norm", "ffn_norm"),
    )
    decoder = llama.read_decoder(config, [layer] * llama.count_layers(config))
    return replace(decoder, names=DecoderNames(head="output", embedding="tok_embeddings"))


def trace(root: Scope, variant: Variant) -> Model:
    config, text = variant.config, variant.config.child("llm_config")
    readers = {"internlm2": _internlm2, "qwen2": llama.qwen2, "llama": llama.llama}
    decoder: Decoder = text.choice("model_type", readers)(text)
    decoder = decoder.named("language_model.model", f"language_model.{decoder.names.head}")
    if "image" not in variant.modalities:
        return trace_model(root, decoder, unused=["vision_model", "mlp1"])
    return trace_model(root, decoder, {"vision": _vision(root, config, decoder.hidden_size)})


def _vision(root: Scope, config: Section, text_width: int) -> Program:
    """`pixels` has a spare row before each tile, which its class token replaces."""
    ops, vision, at = root.ops, config.child("vision_config"), root / "vision_model"
    _require_common_variant(config, vision)
    width, patch = vision.count("hidden_size"), vision.count("patch_size")
    heads, bias = read_heads(vision, width), vision.flag("qkv_bias")
    activation = vision.choice("hidden_act", ACTIVATIONS, "gelu")
    kind = vision.choice("norm_type", {"layer_norm": "layer", "rms_norm": "rms"}, "rms_norm")
    encoder = Encoder(
        llama.count_layers(vision),
        Attention(heads, "attn", "stacked", ("qkv",), (bias,), "proj", True),
        MLP(vision.count("intermediate_size"), activation, True, None, "mlp.fc1", "mlp.fc2"),
        Norm(kind, vision.number("layer_norm_eps", 1e-6)),
        ("norm1", "norm2"),
        branch_scales=("ls1", "ls2"),
    )
    x = embed_patches(at / "embeddings.patch_embedding", (width, 3, patch, patch), bias=True)
    class_token = at.matrix("embeddings.class_embedding", (1, width))
    class_tokens = ops.emit(Embed(ops.indices("class_ids", _TILES), class_token))
    ops.emit(PutRows(x, class_tokens, ops.indices("class_rows", _TILES)))
    x = add_positions(at, x, "embeddings.position_embedding", patches_per_side(vision) ** 2 + 1)
    x = encoder(at / "encoder.layers", x, None)
    merge = round(1 / config.number("downsample_ratio", 0.5))
    x = ops.emit(TakeRows(x, ops.indices("blocks", FEATURES, merge**2)))
    x = Norm("layer", 1e-5)(root / "mlp1.0", x)
    x = linear(root / "mlp1.1", x, text_width, bias=True, activation="gelu")
    return ops.finish(linear(root / "mlp1.3", x, text_width, bias=True))


def _require_common_variant(config: Section, vision: Section) -> None:
    vision.require_off("qk_normalization")
    if not 1 / 64 <= config.number("downsample_ratio", 0.5) <= 1:
        raise config.invalid("downsample_ratio", "from 1/64 to 1")
    if config.get("select_layer", -1) != -1:
        raise config.invalid("select_layer", "-1, the last layer")
    size = vision.count("image_size")
    if config.count("force_image_size", size) != size:
        raise config.invalid("force_image_size", f"the vision tower's own image_size ({size})")
