"""Cuts an encoder into short programs, so that other requests' steps can run between them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from snugllm.graph import ops
from snugllm.graph.model import Model
from snugllm.graph.placement import lifetimes
from snugllm.graph.program import Program
from snugllm.graph.values import Buffer, Indices, Value

_known: WeakKeyDictionary[Model, dict[str, dict[str, Program]]] = WeakKeyDictionary()


def stages_of(model: Model, encoder: str) -> dict[str, Program]:
    """In order, by names such as `vision/3`, which the native backend's `encode` takes.

    A stage takes the output of an earlier one as the input of that one's name. Run in turn, they
    give the encoder's own bits.
    """
    known = _known.setdefault(model, {})
    if encoder not in known:
        known[encoder] = _cut(model.encoders[encoder], encoder)
    return known[encoder]


def find_encoder(model: Model, name: str) -> Program:
    """A whole encoder, or a stage of one."""
    return model.encoders.get(name) or stages_of(model, name.rpartition("/")[0])[name]


def _cut(program: Program, prefix: str) -> dict[str, Program]:
    """Cuts after each sum of the residual stream, and after each value that must outlast one.

    A stage has one output, so all else that later ops need must have been given or put out before.
    """
    body = _with_sums_apart(program.ops)
    spans = lifetimes(replace(program, ops=tuple(body)))
    sums = [index for index, op in enumerate(body) if type(op) is ops.Add]
    held = dict(program.float_inputs)
    stages: dict[str, Program] = {}
    begun, made = 0, set()
    for index, op in enumerate(body[:-1]):
        out = op.out.buffer
        made.add(out)
        next_sum = next((each for each in sums if each >= index), len(body))
        is_due = index == next_sum or spans[out][1] > next_sum
        needed = {each for each in made if spans[each][1] > index}
        if is_due and needed == {out} and spans[out][0] == index and op.out.width == out.width:
            name = f"{prefix}/{len(stages)}"
            stages[name] = _stage(program, body[begun : index + 1], held, op.out)
            held[name], begun, made = op.out, index + 1, set()
    return stages | {f"{prefix}/{len(stages)}": _stage(program, body[begun:], held, program.output)}


def _with_sums_apart(fused: Sequence[ops.Op]) -> list[ops.Op]:
    """Each `AddNorm` becomes its sum and, just before that is first read, its norm."""
    body: list[ops.Op] = []
    norms: dict[Buffer, ops.Op] = {}
    for op in fused:
        body += [norms.pop(each.buffer) for each in op.values() if each.buffer in norms]
        if type(op) is not ops.AddNorm:
            body.append(op)
            continue
        add = ops.Add(op.residual, op.x, op.scale)
        norm = norms[op.out.buffer] = ops.Norm(op.total, op.centred, op.weight, op.bias, op.eps)
        add.out, norm.out = op.total, op.out
        add.source = norm.source = op.source
        body.append(add)
    return [*body, *norms.values()]


def _stage(
    whole: Program, body: Sequence[ops.Op], held: Mapping[str, Value], output: Value | None
) -> Program:
    buffers = {value.buffer for op in body for value in op.values()}
    floats = {name: each for name, each in held.items() if each.buffer in buffers}
    read = {each.name for op in body for each in op.operands(Indices)}
    # The other indices may be all that gives a row count. A cache's slots are not known yet.
    indices = {
        name: each
        for name, each in whole.index_inputs.items()
        if name in read or not name.startswith("slots.")
    }
    return Program(tuple(body), floats, indices, output)
