"""A decoder: an embedding, the list of layers that its family builds, and a head."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace

from snugllm.graph.model import LOGITS, MEDIA, OUTPUTS, TOKENS, KVGroup, Model, Shard
from snugllm.graph.ops import Add, AllReduce, Embed, Linear, Projection, PutRows, SoftCap, TakeRows
from snugllm.graph.program import Program
from snugllm.graph.values import Value
from snugllm.graph.weights import WeightSpec
from snugllm.layers.encoder import add_positions
from snugllm.layers.layer import Layer, Stream
from snugllm.layers.linear import gather
from snugllm.layers.prediction import PredictionHead
from snugllm.layers.scope import Scope
from snugllm.layers.split import split_width
from snugllm.record import record


@record
class DecoderNames:
    body: str = "model"
    """Holds all the others but `head`."""
    head: str = "lm_head"
    embedding: str = "embed_tokens"
    positions: str = "embed_positions.weight"
    final_norm: str = "norm"


@record
class SideTable:
    """A second embedding, which the layers find in `Stream.kept`."""

    name: str
    shape: tuple[int, int]
    scale: float


@record
class Decoder:
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    tied: bool
    names: DecoderNames = DecoderNames()
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    learned_positions: int | None = None
    side_table: SideTable | None = None
    prediction_head: PredictionHead | None = None

    def named(self, body: str, head: str) -> "Decoder":
        return replace(self, names=replace(self.names, body=body, head=head))

    def caches(self, shard: Shard) -> list[KVGroup]:
        """The mixers' distinct caches, in their groups' order: whole, windowed, then cross."""
        found = (each.cache(shard) for layer in self.layers for each in layer.mixers().values())
        distinct = dict.fromkeys(each for each in found if each)
        return sorted(distinct, key=lambda it: (it.cross_tokens or 0, it.window or 0))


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
    media_width = max((it.output.width for it in (encoders or {}).values() if it.output), default=0)
    body, stream, drafter = _trace_body(root.new_program(), decoder, media_width)
    head = _trace_head(root.new_program(), decoder)
    subtrees = [*unused, *([decoder.names.head] if decoder.tied else [])]
    patterns = [r"^.*\.rotary_emb\.inv_freq$"]
    patterns += [rf"^{re.escape(name)}\..*$" for name in subtrees]
    if root.left_to_rank_zero:
        patterns.append(f"^(?:{'|'.join(map(re.escape, root.left_to_rank_zero))})$")
    return Model(
        decoder=body,
        head=head,
        kv_groups=tuple(replace(each, num_layers=stream.claimed[each]) for each in stream.caches),
        vocab_size=decoder.vocab_size,
        hidden_size=decoder.hidden_size,
        rotaries={name: rotary for rotary, name in stream.rotaries.items()},
        encoders=encoders or {},
        state_floats=stream.state_floats,
        renames=tuple(renames),
        unused=tuple(patterns),
        drafter=drafter,
    )


def _vocabulary(root: Scope, decoder: Decoder, *, head: bool) -> WeightSpec:
    names = decoder.names
    if head and not decoder.tied:
        at = replace(root, role="head") / names.head
    else:
        at = replace(root, role="embedding") / names.body / names.embedding
    rows = split_width(decoder.vocab_size, root.shard).own
    return at.matrix("weight", (decoder.vocab_size, decoder.hidden_size), (rows,))


def _look_up(root: Scope, table: WeightSpec, scale: float) -> Value:
    first_id = table.rows[0].start if table.rows else 0
    x = root.ops.emit(Embed(root.ops.indices("token_ids", TOKENS), table, scale, first_id))
    return root.ops.emit(AllReduce(x)) if root.shard.size > 1 else x


def _embed(root: Scope, decoder: Decoder, media: Sequence[Value]) -> Value:
    x = _look_up(root, _vocabulary(root, decoder, head=False), decoder.embedding_scale)
    if media:
        root.ops.emit(PutRows(x, media[0], root.ops.indices("media_rows", MEDIA)))
    if decoder.learned_positions:
        at = root / decoder.names.body
        x = add_positions(at, x, decoder.names.positions, decoder.learned_positions)
    return x


def _add_to_media_rows(root: Scope, x: Value, addends: Value) -> None:
    ops, rows = root.ops, root.ops.indices("media_rows", MEDIA)
    ops.emit(PutRows(x, ops.emit(Add(ops.emit(TakeRows(x, rows)), addends)), rows))


def _trace_body(
    root: Scope, decoder: Decoder, media_width: int
) -> tuple[Program, Stream, Program | None]:
    """A row of media is an embedding, and may go on with an addend for each of the first layers."""
    body, layers = replace(root, role="linear") / decoder.names.body, decoder.layers
    widths = [decoder.hidden_size] * (media_width // decoder.hidden_size)
    media = root.ops.floats("media", MEDIA, media_width).split(*widths) if widths else ()
    x, head = _embed(root, decoder, media), decoder.prediction_head
    stream = Stream(x, decoder.residual_scale, decoder.caches(root.shard))
    if side := decoder.side_table:
        at = replace(body, role="embedding") / side.name
        table = at.matrix("weight", side.shape, (split_width(side.shape[0], root.shard).own,))
        stream.kept = (x, _look_up(root, table, side.scale))
    for index, layer in enumerate(layers):
        layer(body / "layers" / index, stream, index == len(layers) - 1 and not head)
        if index + 1 < len(media):
            _add_to_media_rows(root, stream.residual, media[index + 1])
    hidden = stream.normalised(body / decoder.names.final_norm, layers[-1].norms.norm)
    if head is None:
        return root.ops.finish(hidden), stream, None
    # Both of the head's programs claim the same layer of the cache, and the same part of the state.
    at = replace(root, role="linear").new_program()
    drafting = replace(stream, residual=_embed(at, decoder, ()), claimed=copy(stream.claimed))
    drafter = at.ops.finish(_output_rows(at, head.predict(at, drafting)))
    head.remember(replace(root, role="linear"), stream, x, hidden)
    return root.ops.finish(_output_rows(root, hidden)), stream, drafter


def _output_rows(root: Scope, x: Value) -> Value:
    return root.ops.emit(TakeRows(x, root.ops.indices("output_rows", OUTPUTS)))


def _trace_head(root: Scope, decoder: Decoder) -> Program:
    hidden = root.ops.floats("hidden", LOGITS, decoder.hidden_size)
    weight = _vocabulary(root, decoder, head=True)
    logits = root.ops.emit(Linear(hidden, (Projection(weight),), scale=decoder.logit_scale))
    if decoder.logit_cap:
        root.ops.emit(SoftCap(logits, decoder.logit_cap))
    return root.ops.finish(gather(root, logits, split_width(decoder.vocab_size, root.shard)))
