"""Models that read each input whole, in one run, and so keep no cache."""

from dataclasses import replace

from snugllm.errors import ModelError
from snugllm.graph import ops
from snugllm.graph.model import Model
from snugllm.graph.program import Program
from snugllm.graph.values import Indices, Rows

BODY, HEAD, ANSWERS = "body", "head", "answers"
"""The names under which a backend runs such a model's programs."""
SEGMENTS = "segments"

_NOTHING = Program((), {}, {}, None)
_PLAIN_ATTENTION = {"queries", "group", "layer", "scale", "out", "source"}


def pooling_model(model: Model, head: Program | None, answers: Program | None = None) -> Model:
    """`model.decoder` gives the hidden state of its output rows, and `head` classifies it.

    In its place, `answers` looks up some tokens' rows of the language model's head.
    """
    named = {BODY: model.decoder, HEAD: head, ANSWERS: answers}
    programs = {name: each for name, each in named.items() if each}
    return replace(model, head=head or _NOTHING, kv_groups=(), encoders=programs, pools=True)


def without_cache(model: Model, causal: bool) -> Program:
    """The decoder, attending within the segments of its own rows."""
    decoder, segments = model.decoder, Indices(SEGMENTS, Rows(SEGMENTS))
    indices = {name: each for name, each in decoder.index_inputs.items() if "slots." not in name}
    written: dict[tuple[int, int], ops.WriteKV] = {}
    kept: list[ops.Op] = []
    for op in decoder.ops:
        if isinstance(op, ops.WriteKV):
            written[op.group, op.layer] = op
        elif isinstance(op, ops.PagedAttention):
            group, kv = model.kv_groups[op.group], written[op.group, op.layer]
            for extra in (name for name, value in vars(op).items() if value):
                if extra not in _PLAIN_ATTENTION:
                    raise _unsupported(f"attention with {extra}")
            behind = None if group.window is None else group.window - 1
            reach = (behind, 0 if causal else behind)
            whole = ops.Attention(
                op.queries, kv.keys, kv.vals, segments, group.head_size, op.scale, reach
            )
            whole.out, whole.source = op.out, op.source
            kept.append(whole)
        elif hasattr(op, "group") or hasattr(op, "layer"):
            raise _unsupported("recurrent layers")
        else:
            kept.append(op)
    return replace(decoder, ops=tuple(kept), index_inputs=indices | {SEGMENTS: segments})


def _unsupported(what: str) -> ModelError:
    return ModelError(f"Pooling is not implemented for a model that has {what}. Choose another.")
