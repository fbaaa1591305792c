"""SmolVLM and Gemma 3, which share the SigLIP tower."""

from tests.checkpoints.family import Family
from tests.checkpoints.text import SIZES, add_llama
from tests.checkpoints.tokenizer import CHATML_TOKENS, write_json, write_tokenizer

TOWER = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 64,
    "patch_size": 8,
}


def _add_tower(tensors, config, at):
    width, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    tensors.linear(f"{at}.embeddings.patch_embedding", width, 3, patch, patch, bias=True)
    num_patches = (config["image_size"] // patch) ** 2
    tensors.normal(f"{at}.embeddings.position_embedding.weight", num_patches, width)
    for layer in (f"{at}.encoder.layers.{index}" for index in range(config["num_hidden_layers"])):
        for name in ("q", "k", "v", "out"):
            tensors.linear(f"{layer}.self_attn.{name}_proj", width, width, bias=True)
        tensors.linear(f"{layer}.mlp.fc1", inner, width, bias=True)
        tensors.linear(f"{layer}.mlp.fc2", width, inner, bias=True)
        tensors.norm(f"{layer}.layer_norm1", width, bias=True)
        tensors.norm(f"{layer}.layer_norm2", width, bias=True)
    tensors.norm(f"{at}.post_layernorm", width, bias=True)


def _template(turn_start, image, turn_end, reply):
    """Like the published templates, it takes strings or parts, and knows no video part."""
    return (
        "{{ bos_token }}{% for message in messages %}"
        + turn_start
        + "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
        "{% for part in message['content'] %}{% if part['type'] == 'image' %}"
        + image
        + "{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}"
        + turn_end
        + "{% endfor %}{% if add_generation_prompt %}"
        + reply
        + "{% endif %}"
    )


def _add_smolvlm(tensors, config):
    text, vision = config["text_config"], config["vision_config"]
    add_llama(tensors, text, "model.text_model")
    _add_tower(tensors, vision, "model.vision_model")
    merged = vision["hidden_size"] * config["scale_factor"] ** 2
    tensors.linear("model.connector.modality_projection.proj", text["hidden_size"], merged)


def _write_smolvlm(folder, config):
    marks = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokens = [*CHATML_TOKENS[:2], "<end_of_utterance>", "<image>", "<fake_token_around_image>"]
    template = _template(
        "{{ message['role'] | capitalize }}: ", "<image>", "<end_of_utterance>\n", "Assistant:"
    )
    write_tokenizer(
        folder,
        [*tokens, "<global-img>", *marks],
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
    )
    write_json(folder, "chat_template.json", {"chat_template": template})
    name = "SmolVLM" if config["model_type"] == "smolvlm" else "Idefics3"
    vision = config["vision_config"]
    tile = {"longest_edge": vision["image_size"]}
    settings = {
        "image_processor_type": f"{name}ImageProcessor",
        "processor_class": f"{name}Processor",
        "size": {"longest_edge": 4 * vision["image_size"]},
        "max_image_size": tile,
        "do_image_splitting": True,
        "resample": 1,
        "video_sampling": {"fps": 1, "max_frames": 16, "video_size": tile},
    }
    write_json(folder, "preprocessor_config.json", settings)
    side = vision["image_size"] // vision["patch_size"] // config["scale_factor"]
    write_json(folder, "processor_config.json", {"image_seq_len": side**2})


def _smolvlm(architecture, model_type):
    config = {
        "architectures": [architecture],
        "model_type": model_type,
        "image_token_id": 3,
        "pad_token_id": 0,
        "scale_factor": 2,
        "tie_word_embeddings": False,
        "text_config": {"model_type": "llama", **SIZES},
        "vision_config": TOWER,
    }
    return Family(config, _add_smolvlm, _write_smolvlm)


SMOLVLM = _smolvlm("SmolVLMForConditionalGeneration", "smolvlm")
IDEFICS3 = _smolvlm("Idefics3ForConditionalGeneration", "idefics3")

_GEMMA_TEXT = {
    **SIZES,
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "sliding_window": 24,
    "sliding_window_pattern": 2,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e3,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}
_GEMMA_IMAGE_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}


def _add_gemma3(tensors, config):
    text, vision = config["text_config"], config["vision_config"]
    add_llama(tensors, text, "language_model.model", "language_model.lm_head")
    _add_tower(tensors, vision, "vision_tower.vision_model")
    at, width = "multi_modal_projector", vision["hidden_size"]
    tensors.norm(f"{at}.mm_soft_emb_norm", width, mean=0.0)
    tensors.normal(f"{at}.mm_input_projection_weight", width, text["hidden_size"])


def _write_gemma3(folder, config):
    start = "<start_of_turn>{{ 'model' if message['role'] == 'assistant' else message['role'] }}\n"
    template = _template(start, "<start_of_image>", "<end_of_turn>\n", "<start_of_turn>model\n")
    write_tokenizer(
        folder,
        ["<pad>", "<bos>", "<end_of_turn>", "<start_of_turn>", *_GEMMA_IMAGE_TOKENS.values()],
        first_token="<bos>",
        bos_token="<bos>",
        eos_token="<end_of_turn>",
        extra_special_tokens=_GEMMA_IMAGE_TOKENS,
        chat_template=template,
    )
    if "vision_config" in config:
        write_json(folder, "chat_template.json", {"chat_template": template})
        side = config["vision_config"]["image_size"]
        settings = {
            "image_processor_type": "Gemma3ImageProcessor",
            "processor_class": "Gemma3Processor",
            "size": {"height": side, "width": side},
            "resample": 2,
            "do_pan_and_scan": None,
        }
        write_json(folder, "preprocessor_config.json", settings)
        length = {"image_seq_length": config["mm_tokens_per_image"]}
        write_json(folder, "processor_config.json", length)


GEMMA3_TEXT = Family(
    {"architectures": ["Gemma3ForCausalLM"], **_GEMMA_TEXT}, add_llama, _write_gemma3
)
GEMMA3 = Family(
    {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "boi_token_index": 4,
        "eoi_token_index": 5,
        "image_token_index": 6,
        "mm_tokens_per_image": 16,
        "text_config": _GEMMA_TEXT,
        "vision_config": {**TOWER, "model_type": "siglip_vision_model", "vision_use_head": False},
    },
    _add_gemma3,
    _write_gemma3,
)
