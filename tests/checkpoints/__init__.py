"""Tiny random checkpoints in each family's published layout, and full-size configs.

Everything is written with numpy, so no test imports torch to get a model.
"""

from pathlib import Path

from tests.checkpoints import (
    experts,
    fuyu,
    gemma4,
    hybrids,
    internvl,
    mistral3,
    phi3,
    qwen2_5_vl,
    qwen3_vl,
    siglip,
    smollm3,
    text,
    whisper,
)
from tests.checkpoints.tensors import Tensors
from tests.checkpoints.tokenizer import write_json

FULL_SIZE = Path(__file__).parent / "full_size"
"""A folder for each large model, with its config and no weights."""

FAMILIES = {
    "llama": text.LLAMA,
    "mistral": text.MISTRAL,
    "granite": text.GRANITE,
    "qwen2": text.QWEN2,
    "qwen3": text.QWEN3,
    "granite_moe": experts.GRANITE_MOE,
    "mixtral": experts.MIXTRAL,
    "qwen3_moe": experts.QWEN3_MOE,
    "olmoe": experts.OLMOE,
    "gpt_oss": experts.GPT_OSS,
    "qwen3_5_text": hybrids.QWEN3_5_TEXT,
    "qwen3_5_moe_text": hybrids.QWEN3_5_MOE_TEXT,
    "qwen3_5": hybrids.QWEN3_5,
    "qwen3_5_moe": hybrids.QWEN3_5_MOE,
    "lfm2": hybrids.LFM2,
    "lfm2_moe": hybrids.LFM2_MOE,
    "smollm3": smollm3.SMOLLM3,
    "phi3": phi3.PHI3,
    "ministral3": mistral3.MINISTRAL3,
    "mistral3": mistral3.MISTRAL3,
    "gemma4_text": gemma4.GEMMA4_TEXT,
    "gemma4_moe": gemma4.GEMMA4_MOE,
    "gemma4": gemma4.GEMMA4,
    "gemma3_text": siglip.GEMMA3_TEXT,
    "gemma3": siglip.GEMMA3,
    "smolvlm": siglip.SMOLVLM,
    "idefics3": siglip.IDEFICS3,
    "qwen2_5_vl": qwen2_5_vl.QWEN2_5_VL,
    "qwen3_vl": qwen3_vl.QWEN3_VL,
    "qwen3_vl_moe": qwen3_vl.QWEN3_VL_MOE,
    "internvl": internvl.INTERNVL,
    "fuyu": fuyu.FUYU,
    "whisper": whisper.WHISPER,
}


def write_checkpoint(folder, family, seed=0, **overrides):
    """`overrides` change config.json, and the weights follow. Nested objects are merged."""
    recipe = FAMILIES[family]
    config = _merged({"torch_dtype": "float32", **recipe.config}, overrides)
    tensors = Tensors(seed)
    recipe.add_tensors(tensors, config)
    tensors.save(folder / "model.safetensors", config["torch_dtype"])
    write_json(folder, "config.json", config)
    recipe.write_files(folder, config)
    return folder


def _merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}
