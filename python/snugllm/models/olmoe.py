"""OLMoE: experts in every layer, and queries and keys that are normalised over all their heads."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.graph.ops import Rope
from snugllm.graph.values import Value
from snugllm.layers.attention import Attention
from snugllm.layers.decoder import Decoder
from snugllm.layers.experts import read_routed_mlp
from snugllm.layers.layer import Layer, Norms
from snugllm.layers.linear import project
from snugllm.layers.scope import Scope
from snugllm.models import llama
from snugllm.record import record


@record
class _Attention(Attention):
    """A norm needs every head, so each rank projects all queries and keys, and keeps its own."""

    def qkv(
        self, at: Scope, x: Value, rotation: Value | None, query_rotation: Value | None = None
    ) -> tuple[Value, Value, Value]:
        assert self.head_norm and rotation and not query_rotation
        parts = [*self.projections(at.replicated(), x.width)[:2], self.projections(at, x.width)[2]]
        *whole, vals = project(at, x, *parts).split(*(part.weight.shape[0] for part in parts))
        own = []
        for value, name, split in zip(
            whole, self.head_norms, self.heads.split(at.shard), strict=True
        ):
            normalised = self.head_norm(at / self.name / name, value)
            heads = normalised.columns(split.own.start, len(split.own))
            own.append(at.ops.emit(Rope(heads, rotation, self.heads.size)))
        return own[0], own[1], vals


def olmoe(config: Section) -> Decoder:
    config = config.with_defaults({"rms_norm_eps": 1e-5})
    config.require_off("clip_qkv")
    norm, ffn = llama.read_norm(config), read_routed_mlp(config)
    attention = _Attention(**vars(replace(llama.read_attention(config), head_norm=norm)))
    ffn = replace(ffn, router=replace(ffn.router, renormalise=config.flag("norm_topk_prob")))
    return llama.read_decoder(
        config, [Layer(attention, ffn, Norms(norm))] * llama.count_layers(config)
    )
