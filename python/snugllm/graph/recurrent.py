"""The ops that carry a float32 state of fixed size from each token of a sequence to the next."""

from dataclasses import dataclass
from typing import NamedTuple

from snugllm.graph.ops import Activation, Op, new_value
from snugllm.graph.values import Indices, Value
from snugllm.graph.weights import WeightSpec

STATE_ALIGNMENT = 16
"""In floats: a cache line, and the native kernels' vector."""


class State(NamedTuple):
    """The slots that each row reads and writes, as the batch gives them, and a place in a slot."""

    reads: Indices
    writes: Indices
    offset: int


class DeltaHeads(NamedTuple):
    """Consecutive value heads share a key head."""

    num_key_heads: int
    key_size: int
    num_value_heads: int
    value_size: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        keys = self.num_key_heads * self.key_size
        return keys, keys, self.num_value_heads * self.value_size

    @property
    def state_floats(self) -> int:
        columns = self.value_size + -self.value_size % STATE_ALIGNMENT
        return self.num_value_heads * self.key_size * columns


@dataclass
class CausalConv(Op):
    """Filters each column by its `taps` weights, the last of which meets the row itself.

    The state is the `taps - 1` rows of `x` before. With no weights, it gives the first.
    """

    x: Value
    state: State
    weight: WeightSpec | None
    bias: WeightSpec | None
    taps: int
    activation: Activation | None = None

    def result(self) -> Value:
        if self.weight and self.weight.shape != (self.x.width * self.taps,):
            raise ValueError(f"{self.weight.name} cannot filter {self.x.width} columns")
        return new_value(self.x.rows, self.x.width)

    def temporary_bytes(self, element_bytes: int) -> int:
        return 24 * self.x.width


@dataclass
class GatedDelta(Op):
    """The gated delta rule. `x` holds queries, keys and values; `gates` holds `a`, then `b`.

    Each head of `q` and `k` is scaled to unit length. A value head's `[key, value]` state then
    takes `S *= exp(-exp(log_rate) * softplus(a + step_bias))` and
    `S += sigmoid(b) * outer(k, v - k @ S)`, and gives `q @ S / sqrt(key_size)`.
    """

    x: Value
    state: State
    gates: Value
    log_rates: WeightSpec
    step_bias: WeightSpec
    heads: DeltaHeads

    def result(self) -> Value:
        heads = self.heads
        if (self.x.width, self.gates.width) != (sum(heads.widths), 2 * heads.num_value_heads):
            raise ValueError(f"the inputs do not fit {heads}")
        return new_value(self.x.rows, heads.widths[2])

    def temporary_bytes(self, element_bytes: int) -> int:
        return 0
