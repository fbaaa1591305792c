"""A straight list of ops, with named inputs and at most one output, and how one is recorded."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from snugllm.graph.ops import Op, new_value
from snugllm.graph.values import Indices, Rows, Value
from snugllm.graph.weights import WeightSpec


@dataclass(frozen=True, eq=False)
class Program:
    """Runs on a mapping from input names to arrays, whose lengths fix every row count."""

    ops: tuple[Op, ...]
    float_inputs: Mapping[str, Value]
    index_inputs: Mapping[str, Indices]
    output: Value | None
    """None for an encoder that only fills a cross-attention cache."""

    @cached_property
    def inputs(self) -> dict[str, Value | Indices]:
        return {**self.float_inputs, **self.index_inputs}

    @cached_property
    def weights(self) -> dict[str, WeightSpec]:
        """Each weight that the program reads, by name, in order of first use."""
        return {spec.name: spec for op in self.ops for spec in op.operands(WeightSpec)}


class Tracer:
    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._floats: dict[str, Value] = {}
        self._indices: dict[str, Indices] = {}

    def floats(self, name: str, rows: Rows, width: int) -> Value:
        """Declares a float input. Asking for a name again gives the same value."""
        return self._floats.setdefault(name, new_value(rows, width))

    def indices(self, name: str, rows: Rows, width: int = 1) -> Indices:
        return self._indices.setdefault(name, Indices(name, rows, width))

    def emit(self, op: Op) -> Value:
        """Appends an op, and returns its result."""
        caller = sys._getframe(1)
        op.source = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        self._ops.append(op)
        return op.out

    def finish(self, output: Value | None) -> Program:
        return Program(tuple(self._ops), self._floats, self._indices, output)
