"""Qwen2.5-VL, with the real patch and window sizes."""

from tests.checkpoints.family import Family
from tests.checkpoints.text import SIZES, add_llama
from tests.checkpoints.tokenizer import CHATML_TOKENS, write_json, write_tokenizer

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% else %}<|vision_start|><|{{ part['type'] }}_pad|><|vision_end|>{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _add_tensors(tensors, config):
    add_llama(tensors, config)
    vision = config["vision_config"]
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    tensors.linear("visual.patch_embed.proj", width, 3, 2, patch, patch)
    for block in (f"visual.blocks.{index}" for index in range(vision["depth"])):
        tensors.linear(f"{block}.attn.qkv", 3 * width, width, bias=True)
        tensors.linear(f"{block}.attn.proj", width, width, bias=True)
        tensors.linear(f"{block}.mlp.gate_proj", inner, width, bias=True)
        tensors.linear(f"{block}.mlp.up_proj", inner, width, bias=True)
        tensors.linear(f"{block}.mlp.down_proj", width, inner, bias=True)
        tensors.norm(f"{block}.norm1", width)
        tensors.norm(f"{block}.norm2", width)
    tensors.norm("visual.merger.ln_q", width)
    tensors.linear("visual.merger.mlp.0", 4 * width, 4 * width, bias=True)
    tensors.linear("visual.merger.mlp.2", config["hidden_size"], 4 * width, bias=True)


def _write_files(folder, config):
    vision_tokens = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    write_tokenizer(folder, [*CHATML_TOKENS, *vision_tokens], eos_token="<|im_end|>")
    write_json(folder, "chat_template.json", {"chat_template": _TEMPLATE})
    settings = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2_5_VLProcessor",
        "min_pixels": 3136,
        "max_pixels": 12845056,
    }
    write_json(folder, "preprocessor_config.json", settings)


QWEN2_5_VL = Family(
    {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        **SIZES,
        "max_position_embeddings": 32768,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "sliding_window": 8,
        "use_sliding_window": False,
        "vision_start_token_id": 3,
        "vision_end_token_id": 4,
        "image_token_id": 5,
        "video_token_id": 6,
        "vision_config": {
            "depth": 2,
            "hidden_size": 48,
            "intermediate_size": 60,
            "num_heads": 4,
            "in_chans": 3,
            "out_hidden_size": SIZES["hidden_size"],
            "patch_size": 14,
            "fullatt_block_indexes": [1],
            "tokens_per_second": 2,
        },
    },
    _add_tensors,
    _write_files,
)
