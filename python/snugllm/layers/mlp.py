"""The feed-forward half of a transformer layer, gated or plain."""

from dataclasses import replace

from snugllm.graph.ops import Activation, GatedLinear, Projection
from snugllm.graph.values import Value
from snugllm.layers.linear import joining_linear, project, projection
from snugllm.layers.scope import Scope
from snugllm.layers.split import split_width
from snugllm.record import record

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
"""By their names in config.json."""


@record
class MLP:
    width: int
    activation: Activation
    bias: bool = False
    gate: str | None = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    """If it is `gate` too, that tensor holds the gate's rows and then these."""
    down: str = "mlp.down_proj"

    def __call__(self, at: Scope, x: Value) -> Value:
        split = split_width(self.width, at.shard, at.shard.column_alignment)
        up = self._projection(at / self.up, x.width, split.own, 1)
        if self.gate:
            gate = self._projection(at / self.gate, x.width, split.own, 0)
            inner = at.ops.emit(GatedLinear(x, gate, up, self.activation))
        else:
            inner = project(at, x, up, activation=self.activation)
        return joining_linear(at / self.down, inner, split, x.width, bias=self.bias)

    def _projection(self, at: Scope, num_inputs: int, own: range, half: int) -> Projection:
        if self.gate != self.up:
            return projection(at, (self.width, num_inputs), self.bias, (own,))
        rows = range(own.start + half * self.width, own.stop + half * self.width)
        weight, bias = projection(at, (2 * self.width, num_inputs), self.bias, (rows,))
        bias = bias and replace(bias, name=f"{bias.name}[{half}]")
        return Projection(replace(weight, name=f"{weight.name}[{half}]"), bias)
