"""Projections: whole on every rank, cut between outputs, or cut between inputs."""

from snugllm.graph.ops import Activation, AllGather, AllReduce, Linear, Projection
from snugllm.graph.values import Value
from snugllm.layers.scope import Scope
from snugllm.layers.split import Split, split_width


def projection(
    at: Scope, shape: tuple[int, ...], bias: bool, rows: tuple[range, ...] | None = None
) -> Projection:
    offsets = at.vector("bias", shape[0], rows) if bias else None
    return Projection(at.matrix("weight", shape, rows), offsets)


def project(
    at: Scope, x: Value, *projections: Projection, activation: Activation | None = None
) -> Value:
    """The outputs of several projections of one input, side by side."""
    return at.ops.emit(Linear(x, projections, activation))


def linear(
    at: Scope, x: Value, width: int, *, bias: bool, activation: Activation | None = None
) -> Value:
    """A projection that every rank computes in full."""
    return project(at, x, projection(at, (width, x.width), bias), activation=activation)


def gather(at: Scope, x: Value, split: Split) -> Value:
    return at.ops.emit(AllGather(x, split.widths)) if at.shard.size > 1 else x


def joining_linear(at: Scope, x: Value, split: Split, width: int, *, bias: bool) -> Value:
    """Projects an input whose columns are `split` among the ranks. All get the whole result."""
    shape = (width, split.total)
    if not split.is_aligned(at.shard.column_alignment):
        # A cut between inputs would break a quantization group, so cut between outputs.
        outputs = split_width(width, at.shard)
        part = project(at, gather(at, x, split), projection(at, shape, bias, (outputs.own,)))
        return gather(at, part, outputs)
    offsets = at.vector("bias", width) if bias else None
    if offsets and at.shard.rank > 0:
        # The sum over ranks must hold the bias once.
        at.left_to_rank_zero.append(offsets.tensor)
        offsets = None
    weight = at.matrix("weight", shape, columns=split.own)
    out = at.ops.emit(Linear(x, (Projection(weight, offsets),)))
    return at.ops.emit(AllReduce(out)) if at.shard.size > 1 else out
