"""How the torch backend arranges a model. Both the backend and the planner follow this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from snugllm.graph import ops
from snugllm.graph.model import Model
from snugllm.graph.program import Program
from snugllm.graph.values import Indices, Value
from snugllm.graph.weights import FloatType, WeightFormat, WeightSpec

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "uint8": 1}

# Encoders run once for each item, so they go first. A table that is looked up never goes.
_OFFLOAD_ORDER = ("encoder", "linear", "head")


@dataclass(frozen=True)
class Stack:
    """Matrices of one format that take the same input, held as one so that one product serves."""

    specs: tuple[WeightSpec, ...]
    form: WeightFormat
    offloaded: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(spec.shape[0] for spec in self.specs), self.specs[0].shape[1]

    @property
    def num_bytes(self) -> int:
        parts = self.form.row_layout(self.shape[1]).values()
        return self.shape[0] * sum(width * ELEMENT_BYTES[kind] for width, kind in parts)


def declared_inputs(program: Program) -> dict[str, Value | Indices]:
    return {**program.float_inputs, **program.index_inputs}


def multiplied(op: ops.Linear | ops.GatedLinear) -> tuple[WeightSpec, ...]:
    return op.weights if isinstance(op, ops.Linear) else (op.gate, op.up)


def stacks(
    model: Model, formats: Mapping[str, WeightFormat], dtype: FloatType, offload_bytes: int = 0
) -> list[Stack]:
    """Every matrix once, in order of first use. One that is not quantized is held in `dtype`."""

    def stack_key(spec: WeightSpec) -> tuple[WeightFormat, str]:
        form = formats[spec.name]
        # Each reordered matrix has a column order of its own.
        return form if form.quantized else WeightFormat(dtype), spec.name * form.reordered

    found: list[Stack] = []
    placed: set[str] = set()
    looked_up: set[str] = set()
    for op in (op for program in model.programs for op in program.ops):
        if isinstance(op, ops.Embed):
            specs: tuple[WeightSpec, ...] = (op.weight,)
            looked_up.add(op.weight.name)
        elif isinstance(op, ops.Linear | ops.GatedLinear):
            specs = multiplied(op)
        else:
            continue
        new = {spec.name: spec for spec in specs if spec.name not in placed}
        placed.update(new)
        found += [Stack(tuple(run), form) for (form, _), run in groupby(new.values(), stack_key)]

    for role in _OFFLOAD_ORDER:
        for index, stack in enumerate(found):
            movable = looked_up.isdisjoint(spec.name for spec in stack.specs)
            if offload_bytes > 0 and movable and stack.specs[0].role == role:
                found[index] = replace(stack, offloaded=True)
                offload_bytes -= stack.num_bytes
    return found
