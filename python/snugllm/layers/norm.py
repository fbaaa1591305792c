"""RMS and layer normalisation."""

from typing import Literal

from snugllm.graph import ops
from snugllm.graph.values import Value
from snugllm.graph.weights import WeightSpec
from snugllm.layers.scope import Scope
from snugllm.record import record


@record
class Norm:
    """A layer norm has a bias, and an RMS norm has none."""

    kind: Literal["rms", "layer"]
    eps: float
    offset: float = 0.0
    """Added to the stored weight."""

    def __call__(self, at: Scope, x: Value, width: int | None = None) -> Value:
        """Normalises whole rows, or each run of `width` columns."""
        return at.ops.emit(ops.Norm(x, *self._operands(at, width or x.width)))

    def of_sum(
        self, at: Scope, residual: Value, x: Value, scale: float = 1.0
    ) -> tuple[Value, Value]:
        """`residual + x * scale`, and that sum normalised."""
        op = ops.AddNorm(x, *self._operands(at, x.width), residual, scale)
        return op.total, at.ops.emit(op)

    def _operands(self, at: Scope, width: int) -> tuple[bool, WeightSpec, WeightSpec | None, float]:
        bias = at.vector("bias", width) if self.kind == "layer" else None
        return self.kind == "layer", at.vector("weight", width, offset=self.offset), bias, self.eps
