"""The one decoder, of which every family's language model is a configuration."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from snugllm.graph.model import LOGITS, MEDIA, OUTPUTS, TOKENS, KVGroup, Model, Rotary, Shard
from snugllm.graph.program import Program
from snugllm.graph.values import Value
from snugllm.graph.weights import WeightSpec
from snugllm.layers.attention import Attention
from snugllm.layers.linear import gather, project
from snugllm.layers.mlp import MLP
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope
from snugllm.layers.split import split_width


@dataclass(frozen=True)
class LayerKind:
    """What may differ between one layer's attention and the next one's."""

    rotary: Rotary | None
    window: int | None = None


@dataclass(frozen=True)
class CrossAttention:
    """A second attention in each layer, over keys and values that an encoder wrote."""

    attention: Attention
    norm: str
    num_tokens: int


@dataclass(frozen=True)
class DecoderNames:
    body: str = "model"
    """Holds all the others but `head`."""
    head: str = "lm_head"
    embedding: str = "embed_tokens"
    positions: str = "embed_positions"
    final_norm: str = "norm"
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    output_norms: tuple[str, str] | None = None
    """Where the outputs of attention and of the MLP are normalised too, before they are added."""


@dataclass(frozen=True)
class Decoder:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerKind, ...]
    attention: Attention
    mlp: MLP
    norm: Norm
    tied: bool
    names: DecoderNames = DecoderNames()
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    learned_positions: int | None = None
    cross: CrossAttention | None = None

    def named(self, body: str, head: str) -> "Decoder":
        return replace(self, names=replace(self.names, body=body, head=head))

    @property
    def windows(self) -> list[int | None]:
        """The window of each self-attention KV group. Cross attention is the group after them."""
        return sorted({layer.window for layer in self.layers}, key=lambda window: window or 0)

    @property
    def rotaries(self) -> dict[Rotary, str]:
        """The input that carries each table."""
        distinct = dict.fromkeys(layer.rotary for layer in self.layers if layer.rotary)
        return {rotary: f"rotary.{index}" for index, rotary in enumerate(distinct)}

    def kv_groups(self, shard: Shard) -> tuple[KVGroup, ...]:
        size = self.attention.heads.size
        num_heads = len(self.attention.heads.split(shard)[1].own) // size
        groups = [
            KVGroup(sum(layer.window == window for layer in self.layers), num_heads, size, window)
            for window in self.windows
        ]
        if self.cross:
            groups.append(KVGroup(len(self.layers), num_heads, size, None, self.cross.num_tokens))
        return tuple(groups)


def trace_model(
    root: Scope,
    decoder: Decoder,
    encoders: Mapping[str, Program] | None = None,
    renames: Sequence[tuple[str, str]] = (),
    unused: Sequence[str] = (),
) -> Model:
    """Joins a decoder to encoders that were traced from the same `root`.

    `unused` names the subtrees of the checkpoint that may be present and are not read.
    """
    takes_media = any(encoder.output for encoder in (encoders or {}).values())
    body = _trace_body(root.new_program(), decoder, takes_media)
    head = _trace_head(root.new_program(), decoder)
    subtrees = [*unused, *([decoder.names.head] if decoder.tied else [])]
    patterns = [r"^.*\.rotary_emb\.inv_freq$"]
    patterns += [rf"^{re.escape(name)}\..*$" for name in subtrees]
    if root.left_to_rank_zero:
        patterns.append(f"^(?:{'|'.join(map(re.escape, root.left_to_rank_zero))})$")
    return Model(
        decoder=body,
        head=head,
        kv_groups=decoder.kv_groups(root.shard),
        vocab_size=decoder.vocab_size,
        hidden_size=decoder.hidden_size,
        rotaries={name: rotary for rotary, name in decoder.rotaries.items()},
        encoders=encoders or {},
        renames=tuple(renames),
        unused=tuple(patterns),
    )


def write_cross_kv(root: Scope, decoder: Decoder, encoded: Value) -> None:
    """Ends an encoder by storing the keys and values that each decoder layer attends to."""
    assert decoder.cross
    layers = replace(root, role="linear") / decoder.names.body / "layers"
    for index in range(len(decoder.layers)):
        _, *projections = decoder.cross.attention.projections(layers / index, encoded.width)
        packed = project(root, encoded, *projections)
        keys, vals = packed.split(packed.width // 2, packed.width // 2)
        root.ops.write_kv(keys, vals, len(decoder.windows), index)


def _vocabulary(root: Scope, decoder: Decoder, *, head: bool) -> WeightSpec:
    names = decoder.names
    if head and not decoder.tied:
        at = replace(root, role="head") / names.head
    else:
        at = replace(root, role="embedding") / names.body / names.embedding
    rows = split_width(decoder.vocab_size, root.shard).own
    return at.matrix("weight", (decoder.vocab_size, decoder.hidden_size), (rows,))


def _embed(root: Scope, decoder: Decoder, takes_media: bool) -> Value:
    ops, width = root.ops, decoder.hidden_size
    table = _vocabulary(root, decoder, head=False)
    first_id = table.rows[0].start if table.rows else 0
    x = ops.embed(ops.indices("token_ids", TOKENS), table, decoder.embedding_scale, first_id)
    if root.shard.size > 1:
        ops.all_reduce(x)
    if takes_media:
        ops.put_rows(x, ops.floats("media", MEDIA, width), ops.indices("media_rows", MEDIA))
    if decoder.learned_positions:
        at = root / decoder.names.body / decoder.names.positions
        positions = at.matrix("weight", (decoder.learned_positions, width))
        x = ops.add(x, ops.embed(ops.indices("positions", TOKENS), positions))
    return x


def _trace_body(root: Scope, decoder: Decoder, takes_media: bool) -> Program:
    ops, names, norm, attention = root.ops, decoder.names, decoder.norm, decoder.attention
    width, scale, windows = decoder.hidden_size, decoder.residual_scale, decoder.windows
    body = replace(root, role="linear") / names.body
    tables: dict[Rotary | None, Value] = {
        rotary: ops.floats(name, TOKENS, 2 * len(rotary.inverse_frequencies))
        for rotary, name in decoder.rotaries.items()
    }
    layers_in_group = [0] * len(windows)

    residual = _embed(root, decoder, takes_media)
    x = norm(body / "layers" / 0 / names.attention_norm, residual)
    for index, kind in enumerate(decoder.layers):
        at, is_last = body / "layers" / index, index == len(decoder.layers) - 1
        group = windows.index(kind.window)
        queries, keys, vals = attention.qkv(at, x, tables.get(kind.rotary))
        ops.write_kv(keys, vals, group, layers_in_group[group])
        x = ops.paged_attention(queries, group, layers_in_group[group], attention.scale)
        layers_in_group[group] += 1

        final = attention
        if cross := decoder.cross:
            residual, x = norm.of_sum(at / cross.norm, residual, attention.join(at, x, width))
            final = cross.attention
            queries = project(at, x, final.projections(at, width)[0])
            x = ops.paged_attention(queries, len(windows), index, final.scale)
        if is_last:
            # From here on no row looks at another, so only those with an output go on.
            rows = ops.indices("output_rows", OUTPUTS)
            x, residual = ops.take_rows(x, rows), ops.take_rows(residual, rows)

        x = final.join(at, x, width)
        if names.output_norms:
            x = norm(at / names.output_norms[0], x)
        residual, x = norm.of_sum(at / names.mlp_norm, residual, x, scale)
        x = decoder.mlp(at, x)
        if names.output_norms:
            x = norm(at / names.output_norms[1], x)
        following = names.final_norm if is_last else f"layers.{index + 1}.{names.attention_norm}"
        residual, x = norm.of_sum(body / following, residual, x, scale)
    return ops.finish(x)


def _trace_head(root: Scope, decoder: Decoder) -> Program:
    hidden = root.ops.floats("hidden", LOGITS, decoder.hidden_size)
    weight = _vocabulary(root, decoder, head=True)
    logits = root.ops.linear(hidden, [weight], scale=decoder.logit_scale)
    return root.ops.finish(gather(root, logits, split_width(decoder.vocab_size, root.shard)))
