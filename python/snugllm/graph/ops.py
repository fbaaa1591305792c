"""The ops that a backend must run. Each says here all that the rest of Python knows of it.

An op's fields are what it reads. Their types tell values, indices and weights apart.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, TypeVar

from snugllm.graph.values import Buffer, Indices, Rows, Value
from snugllm.graph.weights import WeightSpec

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "tanh"]
_Operand = TypeVar("_Operand")

# A native matrix product prepares at most this many rows of its input at a time.
_PREPARED_ROWS = 256


class Projection(NamedTuple):
    weight: WeightSpec
    bias: WeightSpec | None = None


class Op:
    name: ClassVar[str]
    """The class's name in snake case, by which both backends know it."""
    source = ""
    """The line of model code that made this op, as `file:line`."""

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()

    def __post_init__(self) -> None:
        self.out = self.result()

    def result(self) -> Value:
        """Checks the shapes, and gives what the op writes: a new value, or its own operand."""
        raise NotImplementedError

    def scratch_bytes(self, num_rows: Mapping[str, int]) -> int:
        """The native kernel's working space."""
        return 0

    def temporary_bytes(self, element_bytes: int) -> int:
        """What torch allocates beside the result, uncompiled, for each row of it."""
        return 16 * self.out.width

    def unrounded(self) -> list[Value]:
        """The inputs that must stay in float32, whatever the activations' type."""
        return []

    def operands(self, kind: type[_Operand]) -> list[_Operand]:
        return list(_find(kind, vars(self).values()))

    def values(self) -> list[Value]:
        """Every value that the op writes or reads, its result first."""
        return list(dict.fromkeys([self.out, *self.operands(Value)]))

    @property
    def matrices(self) -> list[WeightSpec]:
        """The weights that it multiplies by."""
        return [each.weight for each in self.operands(Projection)]


@dataclass
class Embed(Op):
    """`matrix[ids - first_id] * scale`, and zeros for an id that another rank holds."""

    ids: Indices
    matrix: WeightSpec
    scale: float = 1.0
    first_id: int = 0

    def result(self) -> Value:
        return new_value(self.ids.rows, self.matrix.shape[1])


@dataclass
class Product(Op):
    """Multiplies `x` by each `Projection` among its fields."""

    x: Value

    def result(self) -> Value:
        for weight, bias in self.operands(Projection):
            _require(weight.shape[1] == self.x.width, f"{weight.name} cannot take {self.x.width}")
            _require(not bias or bias.shape == weight.shape[:1], f"{weight.name}'s bias is unfit")
        return new_value(self.x.rows, sum(weight.shape[0] for weight in self.matrices))

    def scratch_bytes(self, num_rows: Mapping[str, int]) -> int:
        return 4 * min(num_rows[self.x.rows.name], _PREPARED_ROWS) * self.x.width


@dataclass
class Linear(Product):
    """`activation((x @ weight.T + bias) * scale)` for each part, side by side.

    The parts stay apart because their formats may differ. A backend fuses the work.
    """

    parts: tuple[Projection, ...]
    activation: Activation | None = None
    scale: float = 1.0

    def temporary_bytes(self, element_bytes: int) -> int:
        copies = 2 if self.activation else int(len(self.parts) > 1 or self.scale != 1)
        return (copies * self.out.width + self.x.width) * element_bytes


@dataclass
class GatedLinear(Product):
    """`activation(gate(x)) * up(x)`."""

    gate: Projection
    up: Projection
    activation: Activation

    def result(self) -> Value:
        gate, up = self.matrices
        _require(gate.shape == up.shape, f"{gate.name} and {up.name} differ in shape")
        return new_value(super().result().rows, up.shape[0])

    def temporary_bytes(self, element_bytes: int) -> int:
        return (4 * self.out.width + self.x.width) * element_bytes


@dataclass
class Norm(Op):
    """Normalises each run of `len(weight)` columns: a whole row, or each head."""

    x: Value
    centred: bool
    """Layer norm subtracts the mean, and RMS norm does not."""
    weight: WeightSpec
    bias: WeightSpec | None
    eps: float

    def result(self) -> Value:
        width = self.x.width
        _require(width % self.weight.shape[0] == 0, f"{self.weight.name} does not tile {width}")
        return _like(self.x)


@dataclass
class AddNorm(Norm):
    """`total = residual + x * scale`, then the norm of `total`."""

    residual: Value
    scale: float

    def result(self) -> Value:
        self.total = _like(self.residual, self.x)
        return super().result()


@dataclass
class Add(Op):
    """`residual + x * scale * weight`, where the optional weight holds a factor per column."""

    residual: Value
    x: Value
    scale: float = 1.0
    weight: WeightSpec | None = None

    def result(self) -> Value:
        return _like(self.residual, self.x)


@dataclass
class Multiply(Op):
    """`x * activation(factor)`, where `factor` is as wide as `x` or has one column."""

    x: Value
    factor: Value
    activation: Activation | None = None

    def result(self) -> Value:
        fit = self.factor.rows == self.x.rows and self.factor.width in (1, self.x.width)
        _require(fit, "the factor does not fit")
        return _like(self.x)

    def temporary_bytes(self, element_bytes: int) -> int:
        return 2 * self.factor.width * element_bytes


@dataclass
class UnitNorm(Op):
    """An RMS norm with no weight, of each run of `width` columns."""

    x: Value
    width: int
    eps: float

    def result(self) -> Value:
        _require(self.x.width % self.width == 0, f"{self.width} does not tile {self.x.width}")
        return _like(self.x)


@dataclass
class Scale(Op):
    """Multiplies `x` by one learned number, in place."""

    x: Value
    factor: WeightSpec

    def result(self) -> Value:
        _require(self.factor.shape == (1,), f"{self.factor.name} is not one number")
        return self.x


@dataclass
class SoftCap(Op):
    """`cap * tanh(x / cap)`, in place."""

    x: Value
    cap: float

    def result(self) -> Value:
        return self.x

    def temporary_bytes(self, element_bytes: int) -> int:
        return 4 * self.x.width


@dataclass
class Rope(Op):
    """Rotates the first `table.width` columns of each head of `x`, in place.

    A table row is `half` cosines, then `half` sines. Column `i` pairs with column `i + half`.
    """

    x: Value
    table: Value
    head_size: int

    def result(self) -> Value:
        size = self.head_size
        _require(self.x.width % size == 0 and self.table.width <= size, "rope does not fit a head")
        return self.x

    def unrounded(self) -> list[Value]:
        return [self.table]


@dataclass
class WriteKV(Op):
    """Stores each row at its slot (`block * block_size + offset`) of one layer of a KV group.

    It writes only the cache, so the keys stand as its result.
    """

    keys: Value
    vals: Value
    slots: Indices
    group: int
    layer: int
    """Counted within the group."""

    def result(self) -> Value:
        _like(self.keys, self.vals)
        return self.keys


class _Copying(Op):
    """An op whose torch function holds one more copy of its result."""

    def temporary_bytes(self, element_bytes: int) -> int:
        return self.out.width * element_bytes


@dataclass
class PagedAttention(_Copying):
    """Attention over the KV cache, with the batch's block tables.

    A query sees its sequence's keys up to its `last_visible`, and from `position - window + 1`
    if the group has a window. In a cross-attention group it sees all `cross_tokens` keys.
    Consecutive query heads share a KV head.
    """

    queries: Value
    group: int
    layer: int
    scale: float
    sinks: WeightSpec | None = None
    """For each query head: a score that joins the softmax unscaled, and has no value."""
    rows: Indices | None = None
    """Which of the batch's rows the queries are, if not all."""

    def result(self) -> Value:
        _require(not self.rows or self.rows.rows == self.queries.rows, "the rows do not fit")
        return _like(self.queries)


@dataclass
class Attention(Op):
    """Attention within each segment of rows. Consecutive query heads share a KV head.

    `segments` holds the offsets of the segments, from 0 up to and including the row count.
    """

    queries: Value
    keys: Value
    vals: Value
    segments: Indices
    head_size: int
    scale: float
    reach: tuple[int | None, int | None] = (None, None)
    """How many rows a query sees behind it and ahead of it, if not all."""

    def result(self) -> Value:
        _like(self.keys, self.vals)
        fit = self.queries.rows == self.keys.rows and self.queries.width % self.keys.width == 0
        _require(fit, "the queries do not fit the keys")
        return _like(self.queries)

    def scratch_bytes(self, num_rows: Mapping[str, int]) -> int:
        """The keys and the values, in tiles of 16 rows."""
        return 8 * 16 * -(-num_rows[self.keys.rows.name] // 16) * self.keys.width


@dataclass
class TakeRows(_Copying):
    """Row `r` is the rows `indices[r]` of `x`, side by side. Index -1 gives zeros."""

    x: Value
    indices: Indices

    def result(self) -> Value:
        return new_value(self.indices.rows, self.x.width * self.indices.width)


@dataclass
class JoinColumns(_Copying):
    """The parts, side by side."""

    parts: tuple[Value, ...]

    def result(self) -> Value:
        _require(len({each.rows for each in self.parts}) == 1, "the parts differ in rows")
        return new_value(self.parts[0].rows, sum(each.width for each in self.parts))


@dataclass
class MeanRows(Op):
    """Row `r` is the mean of the rows `indices[r]` of `x`."""

    x: Value
    indices: Indices

    def result(self) -> Value:
        return new_value(self.indices.rows, self.x.width)

    def temporary_bytes(self, element_bytes: int) -> int:
        return (self.indices.width * element_bytes + 4) * self.x.width


@dataclass
class PutRows(_Copying):
    """`x[indices] = rows`, in place."""

    x: Value
    rows: Value
    indices: Indices

    def result(self) -> Value:
        fit = self.x.width == self.rows.width and self.rows.rows == self.indices.rows
        _require(fit, "the rows do not fit")
        return self.x


@dataclass
class Collective(_Copying):
    """Every rank must run it, in the same order."""

    x: Value


class AllReduce(Collective):
    """Sums `x` over the ranks, in place."""

    def result(self) -> Value:
        return self.x


@dataclass
class AllGather(Collective):
    """Every rank's `x`, side by side. Rank `r` contributes `widths[r]` columns."""

    widths: tuple[int, ...]

    def result(self) -> Value:
        return new_value(self.x.rows, sum(self.widths))

    def temporary_bytes(self, element_bytes: int) -> int:
        return (2 * len(self.widths) + 1) * max(self.widths) * element_bytes


def new_value(rows: Rows, width: int) -> Value:
    return Value(Buffer(rows, width), 0, width)


def _like(first: Value, *others: Value) -> Value:
    """A new value of the shape that these must share."""
    shapes = [(each.rows.name, each.width) for each in (first, *others)]
    _require(len(set(shapes)) == 1, f"the shapes {shapes} do not match")
    return new_value(first.rows, first.width)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _find(kind: type[_Operand], items: Iterable[object]) -> Iterator[_Operand]:
    for item in items:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, tuple):
            yield from _find(kind, item)
