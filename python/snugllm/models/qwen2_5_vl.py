"""Qwen2.5-VL: a windowed vision tower at the image's own size, and Qwen2 with M-RoPE."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.graph.model import Model
from snugllm.graph.ops import TakeRows
from snugllm.graph.program import Program
from snugllm.layers.attention import Attention, read_heads
from snugllm.layers.decoder import trace_model
from snugllm.layers.encoder import FEATURES, PATCHES, Encoder, embed_patches
from snugllm.layers.linear import linear
from snugllm.layers.mlp import ACTIVATIONS, MLP
from snugllm.layers.norm import Norm
from snugllm.layers.rotary import rope_settings
from snugllm.layers.scope import Scope
from snugllm.models.family import Variant
from snugllm.models.llama import count_layers, qwen2

_TEXT_DEFAULTS = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
_VISION_DEFAULTS = {"depth": 32, "hidden_size": 1280, "num_heads": 16}
_RENAMES = ((r"^model\.language_model\.", "model."), (r"^model\.visual\.", "visual."))


def trace(root: Scope, variant: Variant) -> Model:
    config = variant.config
    text = config.child("text_config") if config.has("text_config") else config
    rope_settings(text).counts("mrope_section")
    decoder = qwen2(text.with_defaults(_TEXT_DEFAULTS))
    decoder = replace(decoder, tied=decoder.tied or config.flag("tie_word_embeddings"))
    if not variant.modalities & {"image", "video"}:
        return trace_model(root, decoder, {}, _RENAMES, ["visual"])
    vision = config.child("vision_config").with_defaults(_VISION_DEFAULTS)
    encoders = {"vision": _vision(root / "visual", vision, decoder.hidden_size)}
    return trace_model(root, decoder, encoders, _RENAMES)


def _vision(at: Scope, config: Section, text_width: int) -> Program:
    """Patches arrive window by window, and `blocks` puts the merged ones back in reading order."""
    ops, width, patch = at.ops, config.count("hidden_size"), config.count("patch_size", 14)
    heads = read_heads(config, width, "num_heads")
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    encoder = Encoder(
        count_layers(config, "depth"),
        Attention(heads, "attn", "stacked", ("qkv",), (True,), "proj", True),
        MLP(config.count("intermediate_size", 3420), activation, bias=True),
        Norm("rms", 1e-6),
        ("norm1", "norm2"),
    )
    unwindowed = config.counts("fullatt_block_indexes", [7, 15, 23, 31])
    kernel_shape = (width, 3, config.count("temporal_patch_size", 2), patch, patch)
    x = encoder(
        at / "blocks",
        embed_patches(at / "patch_embed.proj", kernel_shape, bias=False),
        at / "merger.ln_q",
        lambda layer: "segments" if layer in unwindowed else "windows",
        ops.floats("rotary", PATCHES, heads.size),
    )
    blocks = ops.indices("blocks", FEATURES, config.count("spatial_merge_size", 2) ** 2)
    x = ops.emit(TakeRows(x, blocks))
    x = linear(at / "merger.mlp.0", x, x.width, bias=True, activation="gelu")
    return ops.finish(linear(at / "merger.mlp.2", x, text_width, bias=True))
