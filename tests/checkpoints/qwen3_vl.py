"""Qwen3-VL, with the real patch size."""

from tests.checkpoints import qwen2_5_vl
from tests.checkpoints.family import Family
from tests.checkpoints.text import SIZES, add_llama
from tests.checkpoints.tokenizer import write_json

VISION = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 60,
    "num_heads": 4,
    "out_hidden_size": SIZES["hidden_size"],
    "patch_size": 16,
    "num_position_embeddings": 49,
}
TOKEN_IDS = {
    "vision_start_token_id": 3,
    "vision_end_token_id": 4,
    "image_token_id": 5,
    "video_token_id": 6,
}


def add_tower(tensors, vision):
    at, width = "model.visual", vision["hidden_size"]
    tensors.linear(f"{at}.patch_embed.proj", width, 3, 2, *[vision["patch_size"]] * 2, bias=True)
    tensors.normal(f"{at}.pos_embed.weight", vision["num_position_embeddings"], width)
    for block in (f"{at}.blocks.{index}" for index in range(vision["depth"])):
        tensors.linear(f"{block}.attn.qkv", 3 * width, width, bias=True)
        tensors.linear(f"{block}.attn.proj", width, width, bias=True)
        tensors.linear(f"{block}.mlp.linear_fc1", vision["intermediate_size"], width, bias=True)
        tensors.linear(f"{block}.mlp.linear_fc2", width, vision["intermediate_size"], bias=True)
        tensors.norm(f"{block}.norm1", width, bias=True)
        tensors.norm(f"{block}.norm2", width, bias=True)
    deep = range(len(vision.get("deepstack_visual_indexes", ())))
    for name in ("merger", *(f"deepstack_merger_list.{index}" for index in deep)):
        tensors.norm(f"{at}.{name}.norm", width if name == "merger" else 4 * width, bias=True)
        tensors.linear(f"{at}.{name}.linear_fc1", 4 * width, 4 * width, bias=True)
        tensors.linear(f"{at}.{name}.linear_fc2", vision["out_hidden_size"], 4 * width, bias=True)


def _add_tensors(tensors, config):
    text = config["text_config"]
    add_llama(tensors, {**text, "model_type": "qwen3"}, "model.language_model")
    if count := text.get("num_experts"):
        width, inner = text["hidden_size"], text["moe_intermediate_size"]
        for index in range(text["num_hidden_layers"]):
            mlp = f"model.language_model.layers.{index}.mlp"
            for name in ("gate", "up", "down"):
                del tensors[f"{mlp}.{name}_proj.weight"]
            tensors.linear(f"{mlp}.gate", count, width)
            # Inputs come before outputs.
            tensors.normal(f"{mlp}.experts.gate_up_proj", count, width, 2 * inner, deviation=0.15)
            tensors.normal(f"{mlp}.experts.down_proj", count, inner, width, deviation=0.15)
    add_tower(tensors, config["vision_config"])


def write_files(folder, config):
    qwen2_5_vl.QWEN2_5_VL.write_files(folder, config)
    shared = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    size = {"shortest_edge": 4096, "longest_edge": 16777216}
    settings = {"image_processor_type": "Qwen2VLImageProcessorFast", "size": size}
    write_json(folder, "preprocessor_config.json", shared | settings)
    size = {"shortest_edge": 4096, "longest_edge": 25165824}
    settings = {"video_processor_type": "Qwen3VLVideoProcessor", "size": size}
    write_json(folder, "video_preprocessor_config.json", shared | settings)


QWEN3_VL = Family(
    {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        **TOKEN_IDS,
        "text_config": {
            "model_type": "qwen3_vl_text",
            **SIZES,
            "intermediate_size": 104,
            "num_hidden_layers": 3,
            "head_dim": 24,
            "max_position_embeddings": 32768,
            "rope_theta": 100.0,
            "rope_scaling": {
                "rope_type": "default",
                "mrope_interleaved": True,
                "mrope_section": [7, 3, 2],
            },
        },
        "vision_config": {**VISION, "deepstack_visual_indexes": [0, 2]},
    },
    _add_tensors,
    write_files,
)
_ROUTING = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 72}
QWEN3_VL_MOE = Family(
    {
        **QWEN3_VL.config,
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        "model_type": "qwen3_vl_moe",
        "text_config": {
            **QWEN3_VL.config["text_config"],
            "model_type": "qwen3_vl_moe_text",
            **_ROUTING,
        },
    },
    _add_tensors,
    write_files,
)
