"""An ffn that sends each row to a few of many small MLPs."""

from collections.abc import Callable
from dataclasses import replace

from snugllm.config.section import Section
from snugllm.errors import ConfigError
from snugllm.graph.experts import Clamp, Expert, Experts, Route, Scoring
from snugllm.graph.model import Shard
from snugllm.graph.ops import Activation, Add, AllReduce, Linear, Projection
from snugllm.graph.values import Value
from snugllm.graph.weights import ExpertBank, WeightSpec
from snugllm.layers.decoder import Decoder
from snugllm.layers.linear import projection
from snugllm.layers.mlp import ACTIVATIONS
from snugllm.layers.scope import Scope
from snugllm.layers.split import split_width
from snugllm.record import record

_MOST_EXPERTS = 1024


@record
class Router:
    """Its fields are those of `Route`, with weights as their names within the layer."""

    num_experts: int
    top_k: int
    name: str = "mlp.gate"
    logit_bias: bool = False
    logit_scale: float = 1.0
    scoring: Scoring = "softmax"
    renormalise: bool = True
    eps: float = 0.0
    scale: float = 1.0
    selection_bias: str | None = None
    expert_scales: str | None = None

    def __call__(self, at: Scope, x: Value) -> Value:
        """Every rank makes the same choice by itself."""
        count = self.num_experts
        gate = projection(replace(at, role="router") / self.name, (count, x.width), self.logit_bias)
        logits = at.ops.emit(Linear(x, (gate,), scale=self.logit_scale))
        names = (self.selection_bias, self.expert_scales)
        bias, scales = (at.vector(name, count) if name else None for name in names)
        weighing = (self.scoring, self.renormalise, self.eps, self.scale)
        return at.ops.emit(Route(logits, self.top_k, *weighing, bias, scales))


def read_router(config: Section, top_k_key: str = "num_experts_per_tok") -> Router:
    key = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    num_experts, top_k = config.count(key), config.count(top_k_key)
    if num_experts > _MOST_EXPERTS:
        raise config.invalid(key, f"at most {_MOST_EXPERTS}")
    if top_k > num_experts:
        raise config.invalid(top_k_key, f"at most {key} ({num_experts})")
    return Router(num_experts, top_k)


@record
class RoutedMLP:
    """Names each expert's tensors apart. Stacked ones, transposed or not, are found by those."""

    router: Router
    width: int
    """Of one expert."""
    activation: Activation = "silu"
    name: str = "mlp.experts"
    modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    bias: bool = False
    clamp: Clamp | None = None
    interleaved: bool = False
    """In a stack, gate and up outputs alternate."""
    shared: Callable[[Scope, Value], Value] | None = None
    """An ffn that every row passes through, beside its experts."""

    def __call__(self, at: Scope, x: Value, router_input: Value | None = None) -> Value:
        routes, count = self.router(at, router_input or x), self.router.num_experts
        held, inner = self._split(at.shard)
        among = at / self.name
        sizes = (count, held, self.width, x.width)
        bank = ExpertBank(among.prefix, self.modules, *sizes, self.interleaved)
        experts = tuple(self._expert(among / index, bank, inner) for index in held)
        op = Experts(x, routes, experts, held.start, count, self.activation, self.clamp)
        out = at.ops.emit(op)
        if at.shard.size > 1:
            at.ops.emit(AllReduce(out))
        return at.ops.emit(Add(out, self.shared(at, x))) if self.shared else out

    def _split(self, shard: Shard) -> tuple[range, range]:
        """This rank's experts, and its part of the width of each."""
        count, alignment = self.router.num_experts, shard.column_alignment
        if not shard.expert_parallel:
            split = split_width(self.width, shard, alignment)
            # A cut inside a quantization group is impossible, so then whole experts are dealt out.
            if split.is_aligned(alignment):
                return range(count), split.own
        if count < shard.size:
            cause = "enable_expert_parallel" if shard.expert_parallel else "this quantization"
            raise ConfigError(
                f"With {cause} each rank holds whole experts, and the model has only {count}. "
                f"Use tensor_parallel_size={count} or less."
            )
        return split_width(count, shard).own, range(self.width)

    def _expert(self, at: Scope, bank: ExpertBank, inner: range) -> Expert:
        def banked(weight: WeightSpec, bias: WeightSpec | None) -> Projection:
            return Projection(replace(weight, bank=bank), bias)

        def widening(at: Scope) -> Projection:
            bias = at.vector("bias", self.width, (inner,)) if self.bias else None
            return banked(at.matrix("weight", (self.width, bank.hidden_size), (inner,)), bias)

        gate, up, down = (at / module for module in self.modules)
        bias = down.vector("bias", bank.hidden_size) if self.bias else None
        if bias and inner.start > 0:
            # The sum over ranks must hold the bias once.
            at.left_to_rank_zero.append(bias.tensor)
            bias = None
        weight = down.matrix("weight", (bank.hidden_size, self.width), columns=inner)
        return Expert(widening(gate), widening(up), banked(weight, bias))


def read_routed_mlp(config: Section, width_key: str = "intermediate_size") -> RoutedMLP:
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    return RoutedMLP(read_router(config), config.count(width_key), activation)


def with_ffn(decoder: Decoder, ffn: RoutedMLP) -> Decoder:
    return replace(decoder, layers=tuple(replace(layer, ffn=ffn) for layer in decoder.layers))
