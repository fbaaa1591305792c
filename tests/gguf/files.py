"""Writes GGUF files with the `gguf` package, changing a checkpoint as the converter does."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.weights.decoding import load_tensors

ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
# Where a block's f16 scales lie, if not at its start.
_HALVES = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)},
    **dict.fromkeys(("MXFP4", "IQ1_M"), ()),
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}
_EXPERT_MODULES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def random_blocks(name, shape, random):
    """Any bits but for the scales, which are of either sign and give weights of about 0.1."""
    size, num_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = random.integers(0, 256, (np.prod(shape) // size, num_bytes), np.uint8)

    def set_scales(values):
        for start in _HALVES.get(name, (0,)):
            blocks[:, start : start + 2] = values[:, None].astype("<f2").view(np.uint8)
            values = values[::-1]
        if name == "IQ1_M":
            bits = values.astype("<f2").view("<u2")[:, None] >> np.arange(0, 16, 4) & 15
            blocks[:, -7::2] = blocks[:, -7::2] & 15 | bits << 4

    if name == "MXFP4":
        blocks[:, 0] = random.integers(120, 124, len(blocks))
    set_scales(np.ones(len(blocks)))
    spread = gguf.dequantize(blocks, Type[name]).std()
    set_scales(
        random.choice([-1, 1], len(blocks)) * random.uniform(0.05, 0.1, len(blocks)) / spread
    )
    return blocks.reshape(*shape[:-1], -1)


def converted(folder, architecture):
    """The keys and float32 tensors that stand for a tiny checkpoint."""
    config = json.loads((folder / "config.json").read_text())
    keys = {f"{architecture}.{new}": config[old] for old, new in _KEYS.items() if config.get(old)}
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        keys[f"{architecture}.attention.sliding_window"] = config["sliding_window"]
    if rope := config.get("rope_scaling"):
        keys[f"{architecture}.rope.scaling.type"] = rope["rope_type"]
        keys[f"{architecture}.rope.scaling.factor"] = rope["factor"]
        if original := rope.get("original_max_position_embeddings"):
            keys[f"{architecture}.rope.scaling.original_context_length"] = original
    if architecture == "gpt-oss":
        keys["gpt-oss.expert_feed_forward_length"] = config["intermediate_size"]
    found = {name: array for name, (_, array) in load_tensors(folder / "model.safetensors").items()}
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], config["num_hidden_layers"])
    tensors = {}
    for name, array in _stacked(found).items():
        if architecture in ("llama", "granite", "granitemoe", "smollm3"):
            heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
            if match := re.search(r"\.([qk])_proj", name):
                halves = array.reshape(heads[match[1]], 2, -1, *array.shape[1:])
                array = halves.swapaxes(1, 2).reshape(array.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            array = array + 1
        name += ".weight" * name.endswith("sinks")
        tensors[names.get_name(name, (".weight", ".bias"))] = np.ascontiguousarray(array)
    return keys | vocabulary(folder), tensors


def _stacked(tensors):
    stacked, members = {}, {}
    for name, array in tensors.items():
        experts = re.sub(r"(\.\d+\.).*", r"\1mlp.experts.", name, count=1)
        ending = "bias" if name.endswith("bias") else "weight"
        if match := re.search(r"experts\.(\d+)\.(\w+)", name):
            module = _EXPERT_MODULES.get(match[2], match[2])
            members.setdefault(f"{experts}{module}.weight", {})[int(match[1])] = array
        elif "input_linear" in name:
            gate, up = np.split(array, 2, axis=1)
            stacked |= {f"{experts}gate_proj.weight": gate, f"{experts}up_proj.weight": up}
        elif "experts.gate_up_proj" in name:
            for start, module in enumerate(("gate_proj", "up_proj")):
                stacked[f"{experts}{module}.{ending}"] = np.moveaxis(array[..., start::2], -1, 1)
        elif "experts.down_proj" in name:
            stacked[f"{experts}down_proj.{ending}"] = np.moveaxis(array, -1, 1)
        else:
            stacked[name] = array
    return stacked | {n: np.stack([m[i] for i in sorted(m)]) for n, m in members.items()}


def vocabulary(folder):
    saved = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    ids, added = saved["model"]["vocab"], {each["content"] for each in saved["added_tokens"]}
    tokens, merges = sorted(ids, key=ids.get), saved["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in added else 1 for token in tokens],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.chat_template": settings.get("chat_template", ""),
    }


def with_random_blocks(tensors, types):
    """The matrices whose rows suit take `types` in turn. Also gives every tensor's floats."""
    random, stored, floats = np.random.default_rng(0), {}, dict(tensors)
    for index, (name, array) in enumerate(sorted(tensors.items())):
        kind = types[index % len(types)]
        is_matrix = array.ndim > 1 and name.endswith("weight") and "gate_inp" not in name
        if is_matrix and array.shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0] == 0:
            blocks = random_blocks(kind, array.shape, random)
            stored[name], floats[name] = (blocks, Type[kind]), gguf.dequantize(blocks, Type[kind])
    return tensors | stored, floats


def write(path, architecture, keys, tensors, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, each in tensors.items():
        array, kind = each if isinstance(each, tuple) else (each, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
