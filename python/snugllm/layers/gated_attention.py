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
        assert self.head_norm and self.rotary
        group, layer = stream.claim(self.cache(at.shard))
        table, size = stream.table(at, self.rotary), self.heads.size
        width, kv_width = (len(split.own) for split in self.heads.split(at.shard))
        packed = project(at, x, *self.projections(at, x.width))
        queries, gates, keys, vals = packed.split(width, width, kv_width, kv_width)
        queries, keys = (
            at.ops.emit(Rope(self.head_norm(at / self.name / name, each, size), table, size))
            for name, each in zip(self.head_norms, (queries, keys), strict=True)
        )
        write_kv(at, keys, vals, group, layer)
        mixed = at.ops.emit(PagedAttention(queries, group, layer, self.scale))
        return at.ops.emit(Multiply(mixed, gates, "sigmoid"))
