"""Attention and the projections around it, split by heads."""

from functools import lru_cache
from typing import Literal

from snugllm.config.section import Section
from snugllm.graph.model import KVGroup, Rotary, Shard
from snugllm.graph.ops import PagedAttention, Projection, Rope, UnitNorm, WriteKV
from snugllm.graph.values import Value
from snugllm.graph.weights import WeightSpec
from snugllm.layers.layer import Stream
from snugllm.layers.linear import joining_linear, project, projection
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope
from snugllm.layers.split import Split, split_heads
from snugllm.record import record

QKVLayout = Literal["separate", "stacked", "grouped"]
"""Three tensors; one with all of q, then k, then v; or one with q, k, v for each KV head."""


@record
class Heads:
    num_heads: int
    num_kv_heads: int
    size: int

    def split(self, shard: Shard) -> tuple[Split, Split]:
        """The query columns and the key or value columns of each rank."""
        return _split_columns(self, shard)


def read_heads(config: Section, hidden_size: int, key: str = "num_attention_heads") -> Heads:
    num_heads = config.count(key)
    num_kv_heads = config.count("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of {key} ({num_heads})")
    if not config.has("head_dim") and hidden_size % num_heads:
        raise config.invalid(key, f"a divisor of the hidden size ({hidden_size})")
    return Heads(num_heads, num_kv_heads, config.count("head_dim", hidden_size // num_heads))


@record
class Attention:
    """A `Mixer`. An encoder has no cache, and attends between `qkv` and `join` by itself."""

    heads: Heads
    name: str = "self_attn"
    layout: QKVLayout = "separate"
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    """Where separate ones have no third, the keys' projection gives the values too."""
    input_biases: tuple[bool, ...] = (False, False, False)
    """Like `inputs`, one for each tensor of the layout."""
    output: str = "o_proj"
    output_bias: bool = False
    head_norm: Norm | None = None
    """Applied to each query and key head, before the rotation."""
    head_norms: tuple[str, str] = ("q_norm", "k_norm")
    value_norm_eps: float | None = None
    """Gives each value head an RMS norm with no weight."""
    custom_scale: float | None = None
    rotary: Rotary | None = None
    query_rotary: Rotary | None = None
    """Where the queries have a table of their own."""
    window: int | None = None
    sinks: str | None = None
    """The tensor with a score for each head, which joins its softmax and has no value."""

    @property
    def scale(self) -> float:
        return self.custom_scale or float(self.heads.size**-0.5)

    def projections(self, at: Scope, hidden_size: int) -> list[Projection]:
        """This rank's part of `inputs`. Their outputs are its queries, keys and values."""
        queries, kv = self.heads.split(at.shard)
        parts: list[tuple[int, tuple[range, ...]]]
        if self.layout == "separate":
            parts = [(split.total, (split.own,)) for split in (queries, kv, kv)[: len(self.inputs)]]
        else:
            parts = [(queries.total + 2 * kv.total, _fused_rows(self.heads, self.layout, at.shard))]
        return [
            projection(at / self.name / name, (width, hidden_size), bias, rows)
            for name, bias, (width, rows) in zip(self.inputs, self.input_biases, parts, strict=True)
        ]

    def qkv(
        self, at: Scope, x: Value, rotation: Value | None, query_rotation: Value | None = None
    ) -> tuple[Value, Value, Value]:
        size = self.heads.size
        query_width, kv_width = (len(split.own) for split in self.heads.split(at.shard))
        packed = project(at, x, *self.projections(at, x.width))
        queries, keys = packed.split(query_width, kv_width)
        vals = packed.columns(packed.width - kv_width, kv_width)
        if self.value_norm_eps:
            vals = at.ops.emit(UnitNorm(vals, size, self.value_norm_eps))
        if self.head_norm:
            queries = self.head_norm(at / self.name / self.head_norms[0], queries, size)
            keys = self.head_norm(at / self.name / self.head_norms[1], keys, size)
        if rotation and (self.head_norm or query_rotation):
            at.ops.emit(Rope(queries, query_rotation or rotation, size))
            at.ops.emit(Rope(keys, rotation, size))
        elif rotation:
            at.ops.emit(Rope(packed.columns(0, query_width + kv_width), rotation, size))
        return queries, keys, vals

    def join(self, at: Scope, mixed: Value, hidden_size: int) -> Value:
        """The output projection, over all ranks' heads."""
        queries, _ = self.heads.split(at.shard)
        at = at / self.name / self.output
        return joining_linear(at, mixed, queries, hidden_size, bias=self.output_bias)

    def cache(self, shard: Shard) -> KVGroup:
        size = self.heads.size
        return KVGroup(1, len(self.heads.split(shard)[1].own) // size, size, self.window)

    def mix(self, at: Scope, x: Value, stream: Stream) -> Value:
        group, layer = stream.claim(self.cache(at.shard))
        tables = (stream.table(at, it) if it else None for it in (self.rotary, self.query_rotary))
        queries, keys, vals = self.qkv(at, x, *tables)
        write_kv(at, keys, vals, group, layer)
        return at.ops.emit(PagedAttention(queries, group, layer, self.scale, self._sinks(at)))

    def _sinks(self, at: Scope) -> WeightSpec | None:
        if not self.sinks:
            return None
        columns, size = self.heads.split(at.shard)[0].own, self.heads.size
        own = range(columns.start // size, columns.stop // size)
        return (at / self.name).vector(self.sinks, self.heads.num_heads, (own,))


def write_kv(at: Scope, keys: Value, vals: Value, group: int, layer: int) -> None:
    at.ops.emit(WriteKV(keys, vals, at.ops.indices(f"slots.{group}", keys.rows), group, layer))


@lru_cache(maxsize=8)
def _split_columns(heads: Heads, shard: Shard) -> tuple[Split, Split]:
    queries, kv = split_heads(heads.num_heads, heads.num_kv_heads, heads.size, shard)
    return queries.scaled(heads.size), kv.scaled(heads.size)


@lru_cache(maxsize=8)
def _fused_rows(heads: Heads, layout: QKVLayout, shard: Shard) -> tuple[range, ...]:
    """The rows of a fused tensor that hold this rank's queries, then keys, then values."""
    queries, kv = split_heads(heads.num_heads, heads.num_kv_heads, heads.size, shard)
    group = heads.num_heads // heads.num_kv_heads
    if layout == "stacked":
        order = [*queries.own]
        order += [heads.num_heads + part * kv.total + head for part in (0, 1) for head in kv.own]
    else:
        order = [head + 2 * (head // group) for head in queries.own]
        order += [head * (group + 2) + group + part for part in (0, 1) for head in kv.own]
    runs: list[range] = []
    for start in (head * heads.size for head in order):
        first = runs.pop().start if runs and runs[-1].stop == start else start
        runs.append(range(first, start + heads.size))
    return tuple(runs)
