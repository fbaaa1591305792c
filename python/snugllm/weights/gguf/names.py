"""Where llama.cpp's converter puts each of a checkpoint's tensors, and how it moves their rows."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np

from snugllm.arrays import Array
from snugllm.config.section import Section
from snugllm.graph.weights import WeightSpec

_OUTSIDE = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "embedding_norm": "token_embd_norm",
    "lm_head": "output",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
# By a module's name within a layer, with any ffn's block called `mlp`.
_INSIDE = {
    "input_layernorm": "attn_norm",
    "operator_norm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "ffn_norm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in ("q", "k", "v", "qkv")},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    **{f"self_attn.{each}_layernorm": f"attn_{each}_norm" for each in "qk"},
    "self_attn.o_proj": "attn_output",
    "self_attn.out_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    **{"mlp.w1": "ffn_gate", "mlp.w3": "ffn_up", "mlp.w2": "ffn_down"},
    "mlp.gate_up_proj": "ffn_up",
    **dict.fromkeys(("mlp.gate", "mlp.router", "mlp.router.layer", "router.proj"), "ffn_gate_inp"),
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    **{f"conv.{each}": f"shortconv.{each}" for each in ("conv", "in_proj", "out_proj")},
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
# What a prediction head has beside its layer, which follows the model's own.
_PREDICTING = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
_PAIRED_ROPE = ("llama", "granite", "granitemoe", "smollm3", "mistral3")
_TENSOR = re.compile(
    r"(?:.*\blayers\.(?P<layer>\d+)\.|(?:\w+\.)*?(?=\w+\.weight$))"
    r"(?P<module>.*?)(?P<ending>\.weight|\.bias)?"
)
_BLOCK = re.compile(r"^(block_sparse_moe|feed_forward)\.")
_EXPERT = re.compile(r"(?:mlp\.)?experts\.(?P<expert>\d+)\.(?P<module>\w+)")


@dataclass(frozen=True)
class Place:
    """Where a checkpoint's tensor lies in a GGUF tensor."""

    name: str
    expert: int | None = None
    """Its index in a stack."""
    first_row: int = 0
    is_fused: bool = False
    """The GGUF tensor has other rows too."""


class Names:
    def __init__(self, architecture: str, config: Section, stored: Container[str]) -> None:
        self._architecture, self._config, self._stored = architecture, config, stored

    def place(self, spec: WeightSpec) -> Place:
        """Where it is, or else where it should have been."""
        places = list(self._places(spec)) or [Place(spec.tensor)]
        return next((each for each in places if each.name in self._stored), places[0])

    def row_order(self, spec: WeightSpec, name: str) -> Array | None:
        """The stored row of each of the checkpoint's, if they were moved."""
        count, config = spec.stored_shape[0], self._config
        if self._architecture in _PAIRED_ROPE and re.search(r"\.[qk]_proj\.", spec.tensor):
            # Columns that turn together are neighbours, and not half a head apart.
            pairs = np.arange(count).reshape(-1, self._head_size // 2, 2)
            return pairs.swapaxes(1, 2).reshape(-1)
        if ".linear_attn." not in spec.tensor or re.search(r"ssm_(norm|out)", name):
            return None
        whole = re.search(r"attn_(qkv|gate)|conv1d", name)
        values = self._value_order(config.count("linear_value_head_dim") if whole else 1)
        return (
            None if values is None else np.r_[: count - len(values), values + count - len(values)]
        )

    def column_order(self, spec: WeightSpec) -> Array | None:
        """The stored column of each of the checkpoint's, if they were moved."""
        if ".linear_attn.out_proj." not in spec.tensor:
            return None
        return self._value_order(self._config.count("linear_value_head_dim"))

    def _value_order(self, size: int) -> Array | None:
        """The value heads of one key head are dealt out, rather than kept together."""
        keys, values = (self._config.count(f"linear_num_{each}_heads") for each in ("key", "value"))
        if keys == values:
            return None
        return np.arange(values * size).reshape(-1, keys, size).swapaxes(0, 1).reshape(-1)

    @property
    def _head_size(self) -> int:
        config = self._config
        usual = config.count("hidden_size") // config.count("num_attention_heads")
        return config.count("head_dim", usual)

    def _places(self, spec: WeightSpec) -> Iterator[Place]:
        if not (match := _TENSOR.fullmatch(spec.tensor)):
            return
        module, ending = _BLOCK.sub("mlp.", match["module"]), match["ending"] or ""
        predicts = spec.tensor.startswith("mtp.")
        layer = f"blk.{self._config.count('num_hidden_layers') if predicts else match['layer']}."
        if match["layer"] is None:
            if predicts:
                yield Place(f"{layer}nextn.{_PREDICTING[module]}{ending}")
            elif module in _OUTSIDE:
                yield Place(_OUTSIDE[module] + ending)
            return
        if member := _EXPERT.fullmatch(module):
            name, expert = _INSIDE[f"mlp.{member['module']}"], int(member["expert"])
            yield Place(f"{layer}{name}_exps{ending}", expert)
            if name != "ffn_down":
                first_row = spec.stored_shape[0] * (name == "ffn_up")
                yield Place(f"{layer}ffn_gate_up_exps{ending}", expert, first_row, is_fused=True)
            return
        if module == "post_attention_layernorm":
            yield Place(f"{layer}post_attention_norm{ending}")
        if name := _INSIDE.get(module, ""):
            yield Place(layer + name + ending)
        if name in ("attn_q", "attn_k", "attn_v"):
            yield Place(f"{layer}attn_qkv{ending}", None, self._start_in_qkv(name), is_fused=True)

    def _start_in_qkv(self, name: str) -> int:
        heads = self._config.count("num_attention_heads")
        kv_heads = self._config.count("num_key_value_heads", heads)
        return self._head_size * {"attn_q": 0, "attn_k": heads, "attn_v": heads + kv_heads}[name]
