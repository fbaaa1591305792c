"""Mixers that keep a state of fixed size in place of keys and values."""

from collections.abc import Sequence
from dataclasses import replace

from snugllm.config.section import Section
from snugllm.graph.model import Shard
from snugllm.graph.ops import Activation, Multiply
from snugllm.graph.recurrent import CausalConv, DeltaHeads, GatedDelta
from snugllm.graph.values import Value
from snugllm.layers.layer import Stream
from snugllm.layers.linear import joining_linear, project, projection
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope
from snugllm.layers.split import Split, split_heads, split_width
from snugllm.record import record

_MOST_TAPS = 16


@record
class Filter:
    """A depthwise causal convolution."""

    taps: int
    bias: bool = False
    activation: Activation | None = None

    def __call__(
        self, at: Scope, x: Value, stream: Stream, width: int, columns: tuple[range, ...]
    ) -> Value:
        """`x` holds this rank's `columns` of the whole `width`."""
        runs = tuple(range(run.start * self.taps, run.stop * self.taps) for run in columns)
        flat = at.vector("weight", width * self.taps, runs)
        weight = replace(flat, stored_shape=(width, 1, self.taps))
        bias = at.vector("bias", width, columns) if self.bias else None
        state = stream.claim_state(at, (self.taps - 1) * x.width)
        return at.ops.emit(CausalConv(x, state, weight, bias, self.taps, self.activation))


def count_taps(config: Section, key: str, default: int) -> int:
    if config.count(key, default) > _MOST_TAPS:
        raise config.invalid(key, f"at most {_MOST_TAPS}")
    return config.count(key, default)


def attending_layers(config: Section, default: list[bool], other: str) -> list[bool]:
    """Which layers attend: those that `layer_types` does not mark as `other`, if it is there."""
    known = (other, "full_attention")
    types = config.get("layer_types", [known[each] for each in default])
    valid = isinstance(types, list) and len(types) >= len(default)
    if not valid or any(each not in known for each in types):
        raise config.invalid("layer_types", f"{' or '.join(known)} for each of the layers")
    attends = [each != other for each in types[: len(default)]]
    if not any(attends):
        raise config.invalid("layer_types", "full_attention for at least one of the layers")
    return attends


@record
class ShortConv:
    """A `Mixer`: a filter between two gates. Ranks divide its columns."""

    filter: Filter
    name: str = "conv"

    def cache(self, shard: Shard) -> None:
        return None

    def mix(self, at: Scope, x: Value, stream: Stream) -> Value:
        at, split = at / self.name, self._split(at, x.width)
        weight = projection(
            at / "in_proj", (3 * x.width, x.width), self.filter.bias, _stacked([split] * 3)
        )
        before, after, signal = project(at, x, weight).split(*[len(split.own)] * 3)
        gated = at.ops.emit(Multiply(signal, before))
        filtered = self.filter(at / "conv", gated, stream, x.width, (split.own,))
        return at.ops.emit(Multiply(filtered, after))

    def join(self, at: Scope, mixed: Value, hidden_size: int) -> Value:
        at, split = at / self.name / "out_proj", self._split(at, hidden_size)
        return joining_linear(at, mixed, split, hidden_size, bias=self.filter.bias)

    def _split(self, at: Scope, width: int) -> Split:
        return split_width(width, at.shard, at.shard.column_alignment)


@record
class DeltaNet:
    """A `Mixer`: a filter, the gated delta rule, and a gated norm. Ranks divide its heads."""

    heads: DeltaHeads
    filter: Filter
    norm: Norm
    name: str = "linear_attn"

    def cache(self, shard: Shard) -> None:
        return None

    def mix(self, at: Scope, x: Value, stream: Stream) -> Value:
        at, whole = at / self.name, self.heads
        values, keys = self._split(at)
        own = whole._replace(num_key_heads=len(keys.own), num_value_heads=len(values.own))
        key_columns, value_columns = keys.scaled(whole.key_size), values.scaled(whole.value_size)
        width, columns = sum(whole.widths), _stacked([key_columns, key_columns, value_columns])
        qkv = projection(at / "in_proj_qkv", (width, x.width), False, columns)
        z = projection(at / "in_proj_z", (whole.widths[2], x.width), False, (value_columns.own,))
        signal, output_gate = project(at, x, qkv, z).split(sum(own.widths), own.widths[2])
        # An error in a decay compounds over the tokens, so like a router these stay in floats.
        unquantized, count = replace(at, role="router"), whole.num_value_heads
        a, b = (
            projection(unquantized / name, (count, x.width), False, (values.own,))
            for name in ("in_proj_a", "in_proj_b")
        )
        gates = project(at, x, a, b)
        signal = self.filter(at / "conv1d", signal, stream, width, columns)
        rates, bias = (at.vector(name, count, (values.own,)) for name in ("A_log", "dt_bias"))
        state = stream.claim_state(at, own.state_floats)
        mixed = at.ops.emit(GatedDelta(signal, state, gates, rates, bias, own))
        mixed = self.norm(at / "norm", mixed, whole.value_size)
        return at.ops.emit(Multiply(mixed, output_gate, "silu"))

    def join(self, at: Scope, mixed: Value, hidden_size: int) -> Value:
        columns = self._split(at)[0].scaled(self.heads.value_size)
        return joining_linear(at / self.name / "out_proj", mixed, columns, hidden_size, bias=False)

    def _split(self, at: Scope) -> tuple[Split, Split]:
        """Each rank's value heads, and its key heads."""
        heads = self.heads
        return split_heads(heads.num_value_heads, heads.num_key_heads, heads.value_size, at.shard)


def _stacked(parts: Sequence[Split]) -> tuple[range, ...]:
    """This rank's runs of a dimension in which the parts follow each other."""
    if len(parts[0].runs) == 1:
        return (range(sum(part.total for part in parts)),)
    starts = (sum(part.total for part in parts[:index]) for index in range(len(parts)))
    pairs = zip(starts, parts, strict=True)
    return tuple(range(start + part.own.start, start + part.own.stop) for start, part in pairs)
