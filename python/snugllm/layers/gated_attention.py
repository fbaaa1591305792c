"""Attention whose result is gated by a second half of the queries' projection."""

from snugllm.graph.ops import Multiply, PagedAttention, Projection, Rope
from snugllm.graph.values import Value
from snugllm.layers.attention import Attention, write_kv
from snugllm.layers.layer import Stream
from snugllm.layers.linear import project, projection
from snugllm.layers.scope import Scope


class GatedAttention(Attention):
    """It needs a head norm and a rotary table."""

    def projections(self, at: Scope, hidden_size: int) -> list[Projection]:
        """The file has each head's gate after its query. Here all gates follow all queries."""
        split, size = self.heads.split(at.shard)[0], self.heads.size
        starts = [2 * first + part for part in (0, size) for first in split.own[::size]]
        rows = tuple(range(start, start + size) for start in starts)
        shape = (2 * split.total, hidden_size)
        doubled = projection(at / self.name / self.inputs[0], shape, self.input_biases[0], rows)
        return [doubled, *super().projections(at, hidden_size)[1:]]

    def mix(self, at: Scope, x: Value, stream: Stream) -> Value:
        assert self.rotary
        group, layer = stream.claim(self.cache(at.shard))
        table = stream.table(at, self.rotary)
        width, kv_width = (len(split.own) for split in self.heads.split(at.shard))
        packed = project(at, x, *self.projections(at, x.width))
        queries, gates, keys, vals = packed.split(width, width, kv_width, kv_width)
        queries, keys = self._rotated(at, table, {0: queries, 1: keys})
        write_kv(at, keys, vals, group, layer)
        mixed = at.ops.emit(PagedAttention(queries, group, layer, self.scale))
        return at.ops.emit(Multiply(mixed, gates, "sigmoid"))

    def remember(self, at: Scope, x: Value, stream: Stream) -> None:
        """Stores the rows' keys and values, and does not attend."""
        assert self.rotary
        packed = project(at, x, *self.projections(at, x.width)[1:])
        keys, vals = packed.split(packed.width // 2, packed.width // 2)
        (keys,) = self._rotated(at, stream.table(at, self.rotary), {1: keys})
        write_kv(at, keys, vals, *stream.claim(self.cache(at.shard)))

    def _rotated(self, at: Scope, table: Value, by_norm: dict[int, Value]) -> list[Value]:
        assert self.head_norm
        at, size = at / self.name, self.heads.size
        normed = [self.head_norm(at / self.head_norms[it], x, size) for it, x in by_norm.items()]
        return [at.ops.emit(Rope(x, table, size)) for x in normed]
