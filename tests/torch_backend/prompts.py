"""For each family, a prompt that uses all of its programs."""

from tests.models.samples import picture, sound
from tests.torch_backend.rig import prompts_of

TEXT_FAMILIES = ["llama", "mistral", "granite", "qwen2", "qwen3", "gemma3_text"]
TEXT_FAMILIES += ["granite_moe", "mixtral", "qwen3_moe", "olmoe", "gpt_oss"]
TEXT_FAMILIES += ["qwen3_5_text", "qwen3_5_moe_text", "lfm2", "lfm2_moe"]
TEXT_FAMILIES += ["smollm3", "phi3", "ministral3", "gemma4_text", "gemma4_moe"]
TOWERLESS = ["mistral3", "gemma4"]
"""Only their text side is read."""
IMAGE = picture(200, 140)
AUDIO = sound(21_000)
IMAGE_TEXTS = {
    "gemma3": "See <start_of_image> here.",
    "smolvlm": "See <image> here.",
    "idefics3": "See <image> here.",
    "qwen2_5_vl": "See <|vision_start|><|image_pad|><|vision_end|> here.",
    **dict.fromkeys(
        ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
        "See <|vision_start|><|image_pad|><|vision_end|> here.",
    ),
    "internvl": "See <image> here.",
    "fuyu": "What is this?\n",
}
OPTIONS = {
    "smolvlm": {"size": {"longest_edge": 128}},
    "idefics3": {"do_image_splitting": False},
    "internvl": {"max_dynamic_patch": 1},
}
FAMILIES = [*TEXT_FAMILIES, *TOWERLESS, *IMAGE_TEXTS, "whisper"]


def prompt_for(family):
    if family in (*TEXT_FAMILIES, *TOWERLESS):
        return {"prompt_token_ids": prompts_of(110)[0]}
    if family == "whisper":
        return {"prompt": "", "multi_modal_data": {"audio": (AUDIO, 16_000)}}
    return {
        "prompt": IMAGE_TEXTS[family],
        "multi_modal_data": {"image": IMAGE},
        "mm_processor_kwargs": OPTIONS.get(family, {}),
    }


def reported(output):
    """Every logprob of a request's prompt and answer, by row and token."""
    rows = [*(output.prompt_logprobs or [None])[1:], *output.outputs[0].logprobs]
    return {(at, token): each.logprob for at, row in enumerate(rows) for token, each in row.items()}
