"""Granite MoE: Granite, with experts in every layer."""

from dataclasses import replace

from snugllm.graph.model import Model
from snugllm.layers.decoder import trace_model
from snugllm.layers.experts import read_routed_mlp, with_ffn
from snugllm.layers.scope import Scope
from snugllm.models import llama
from snugllm.models.family import Variant

_RENAMES = (
    (r"\.input_linear\.weight", ".experts.gate_up_proj"),
    (r"\.output_linear\.weight", ".experts.down_proj"),
    (r"\.router\.weight", ".router.layer.weight"),
)


def trace(root: Scope, variant: Variant) -> Model:
    ffn = read_routed_mlp(variant.config)
    router = replace(ffn.router, name="block_sparse_moe.router.layer")
    ffn = replace(ffn, router=router, name="block_sparse_moe.experts")
    return trace_model(root, with_ffn(llama.granite(variant.config), ffn), renames=_RENAMES)
