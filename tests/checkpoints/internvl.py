"""InternVL2, with InternLM2's tensor names and a sentencepiece tokenizer."""

import io

from tests.checkpoints.family import Family
from tests.checkpoints.siglip import TOWER
from tests.checkpoints.text import SIZES, add_llama, head_size
from tests.checkpoints.tokenizer import CHATML, VOCAB_SIZE, write_json

_IMAGE_TOKENS = ["<img>", "</img>", "<IMG_CONTEXT>"]
_CORPUS = [
    "The quick brown fox jumps over the lazy dog, and what is in this picture?",
    "A user asks the assistant to describe the image: there are 12 red squares here.",
    "Memory is scarce, so the engine plans before it loads the weights of a model.",
    "Please compare both pictures and tell me which one shows the brighter colours.",
]


def train_sentencepiece(**settings):
    """A BPE model with InternLM2's settings, as bytes. It has two spare pieces, at ids 3 and 4."""
    import sentencepiece

    model = io.BytesIO()
    settings = {
        "model_type": "bpe",
        "vocab_size": VOCAB_SIZE - len(_IMAGE_TOKENS),
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "add_dummy_prefix": False,
        "remove_extra_whitespaces": False,
        "user_defined_symbols": ["[UNUSED_1]", "[UNUSED_2]", "▁▁▁▁", "<table>"],
        **settings,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS), model_writer=model, minloglevel=2, **settings
    )
    return model.getvalue()


def _add_internlm2(tensors, config):
    width, inner, at = config["hidden_size"], config["intermediate_size"], "language_model.model"
    fused = head_size(config) * (config["num_attention_heads"] + 2 * config["num_key_value_heads"])
    tensors.normal(f"{at}.tok_embeddings.weight", config["vocab_size"], width)
    for layer in (f"{at}.layers.{index}" for index in range(config["num_hidden_layers"])):
        tensors.linear(f"{layer}.attention.wqkv", fused, width)
        tensors.linear(f"{layer}.attention.wo", width, width)
        tensors.linear(f"{layer}.feed_forward.w1", inner, width)
        tensors.linear(f"{layer}.feed_forward.w3", inner, width)
        tensors.linear(f"{layer}.feed_forward.w2", width, inner)
        tensors.norm(f"{layer}.attention_norm", width)
        tensors.norm(f"{layer}.ffn_norm", width)
    tensors.norm(f"{at}.norm", width)
    tensors.normal("language_model.output.weight", config["vocab_size"], width)


def _add_tensors(tensors, config):
    text, vision, at = config["llm_config"], config["vision_config"], "vision_model"
    if text["model_type"] == "internlm2":
        _add_internlm2(tensors, text)
    else:
        add_llama(tensors, text, "language_model.model", "language_model.lm_head")
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    tensors.linear(f"{at}.embeddings.patch_embedding", width, 3, patch, patch, bias=True)
    tensors.normal(f"{at}.embeddings.class_embedding", 1, 1, width, deviation=1.0)
    num_positions = (vision["image_size"] // patch) ** 2 + 1
    tensors.normal(f"{at}.embeddings.position_embedding", 1, num_positions, width)
    for layer in (f"{at}.encoder.layers.{index}" for index in range(vision["num_hidden_layers"])):
        tensors.linear(f"{layer}.attn.qkv", 3 * width, width, bias=True)
        tensors.linear(f"{layer}.attn.proj", width, width, bias=True)
        tensors.linear(f"{layer}.mlp.fc1", inner, width, bias=True)
        tensors.linear(f"{layer}.mlp.fc2", width, inner, bias=True)
        for number in (1, 2):
            tensors.norm(f"{layer}.norm{number}", width, bias=True)
            tensors.normal(f"{layer}.ls{number}", width, mean=0.6)
    tensors.norm("mlp1.0", 4 * width, bias=True)
    tensors.linear("mlp1.1", text["hidden_size"], 4 * width, bias=True)
    tensors.linear("mlp1.3", text["hidden_size"], text["hidden_size"], bias=True)


def _write_files(folder, config):
    (folder / "tokenizer.model").write_bytes(train_sentencepiece())
    added = {token: VOCAB_SIZE - 3 + index for index, token in enumerate(_IMAGE_TOKENS)}
    write_json(folder, "added_tokens.json", added)
    special = {"<unk>": 0, "<s>": 1, "</s>": 2, "<|im_end|>": 3, "<|im_start|>": 4, **added}
    described = {id_: {"content": token, "special": True} for token, id_ in special.items()}
    settings = {
        "tokenizer_class": "InternLM2Tokenizer",
        "added_tokens_decoder": described,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": "{{ bos_token }}" + CHATML,
    }
    write_json(folder, "tokenizer_config.json", settings)


INTERNVL = Family(
    {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "min_dynamic_patch": 1,
        "max_dynamic_patch": 12,
        "use_thumbnail": True,
        "ps_version": "v2",
        "select_layer": -1,
        "llm_config": {
            "model_type": "internlm2",
            **SIZES,
            "bias": False,
            "rope_scaling": {"type": "dynamic", "factor": 2.0},
        },
        "vision_config": {
            **TOWER,
            "model_type": "intern_vit_6b",
            "norm_type": "layer_norm",
            "qkv_bias": True,
            "qk_normalization": False,
        },
    },
    _add_tensors,
    _write_files,
)
