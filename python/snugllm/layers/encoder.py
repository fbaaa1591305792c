"""The stack of unmasked, pre-norm layers in every vision and audio encoder."""

from collections.abc import Callable

from snugllm.graph import ops
from snugllm.graph.values import Rows, Value
from snugllm.layers.attention import Attention
from snugllm.layers.linear import project, projection
from snugllm.layers.mlp import MLP
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope
from snugllm.record import record

PATCHES = Rows("patches")
"""The rows that attend to each other."""
FEATURES = Rows("features", within=PATCHES)
"""The rows that reach the decoder."""


@record
class Encoder:
    num_layers: int
    attention: Attention
    mlp: MLP
    norm: Norm
    norms: tuple[str, str]
    """Before attention, and before the MLP."""
    branch_scales: tuple[str, str] | None = None
    """Learned factors on the outputs of attention and of the MLP."""

    def __call__(
        self,
        layers: Scope,
        x: Value,
        final_norm: Scope | None,
        segments_of: Callable[[int], str] = lambda layer: "segments",
        rotation: Value | None = None,
        tap: Callable[[int, Value], None] = lambda layer, output: None,
    ) -> Value:
        """Each layer attends within the segments of the input that `segments_of` names."""
        attention = self.attention
        if attention.heads.num_heads < layers.shard.size:
            layers = layers.replicated()
        residual, x = x, self.norm(layers / 0 / self.norms[0], x)
        for index in range(self.num_layers):
            at = layers / index
            segments = at.ops.indices(segments_of(index), Rows(segments_of(index)))
            qkv = attention.qkv(at, x, rotation)
            x = at.ops.emit(ops.Attention(*qkv, segments, attention.heads.size, attention.scale))
            x = attention.join(at, x, residual.width)
            residual, x = self._add(at, 0, residual, x, at / self.norms[1])
            is_last = index == self.num_layers - 1
            following = final_norm if is_last else layers / (index + 1) / self.norms[0]
            residual, x = self._add(at, 1, residual, self.mlp(at, x), following)
            tap(index, residual)
        return x

    def _add(
        self, at: Scope, branch: int, residual: Value, x: Value, norm: Scope | None
    ) -> tuple[Value, Value]:
        if norm and not self.branch_scales:
            return self.norm.of_sum(norm, residual, x)
        scales = at.vector(self.branch_scales[branch], x.width) if self.branch_scales else None
        total = at.ops.emit(ops.Add(residual, x, weight=scales))
        return total, self.norm(norm, total) if norm else total


def embed_patches(at: Scope, kernel_shape: tuple[int, ...], *, bias: bool) -> Value:
    """A convolution whose stride is its size, over the input `pixels` of flattened patches."""
    kernel = projection(at, kernel_shape, bias)
    return project(at, at.ops.floats("pixels", PATCHES, kernel.weight.shape[1]), kernel)


def add_positions(at: Scope, x: Value, name: str, num_positions: int) -> Value:
    """Adds the rows of a learned table that the input `positions` picks."""
    table = at.matrix(name, (num_positions, x.width))
    rows = at.ops.emit(ops.Embed(at.ops.indices("positions", x.rows), table))
    return at.ops.emit(ops.Add(x, rows))
