"""Mixtral: Mistral's attention, and experts in every layer."""

from dataclasses import replace

from snugllm.graph.model import Model
from snugllm.layers.decoder import trace_model
from snugllm.layers.experts import read_routed_mlp, with_ffn
from snugllm.layers.scope import Scope
from snugllm.models import llama
from snugllm.models.family import Variant

_DEFAULTS = {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
_RENAMES = ((r"\.mlp\.", ".block_sparse_moe."),)


def trace(root: Scope, variant: Variant) -> Model:
    config = variant.config.with_defaults(_DEFAULTS)
    ffn = read_routed_mlp(config)
    ffn = replace(
        ffn,
        router=replace(ffn.router, name="block_sparse_moe.gate"),
        name="block_sparse_moe.experts",
        modules=("w1", "w3", "w2"),
    )
    return trace_model(root, with_ffn(llama.mistral(config), ffn), renames=_RENAMES)
