"""RMS and layer normalisation."""

from dataclasses import dataclass

from snugllm.graph.ops import NormKind
from snugllm.graph.values import Value
from snugllm.graph.weights import WeightSpec
from snugllm.layers.scope import Scope


@dataclass(frozen=True)
class Norm:
    """A layer norm has a bias, and an RMS norm has none."""

    kind: NormKind
    eps: float
    offset: float = 0.0
    """Added to the stored weight."""

    def __call__(self, at: Scope, x: Value, width: int | None = None) -> Value:
        """Normalises whole rows, or each run of `width` columns."""
        return at.ops.norm(x, self.kind, *self._weights(at, width or x.width), eps=self.eps)

    def of_sum(
        self, at: Scope, residual: Value, x: Value, scale: float = 1.0
    ) -> tuple[Value, Value]:
        """`residual + x * scale`, and that sum normalised."""
        weight, bias = self._weights(at, x.width)
        return at.ops.add_norm(residual, x, self.kind, weight, bias, eps=self.eps, scale=scale)

    def _weights(self, at: Scope, width: int) -> tuple[WeightSpec, WeightSpec | None]:
        bias = at.vector("bias", width) if self.kind == "layer" else None
        return at.vector("weight", width, offset=self.offset), bias
