"""Joins neighbouring ops that one GPU kernel can do. Each launch saved is about a microsecond."""

from dataclasses import dataclass, replace

from snugllm.graph.ops import Norm, Op, Rope, WriteKV
from snugllm.graph.program import Program
from snugllm.graph.values import Indices, Value
from snugllm.graph.weights import WeightSpec


@dataclass
class PrepareHeads(Op):
    """Any RMS `Norm` of the query and key heads, their `Rope`, and `WriteKV`."""

    sources: tuple[Value, Value]
    """The queries and the keys. Without norms they are rotated in place."""
    targets: tuple[Value, Value]
    table: Value
    vals: Value
    slots: Indices
    group: int
    layer: int
    gains: tuple[WeightSpec, ...] = ()
    eps: float = 0.0

    def result(self) -> Value:
        return self.targets[0]


def fused(program: Program) -> Program:
    ops: list[Op] = []
    for op in program.ops:
        ops.append(op)
        if isinstance(op, WriteKV) and op.vals != op.keys:
            _join_heads(ops, op)
    return replace(program, ops=tuple(ops))


def _join_heads(ops: list[Op], write: WriteKV) -> None:
    keys = write.keys
    match ops[-3:-1]:
        case [Rope() as other, Rope() as rope] if rope.x == keys and other.table == rope.table:
            queries, count = other.x, 3
        case [*_, Rope() as rope] if _ends_with(rope.x, keys):
            queries, count = rope.x.columns(0, rope.x.width - keys.width), 2
        case _:
            return
    heads = (queries, keys)
    joined = PrepareHeads(
        heads, heads, rope.table, write.vals, write.slots, write.group, write.layer
    )
    match ops[-count - 2 : -count]:
        case [Norm() as first, Norm() as second] if (first.out, second.out) == heads and all(
            _is_plain(each, rope.head_size, first.eps) for each in (first, second)
        ):
            sources, gains = (first.x, second.x), (first.weight, second.weight)
            joined, count = replace(joined, sources=sources, gains=gains, eps=first.eps), count + 2
    ops[-count:] = [joined]


def _ends_with(whole: Value, part: Value) -> bool:
    return whole.width > part.width and whole.columns(whole.width - part.width, part.width) == part


def _is_plain(norm: Norm, head_size: int, eps: float) -> bool:
    is_rms = type(norm) is Norm and not norm.centred and not norm.bias
    return is_rms and norm.weight.shape == (head_size,) and norm.eps == eps
