"""Qwen3-VL: Qwen3 with interleaved M-RoPE, and a tower that also feeds its first layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from snugllm.config.section import Section
from snugllm.graph.model import Model
from snugllm.graph.ops import Add, Embed, JoinColumns, Multiply, TakeRows
from snugllm.graph.program import Program
from snugllm.graph.values import Value
from snugllm.layers.attention import Attention, read_heads
from snugllm.layers.decoder import Decoder, trace_model
from snugllm.layers.encoder import FEATURES, PATCHES, Encoder, embed_patches
from snugllm.layers.linear import linear
from snugllm.layers.mlp import ACTIVATIONS, MLP
from snugllm.layers.norm import Norm
from snugllm.layers.rotary import rope_settings
from snugllm.layers.scope import Scope
from snugllm.models.family import Variant
from snugllm.models.llama import count_layers, qwen3
from snugllm.models.qwen3_moe import qwen3_moe

_ROPE_DEFAULTS = {"mrope_section": [24, 20, 20]}
_VISION_DEFAULTS = {"depth": 27, "hidden_size": 1152, "num_heads": 16}
_NORM = Norm("layer", 1e-6)
_CORNERS = 4


def trace(root: Scope, variant: Variant) -> Model:
    return _trace(root, variant, qwen3)


def trace_moe(root: Scope, variant: Variant) -> Model:
    return _trace(root, variant, partial(qwen3_moe, renormalise=True))


def _trace(root: Scope, variant: Variant, read: Callable[[Section], Decoder]) -> Model:
    config = variant.config
    text = config.child("text_config").with_defaults({"rope_theta": 5e5})
    rope = {**_ROPE_DEFAULTS, **rope_settings(text).values, "mrope_interleaved": True}
    decoder = read(replace(text, values={**text.values, "rope_scaling": rope}))
    decoder = replace(decoder, tied=decoder.tied or config.flag("tie_word_embeddings"))
    decoder = decoder.named("model.language_model", "lm_head")
    if not variant.modalities & {"image", "video"}:
        return trace_model(root, decoder, unused=["model.visual"])
    vision = config.child("vision_config")
    taps = vision.counts("deepstack_visual_indexes", [8, 16, 24])
    if len(taps) >= len(decoder.layers):
        raise vision.invalid("deepstack_visual_indexes", "fewer than the text model's layers")
    encoders = {"vision": tower(root / "model.visual", vision, decoder.hidden_size, taps)}
    return trace_model(root, decoder, encoders)


def tower(at: Scope, config: Section, text_width: int, taps: list[int]) -> Program:
    """Gives each cell's embedding and, beside it, what each of the blocks `taps` makes of it."""
    config = config.with_defaults(_VISION_DEFAULTS)
    ops, width, patch = at.ops, config.count("hidden_size"), config.count("patch_size", 16)
    heads, depth = read_heads(config, width, "num_heads"), count_layers(config, "depth")
    if len(set(taps) & set(range(depth))) < len(taps):
        raise config.invalid("deepstack_visual_indexes", f"distinct blocks, below depth ({depth})")
    activation = config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh")
    up, down = "mlp.linear_fc1", "mlp.linear_fc2"
    encoder = Encoder(
        depth,
        Attention(heads, "attn", "stacked", ("qkv",), (True,), "proj", True),
        MLP(config.count("intermediate_size", 4304), activation, True, None, up, down),
        _NORM,
        ("norm1", "norm2"),
    )
    blocks = ops.indices("blocks", FEATURES, config.count("spatial_merge_size", 2) ** 2)
    merge, tapped = partial(_merge, width=text_width), []

    def tap(index: int, x: Value) -> None:
        if index in taps:
            merger = at / "deepstack_merger_list" / taps.index(index)
            tapped.append(merge(merger, _NORM(merger / "norm", ops.emit(TakeRows(x, blocks)))))

    kernel_shape = (width, 3, config.count("temporal_patch_size", 2), patch, patch)
    x = embed_patches(at / "patch_embed.proj", kernel_shape, bias=True)
    x = _add_resized_positions(at, x, config.count("num_position_embeddings", 2304))
    rotation = ops.floats("rotary", PATCHES, heads.size)
    x = encoder(at / "blocks", x, at / "merger.norm", rotation=rotation, tap=tap)
    x = merge(at / "merger", ops.emit(TakeRows(x, blocks)))
    return ops.finish(ops.emit(JoinColumns((x, *tapped))) if tapped else x)


def _add_resized_positions(at: Scope, x: Value, num_positions: int) -> Value:
    """Each patch takes its `shares` of the four nearest rows of a learned grid."""
    ops, table = at.ops, at.matrix("pos_embed.weight", (num_positions, x.width))
    shares = ops.floats("shares", PATCHES, _CORNERS)
    for corner in range(_CORNERS):
        rows = ops.emit(Embed(ops.indices(f"corner.{corner}", PATCHES), table))
        x = ops.emit(Add(x, ops.emit(Multiply(rows, shares.columns(corner, 1)))))
    return x


def _merge(at: Scope, cells: Value, width: int) -> Value:
    x = linear(at / "linear_fc1", cells, cells.width, bias=True, activation="gelu")
    return linear(at / "linear_fc2", x, width, bias=True)
