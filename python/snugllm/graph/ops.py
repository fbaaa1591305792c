"""The ops that a backend must run. An op writes `out`; one without `out` works in place."""

from dataclasses import dataclass, field, fields
from typing import Literal

from snugllm.graph.values import Indices, Value
from snugllm.graph.weights import WeightSpec

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2"]
NormKind = Literal["rms", "layer"]


@dataclass(frozen=True)
class Op:
    source: str = field(default="", kw_only=True, compare=False)
    """The line of model code that made this op, as `file:line`."""

    def values(self) -> list[Value]:
        """Every value that the op reads or writes."""
        return [item for item in self._operands() if isinstance(item, Value)]

    def weight_specs(self) -> list[WeightSpec]:
        return [item for item in self._operands() if isinstance(item, WeightSpec)]

    def _operands(self) -> list[object]:
        found: list[object] = []
        for name in (each.name for each in fields(self)):
            item = getattr(self, name)
            found.extend(item if isinstance(item, tuple) else [item])
        return found


@dataclass(frozen=True)
class Embed(Op):
    """`weight[ids - first_id] * scale`, and zeros for an id that another rank holds."""

    out: Value
    ids: Indices
    weight: WeightSpec
    scale: float
    first_id: int


@dataclass(frozen=True)
class Linear(Op):
    """`activation((x @ weight.T + bias) * scale)` for each weight, side by side.

    The weights stay apart because their formats may differ. A backend fuses the work.
    """

    out: Value
    x: Value
    weights: tuple[WeightSpec, ...]
    biases: tuple[WeightSpec | None, ...]
    activation: Activation | None
    scale: float


@dataclass(frozen=True)
class GatedLinear(Op):
    """`activation(x @ gate.T + gate_bias) * (x @ up.T + up_bias)`."""

    out: Value
    x: Value
    gate: WeightSpec
    up: WeightSpec
    gate_bias: WeightSpec | None
    up_bias: WeightSpec | None
    activation: Activation


@dataclass(frozen=True)
class Norm(Op):
    """Normalises each run of `len(weight)` columns: a whole row, or each head."""

    out: Value
    x: Value
    kind: NormKind
    weight: WeightSpec
    bias: WeightSpec | None
    eps: float


@dataclass(frozen=True)
class Add(Op):
    """`residual + x * scale * weight`, where the optional weight holds a factor per column."""

    out: Value
    residual: Value
    x: Value
    scale: float
    weight: WeightSpec | None


@dataclass(frozen=True)
class AddNorm(Op):
    """`total = residual + x * scale`, then `out = norm(total)` over whole rows."""

    out: Value
    total: Value
    residual: Value
    x: Value
    scale: float
    kind: NormKind
    weight: WeightSpec
    bias: WeightSpec | None
    eps: float


@dataclass(frozen=True)
class Rope(Op):
    """Rotates the first `table.width` columns of each head of `x`, in place.

    A table row is `half` cosines, then `half` sines. Column `i` pairs with column `i + half`.
    """

    x: Value
    table: Value
    head_size: int


@dataclass(frozen=True)
class WriteKV(Op):
    """Stores each row at its slot (`block * block_size + offset`) of one layer of a KV group."""

    keys: Value
    vals: Value
    slots: Indices
    group: int
    layer: int
    """Counted within the group."""


@dataclass(frozen=True)
class PagedAttention(Op):
    """Attention over the KV cache, with the batch's block tables.

    A query sees its sequence's keys up to its `last_visible`, and from `position - window + 1`
    if the group has a window. In a cross-attention group it sees all `cross_tokens` keys.
    Consecutive query heads share a KV head.
    """

    out: Value
    queries: Value
    group: int
    layer: int
    scale: float


@dataclass(frozen=True)
class Attention(Op):
    """Unmasked attention within each segment of rows, with as many KV heads as query heads.

    `segments` holds the offsets of the segments, from 0 up to and including the row count.
    """

    out: Value
    queries: Value
    keys: Value
    vals: Value
    segments: Indices
    head_size: int
    scale: float


@dataclass(frozen=True)
class TakeRows(Op):
    """Row `r` is the rows `indices[r]` of `x`, side by side. Index -1 gives zeros."""

    out: Value
    x: Value
    indices: Indices


@dataclass(frozen=True)
class MeanRows(Op):
    """Row `r` is the mean of the rows `indices[r]` of `x`."""

    out: Value
    x: Value
    indices: Indices


@dataclass(frozen=True)
class PutRows(Op):
    """`x[indices] = rows`, in place."""

    x: Value
    rows: Value
    indices: Indices


@dataclass(frozen=True)
class AllReduce(Op):
    """Sums `x` over the ranks, in place."""

    x: Value


@dataclass(frozen=True)
class AllGather(Op):
    """Every rank's `x`, side by side. Rank `r` contributes `widths[r]` columns."""

    out: Value
    x: Value
    widths: tuple[int, ...]
