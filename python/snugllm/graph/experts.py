"""The two ops of a mixture of experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from snugllm.graph.ops import Activation, Op, Projection, new_value
from snugllm.graph.values import Value
from snugllm.graph.weights import WeightSpec

Scoring = Literal["softmax", "sigmoid"]

# The native kernel works on this many choices at a time at most, and this many for each row.
_WAVE_ROWS, _CHOICES_A_ROW = 256, 16


class Expert(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


class Clamp(NamedTuple):
    """gpt-oss's gating, in place of `activation(gate) * up`.

    With `g = min(gate, limit)`, it is `g * sigmoid(slope * g) * (clip(up, -limit, limit) + 1)`.
    """

    limit: float
    slope: float


@dataclass
class Route(Op):
    """Each row's `top_k` weights, best first, and then the numbers of their experts.

    Experts are chosen by `score + bias`, and weighed by `score * scale * expert_scales`. The result
    is float32 on every backend.
    """

    logits: Value
    top_k: int
    scoring: Scoring = "softmax"
    renormalise: bool = True
    """Divides the chosen scores by their sum plus `eps`."""
    eps: float = 0.0
    scale: float = 1.0
    bias: WeightSpec | None = None
    expert_scales: WeightSpec | None = None

    def result(self) -> Value:
        return new_value(self.logits.rows, 2 * self.top_k)

    def temporary_bytes(self, element_bytes: int) -> int:
        return 12 * self.logits.width + 40 * self.top_k


@dataclass
class Experts(Op):
    """For each row, the weighted sum of `down(activation(gate(x)) * up(x))` over its `routes`.

    A choice of an expert that another rank holds adds nothing.
    """

    x: Value
    routes: Value
    experts: tuple[Expert, ...]
    """This rank's, which are numbered from `first_expert`."""
    first_expert: int
    num_experts: int
    """On all ranks together."""
    activation: Activation
    clamp: Clamp | None = None

    @property
    def top_k(self) -> int:
        return self.routes.width // 2

    @property
    def inner_width(self) -> int:
        return self.experts[0].down.weight.shape[1]

    def result(self) -> Value:
        return new_value(self.x.rows, self.x.width)

    def values(self) -> list[Value]:
        # Searching the fields would walk through hundreds of weights.
        return [self.out, self.x, self.routes]

    def scratch_bytes(self, num_rows: Mapping[str, int]) -> int:
        """For each choice: its two rows, and the wider one prepared."""
        widths = (self.x.width, self.inner_width)
        choices = min(num_rows[self.x.rows.name] * _CHOICES_A_ROW, _WAVE_ROWS)
        return 4 * choices * (sum(widths) + max(widths))

    def temporary_bytes(self, element_bytes: int) -> int:
        # The gating's copies, or later each choice's output. Sorting takes the rest.
        widest = max(4 * self.inner_width, 3 * self.inner_width + self.x.width)
        return self.top_k * (widest * element_bytes + 64) + 8 * self.x.width
