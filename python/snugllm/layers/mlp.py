"""The feed-forward half of a transformer layer, gated or plain."""

from dataclasses import dataclass

from snugllm.graph.ops import Activation, GatedLinear
from snugllm.graph.values import Value
from snugllm.layers.linear import joining_linear, project, projection
from snugllm.layers.scope import Scope
from snugllm.layers.split import split_width

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
"""By their names in config.json."""


@dataclass(frozen=True)
class MLP:
    width: int
    activation: Activation
    bias: bool = False
    gate: str | None = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"

    def __call__(self, at: Scope, x: Value) -> Value:
        split = split_width(self.width, at.shard, at.shard.column_alignment)
        shape, rows = (self.width, x.width), (split.own,)
        up = projection(at / self.up, shape, self.bias, rows)
        if self.gate:
            gate = projection(at / self.gate, shape, self.bias, rows)
            inner = at.ops.emit(GatedLinear(x, gate, up, self.activation))
        else:
            inner = project(at, x, up, activation=self.activation)
        return joining_linear(at / self.down, inner, split, x.width, bias=self.bias)
