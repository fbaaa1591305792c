"""How the torch backend arranges a model. Both the backend and the planner follow this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain, groupby

from snugllm.graph.experts import Experts
from snugllm.graph.footprint import ELEMENT_BYTES
from snugllm.graph.model import Model
from snugllm.graph.ops import Projection
from snugllm.graph.weights import FloatType, WeightFormat, WeightSpec

# What a step reads least of goes first. A table that is looked up never goes.
_OFFLOAD_ORDER = ("expert", "encoder", "linear", "head")


@dataclass(frozen=True)
class Stack:
    """Matrices of one format, held as one so that one product serves.

    They take the same input, or are one of `expert_products`.
    """

    specs: tuple[WeightSpec, ...]
    form: WeightFormat
    offloaded: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(spec.shape[0] for spec in self.specs), self.specs[0].shape[1]

    @property
    def part_bytes(self) -> list[int]:
        num_outputs, num_inputs = self.shape
        parts = self.form.row_layout(num_inputs).values()
        return [num_outputs * width * ELEMENT_BYTES[kind] for width, kind in parts]

    @property
    def num_bytes(self) -> int:
        return sum(self.part_bytes)

    @property
    def index_bytes(self) -> int:
        """The column orders, and for experts the table of which lies where."""
        bank = self.specs[0].bank
        orders = self.form.reordered * len(self.specs) * self.shape[1]
        return 4 * (orders + (len(bank.held) if bank else 0))


def expert_products(
    op: Experts, formats: Mapping[str, WeightFormat]
) -> list[list[tuple[Projection, ...]]]:
    """For each grouped product, each expert's part. Gates and ups make one if they are alike."""
    widening = {formats[it.weight.name] for each in op.experts for it in (each.gate, each.up)}
    if len(widening) == 1 and not widening.pop().reordered:
        return [[(it.gate, it.up) for it in op.experts], [(it.down,) for it in op.experts]]
    return [[(each,) for each in column] for column in zip(*op.experts, strict=True)]


def held_format(form: WeightFormat, dtype: FloatType) -> WeightFormat:
    return form if form.quantized else WeightFormat(dtype)


def stacks(
    model: Model, formats: Mapping[str, WeightFormat], dtype: FloatType, offload_bytes: int = 0
) -> list[Stack]:
    """Every matrix once, in order of first use."""

    def stack_key(spec: WeightSpec) -> tuple[WeightFormat, str]:
        form = formats[spec.name]
        # Each reordered matrix has a column order of its own.
        return held_format(form, dtype), spec.name * form.reordered

    found: list[Stack] = []
    placed: set[str] = set()
    looked_up: set[str] = set()
    for op in (op for program in model.programs for op in program.ops):
        if isinstance(op, Experts):
            for product in expert_products(op, formats):
                by_form: dict[WeightFormat, list[WeightSpec]] = {}
                for spec, _ in chain.from_iterable(product):
                    by_form.setdefault(stack_key(spec)[0], []).append(spec)
                found += [Stack(tuple(specs), form) for form, specs in by_form.items()]
            continue
        specs = [spec for spec in op.operands(WeightSpec) if spec.role != "vector"]
        looked_up |= {spec.name for spec in specs if spec not in op.matrices}
        new = {spec.name: spec for spec in specs if spec.name not in placed}
        placed.update(new)
        found += [Stack(tuple(run), form) for (form, _), run in groupby(new.values(), stack_key)]

    for role in _OFFLOAD_ORDER:
        for index, stack in enumerate(found):
            movable = looked_up.isdisjoint(spec.name for spec in stack.specs)
            own = "expert" if stack.specs[0].bank else stack.specs[0].role
            if offload_bytes > 0 and movable and own == role:
                found[index] = replace(stack, offloaded=True)
                offload_bytes -= stack.num_bytes
    return found
