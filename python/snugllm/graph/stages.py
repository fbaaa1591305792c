"""Cuts an encoder into short programs, so that other requests' steps can run between them."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from snugllm.graph import ops
from snugllm.graph.model import Model
from snugllm.graph.placement import lifetimes
from snugllm.graph.program import Program
from snugllm.graph.values import Indices, Value

CARRIED = "carried"
"""The input by which a stage takes the output of the one before."""

_known: WeakKeyDictionary[Model, dict[str, dict[str, Program]]] = WeakKeyDictionary()


def stages_of(model: Model, encoder: str) -> dict[str, Program]:
    """In order, by names such as `vision/3`, which the native backend's `encode` takes."""
    known = _known.setdefault(model, {})
    if encoder not in known:
        stages = _cut(model.encoders[encoder])
        known[encoder] = {f"{encoder}/{index}": each for index, each in enumerate(stages)}
    return known[encoder]


def find_encoder(model: Model, name: str) -> Program:
    """A whole encoder, or a stage of one."""
    return model.encoders.get(name) or stages_of(model, name.rpartition("/")[0])[name]


def _cut(program: Program) -> list[Program]:
    """Cuts after each sum of the residual stream that is all that later ops need.

    Run in turn, the stages give the program's own bits.
    """
    spans = lifetimes(program)
    written = {op.out.buffer for op in program.ops}
    # Each stage is given the program's inputs again.
    given = {value.buffer for value in program.float_inputs.values()} - written
    stages: list[Program] = []
    current: list[ops.Op] = []
    carried = None
    for index, op in enumerate(program.ops):
        total, before, after = _halves(op)
        known = given | {each.out.buffer for each in (*before, *after)}
        others = (start <= index < end for each, (start, end) in spans.items() if each not in known)
        if total is None or index == len(program.ops) - 1 or any(others):
            current.append(op)
            continue
        stages.append(_stage(program, [*current, *before], carried, total))
        current, carried = after, total
    return [*stages, _stage(program, current, carried, program.output)]


def _halves(op: ops.Op) -> tuple[Value | None, list[ops.Op], list[ops.Op]]:
    """A sum's total, the ops that give it, and those that follow. None for any other op."""
    if type(op) is ops.Add:
        return op.out, [op], []
    if type(op) is not ops.AddNorm:
        return None, [], []
    add = ops.Add(op.residual, op.x, op.scale)
    norm = ops.Norm(op.total, op.centred, op.weight, op.bias, op.eps)
    add.out, norm.out = op.total, op.out
    add.source = norm.source = op.source
    return op.total, [add], [norm]


def _stage(
    whole: Program, body: Sequence[ops.Op], carried: Value | None, output: Value | None
) -> Program:
    buffers = {value.buffer for op in body for value in op.values()}
    floats = {name: each for name, each in whole.float_inputs.items() if each.buffer in buffers}
    read = {each.name for op in body for each in op.operands(Indices)}
    # The other indices may be all that gives a row count. A cache's slots are not known yet.
    indices = {
        name: each
        for name, each in whole.index_inputs.items()
        if name in read or not name.startswith("slots.")
    }
    return Program(tuple(body), floats | ({CARRIED: carried} if carried else {}), indices, output)
