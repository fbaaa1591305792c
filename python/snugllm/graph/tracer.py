"""Records the ops that model code calls, and checks their shapes."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from snugllm.graph import ops
from snugllm.graph.ops import Activation, NormKind
from snugllm.graph.program import Program
from snugllm.graph.values import Buffer, Indices, Rows, Value
from snugllm.graph.weights import WeightSpec


class Tracer:
    """Builds one `Program`. Each method is the op of the same name in `snugllm.graph.ops`."""

    def __init__(self) -> None:
        self._ops: list[ops.Op] = []
        self._floats: dict[str, Value] = {}
        self._indices: dict[str, Indices] = {}

    def floats(self, name: str, rows: Rows, width: int) -> Value:
        """Declares a float input. Asking for a name again gives the same value."""
        return self._floats.setdefault(name, _new(rows, width))

    def indices(self, name: str, rows: Rows, width: int = 1) -> Indices:
        return self._indices.setdefault(name, Indices(name, rows, width))

    def finish(self, output: Value | None) -> Program:
        return Program(tuple(self._ops), self._floats, self._indices, output)

    def embed(
        self, ids: Indices, weight: WeightSpec, scale: float = 1.0, first_id: int = 0
    ) -> Value:
        return self._make(ops.Embed, ids.rows, weight.shape[1], ids, weight, scale, first_id)

    def linear(
        self,
        x: Value,
        weights: Sequence[WeightSpec],
        biases: Sequence[WeightSpec | None] | None = None,
        activation: Activation | None = None,
        scale: float = 1.0,
    ) -> Value:
        biases = tuple(biases or [None] * len(weights))
        for weight, bias in zip(weights, biases, strict=True):
            _check_projection(x, weight, bias)
        width = sum(weight.shape[0] for weight in weights)
        return self._make(ops.Linear, x.rows, width, x, tuple(weights), biases, activation, scale)

    def gated_linear(
        self,
        x: Value,
        gate: WeightSpec,
        up: WeightSpec,
        activation: Activation,
        gate_bias: WeightSpec | None = None,
        up_bias: WeightSpec | None = None,
    ) -> Value:
        _check_projection(x, gate, gate_bias)
        _check_projection(x, up, up_bias)
        _require(gate.shape == up.shape, f"{gate.name} and {up.name} differ in shape")
        operands = (x, gate, up, gate_bias, up_bias, activation)
        return self._make(ops.GatedLinear, x.rows, up.shape[0], *operands)

    def norm(
        self,
        x: Value,
        kind: NormKind,
        weight: WeightSpec,
        bias: WeightSpec | None = None,
        *,
        eps: float,
    ) -> Value:
        _require(x.width % weight.shape[0] == 0, f"{weight.name} does not tile width {x.width}")
        return self._make(ops.Norm, x.rows, x.width, x, kind, weight, bias, eps)

    def add(
        self, residual: Value, x: Value, scale: float = 1.0, weight: WeightSpec | None = None
    ) -> Value:
        _check_alike(residual, x)
        return self._make(ops.Add, x.rows, x.width, residual, x, scale, weight)

    def add_norm(
        self,
        residual: Value,
        x: Value,
        kind: NormKind,
        weight: WeightSpec,
        bias: WeightSpec | None = None,
        *,
        eps: float,
        scale: float = 1.0,
    ) -> tuple[Value, Value]:
        """Returns the sum and the normalised sum."""
        _check_alike(residual, x)
        _require(weight.shape == (x.width,), f"{weight.name} does not have width {x.width}")
        total = _new(x.rows, x.width)
        operands = (total, residual, x, scale, kind, weight, bias, eps)
        return total, self._make(ops.AddNorm, x.rows, x.width, *operands)

    def rope(self, x: Value, table: Value, head_size: int) -> None:
        _require(x.width % head_size == 0 and table.width <= head_size, "rope does not fit a head")
        self._record(ops.Rope, x, table, head_size)

    def write_kv(self, keys: Value, vals: Value, group: int, layer: int) -> None:
        """Declares the input `slots.<group>`."""
        _check_alike(keys, vals)
        self._record(
            ops.WriteKV, keys, vals, self.indices(f"slots.{group}", keys.rows), group, layer
        )

    def paged_attention(self, queries: Value, group: int, layer: int, scale: float) -> Value:
        operands = (queries, group, layer, scale)
        return self._make(ops.PagedAttention, queries.rows, queries.width, *operands)

    def attention(
        self,
        queries: Value,
        keys: Value,
        vals: Value,
        segments: Indices,
        head_size: int,
        scale: float,
    ) -> Value:
        _check_alike(queries, keys)
        _check_alike(queries, vals)
        operands = (queries, keys, vals, segments, head_size, scale)
        return self._make(ops.Attention, queries.rows, queries.width, *operands)

    def take_rows(self, x: Value, indices: Indices) -> Value:
        return self._make(ops.TakeRows, indices.rows, x.width * indices.width, x, indices)

    def mean_rows(self, x: Value, indices: Indices) -> Value:
        return self._make(ops.MeanRows, indices.rows, x.width, x, indices)

    def put_rows(self, x: Value, rows: Value, indices: Indices) -> None:
        _require(x.width == rows.width and rows.rows == indices.rows, "the rows do not fit")
        self._record(ops.PutRows, x, rows, indices)

    def all_reduce(self, x: Value) -> None:
        self._record(ops.AllReduce, x)

    def all_gather(self, x: Value, widths: Sequence[int]) -> Value:
        return self._make(ops.AllGather, x.rows, sum(widths), x, tuple(widths))

    def _make(self, op: type[ops.Op], rows: Rows, width: int, *operands: Any) -> Value:
        out = _new(rows, width)
        self._record(op, out, *operands)
        return out

    def _record(self, op: type[ops.Op], *operands: Any) -> None:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals is globals():
            frame = frame.f_back
        source = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        self._ops.append(op(*operands, source=source))


def _new(rows: Rows, width: int) -> Value:
    return Value(Buffer(rows, width), 0, width)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _check_alike(a: Value, b: Value) -> None:
    if (a.rows, a.width) != (b.rows, b.width):
        raise ValueError(f"[{a.rows.name}, {a.width}] does not match [{b.rows.name}, {b.width}]")


def _check_projection(x: Value, weight: WeightSpec, bias: WeightSpec | None) -> None:
    _require(weight.shape[1] == x.width, f"{weight.name} {weight.shape} cannot take {x.width}")
    _require(bias is None or bias.shape == weight.shape[:1], f"{weight.name}'s bias does not fit")
