"""Attention that reads an earlier layer's keys and values, and keeps none of its own."""

from snugllm.graph.model import OUTPUTS
from snugllm.graph.ops import PagedAttention, Rope, TakeRows
from snugllm.graph.values import Value
from snugllm.layers.attention import Attention
from snugllm.layers.layer import Stream
from snugllm.layers.linear import project
from snugllm.layers.scope import Scope
from snugllm.record import record


@record
class SharedAttention(Attention):
    """Reads the latest layer with an equal cache. It runs on the output rows alone."""

    def mix(self, at: Scope, x: Value, stream: Stream) -> Value:
        ops, size, cache = at.ops, self.heads.size, self.cache(at.shard)
        rows = ops.indices("output_rows", OUTPUTS)
        queries = project(at, x, self.projections(at, x.width)[0])
        if self.head_norm:
            queries = self.head_norm(at / self.name / self.head_norms[0], queries, size)
        if self.rotary:
            ops.emit(Rope(queries, ops.emit(TakeRows(stream.table(at, self.rotary), rows)), size))
        group, layer = stream.caches.index(cache), stream.claimed[cache] - 1
        return ops.emit(PagedAttention(queries, group, layer, self.scale, rows=rows))
