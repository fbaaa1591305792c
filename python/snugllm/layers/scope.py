"""A place in a checkpoint's tree of names, with the tracer that its layers write to."""

from __future__ import annotations

import math
from dataclasses import field, replace

from snugllm.graph.model import Shard
from snugllm.graph.program import Tracer
from snugllm.graph.weights import Role, WeightSpec
from snugllm.record import record


@record
class Scope:
    shard: Shard
    role: Role = "encoder"
    """Of the matrices declared here."""
    prefix: str = ""
    ops: Tracer = field(default_factory=Tracer)
    left_to_rank_zero: list[str] = field(default_factory=list)
    """Tensors that only rank 0 reads. One list serves all of a model's scopes."""

    def __truediv__(self, name: str | int) -> Scope:
        prefix = f"{self.prefix}{name}."
        return Scope(self.shard, self.role, prefix, self.ops, self.left_to_rank_zero)

    def new_program(self) -> Scope:
        return replace(self, ops=Tracer())

    def replicated(self) -> Scope:
        """A scope in which every rank does all the work."""
        return replace(self, shard=Shard())

    def vector(
        self, name: str, length: int, rows: tuple[range, ...] | None = None, offset: float = 0.0
    ) -> WeightSpec:
        tensor = self.prefix + name
        rows, kept = _cut(rows, length)
        return WeightSpec(tensor, tensor, (length,), "vector", (kept,), rows, offset=offset)

    def matrix(
        self,
        name: str,
        stored_shape: tuple[int, ...],
        rows: tuple[range, ...] | None = None,
        columns: range | None = None,
    ) -> WeightSpec:
        tensor = self.prefix + name
        num_columns = math.prod(stored_shape[1:])
        rows, kept = _cut(rows, stored_shape[0])
        if columns == range(num_columns):
            columns = None
        shape = (kept, num_columns if columns is None else len(columns))
        return WeightSpec(tensor, tensor, stored_shape, self.role, shape, rows, columns)


def _cut(rows: tuple[range, ...] | None, length: int) -> tuple[tuple[range, ...] | None, int]:
    """The runs to keep, as None if that is everything in order, and how many rows they hold."""
    if rows is None or rows == (range(length),):
        return None, length
    return rows, sum(map(len, rows))
