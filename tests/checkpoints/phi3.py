"""Phi-3, which keeps its queries, keys and values in one tensor, and its gate and up in another."""

import numpy as np

from tests.checkpoints.family import Family
from tests.checkpoints.text import SIZES, add_llama, write_chatml

_FUSED = {
    "self_attn.qkv": ("self_attn.q", "self_attn.k", "self_attn.v"),
    "mlp.gate_up": ("mlp.gate", "mlp.up"),
}


def _add_tensors(tensors, config):
    add_llama(tensors, config)
    for index in range(config["num_hidden_layers"]):
        name = f"model.layers.{index}.{{}}_proj.weight".format
        for whole, parts in _FUSED.items():
            tensors[name(whole)] = np.concatenate([tensors.pop(name(each)) for each in parts])


PHI3 = Family(
    {
        "architectures": ["Phi3ForCausalLM"],
        "model_type": "phi3",
        **SIZES,
        "intermediate_size": 104,
        "pad_token_id": 0,
        "partial_rotary_factor": 0.75,
        "sliding_window": 262144,
        "original_max_position_embeddings": 64,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5],
            "long_factor": [1.2, 2.0, 5.0, 11.0, 20.0, 40.0],
        },
    },
    _add_tensors,
    write_chatml,
)
