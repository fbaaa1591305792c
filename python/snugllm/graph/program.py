"""A straight list of ops, with named inputs and at most one output."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from snugllm.graph.ops import Op
from snugllm.graph.values import Indices, Value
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
    def weights(self) -> dict[str, WeightSpec]:
        """Each weight that the program reads, by name, in order of first use."""
        return {spec.name: spec for op in self.ops for spec in op.weight_specs()}
