"""A decoder's layers may differ from each other, and new ops and layers need no case elsewhere."""

from dataclasses import dataclass, replace

from snugllm.graph.footprint import scratch_bytes
from snugllm.graph.model import KVGroup, Shard
from snugllm.graph.ops import Op, Projection, new_value
from snugllm.graph.placement import place
from snugllm.graph.values import Value
from snugllm.layers.attention import Attention, Heads
from snugllm.layers.decoder import Decoder, trace_model
from snugllm.layers.layer import Layer, Norms
from snugllm.layers.mlp import MLP
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope

ATTENTION = Attention(Heads(4, 2, 16))
LAYER = Layer(ATTENTION, MLP(96, "silu"), Norms(Norm("rms", 1e-6)))


@dataclass
class Unheard(Op):
    x: Value
    router: Projection

    def result(self):
        return new_value(self.x.rows, self.x.width)

    def scratch_bytes(self, num_rows):
        return num_rows[self.x.rows.name] << 30


def unheard(at, x):
    return at.ops.emit(Unheard(x, Projection(at.matrix("router", (8, x.width)))))


def trace(*layers):
    return trace_model(Scope(Shard()), Decoder(100, 64, layers, tied=True))


def test_mixers_with_equal_caches_share_a_group():
    near = replace(LAYER, mixer=replace(ATTENTION, window=8))
    wide = replace(LAYER, mixer=Attention(Heads(2, 1, 32)))
    model = trace(near, LAYER, wide, near, LAYER)
    assert model.kv_groups == (KVGroup(2, 2, 16), KVGroup(1, 1, 32), KVGroup(2, 2, 16, 8))
    for name in ("write_kv", "paged_attention"):
        places = [(op.group, op.layer) for op in model.decoder.ops if op.name == name]
        assert places == [(2, 0), (0, 0), (1, 0), (2, 1), (0, 1)]


def test_a_new_op_is_placed_and_planned_from_its_definition():
    model = trace(replace(LAYER, ffn=unheard), LAYER)
    (op,) = [op for op in model.decoder.ops if op.name == "unheard"]
    assert op.matrices == [model.weights["model.layers.0.router"]]
    assert op.source.startswith("test_layers.py:")
    columns = place(model.decoder).columns
    assert abs(columns[op.out.buffer] - columns[op.x.buffer]) >= 64
    assert scratch_bytes(model.decoder, {"tokens": 3, "outputs": 1}, 0) == 3 << 30
