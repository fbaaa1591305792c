"""Ministral 3, alone and beside its tower."""

from tests.checkpoints.family import Family
from tests.checkpoints.text import SIZES, add_llama, write_chatml

_TEXT = {
    "model_type": "ministral3",
    **{key: value for key, value in SIZES.items() if key != "rope_theta"},
    "intermediate_size": 104,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 16.0,
        "original_max_position_embeddings": 32,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    },
}


def _add_tensors(tensors, config):
    text = config["text_config"]
    add_llama(tensors, text, "language_model.model", "language_model.lm_head")
    # The tower is never read, so a little of it stands for all.
    tensors.linear("vision_tower.patch_conv", 16, 3, 14, 14)
    tensors.linear("multi_modal_projector.linear_1", text["hidden_size"], 16)


MINISTRAL3 = Family({"architectures": ["Ministral3ForCausalLM"], **_TEXT}, add_llama, write_chatml)
MISTRAL3 = Family(
    {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "text_config": {**_TEXT, "tie_word_embeddings": True},
        "vision_config": {
            "model_type": "pixtral",
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "patch_size": 14,
        },
    },
    _add_tensors,
    write_chatml,
)
