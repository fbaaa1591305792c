"""Fuyu, with the real patch size and picture limit, and a flat config."""

import itertools
import string

from tokenizers import Tokenizer, decoders, models, normalizers, processors

from tests.checkpoints.family import Family
from tests.checkpoints.text import SIZES, head_size
from tests.checkpoints.tokenizer import VOCAB_SIZE, write_json


def _add_tensors(tensors, config):
    width, inner, at = config["hidden_size"], config["intermediate_size"], "language_model.model"
    tensors.normal(f"{at}.embed_tokens.weight", config["vocab_size"], width)
    for layer in (f"{at}.layers.{index}" for index in range(config["num_hidden_layers"])):
        tensors.linear(f"{layer}.self_attn.query_key_value", 3 * width, width, bias=True)
        tensors.linear(f"{layer}.self_attn.dense", width, width, bias=True)
        tensors.linear(f"{layer}.mlp.dense_h_to_4h", inner, width, bias=True)
        tensors.linear(f"{layer}.mlp.dense_4h_to_h", width, inner, bias=True)
        for name in ("q", "k"):
            tensors.norm(f"{layer}.self_attn.{name}_layernorm", head_size(config), bias=True)
        for name in ("input", "post_attention"):
            tensors.norm(f"{layer}.{name}_layernorm", width, bias=True)
    tensors.norm(f"{at}.final_layernorm", width, bias=True)
    tensors.normal("language_model.lm_head.weight", config["vocab_size"], width)
    tensors.linear("vision_embed_tokens", width, 3 * config["patch_size"] ** 2, bias=True)


def _write_tokenizer(folder):
    """As published: a space is put before the text, and the image markers are ordinary pieces."""
    end = "|ENDOFTEXT|"
    pieces = ["<unk>", "<s>", end, "|SPEAKER|", "|NEWLINE|", "▁", *string.ascii_letters]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    pieces += map("".join, itertools.product("▁etaoinshrdlcum", repeat=2))
    tokenizer = Tokenizer(models.Unigram([(each, -1.0) for each in pieces[:VOCAB_SIZE]], 0, True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens([end])
    tokenizer.post_processor = processors.TemplateProcessing(f"{end} $A", None, [(end, 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder, "tokenizer_config.json", {"bos_token": end, "eos_token": end})


def _write_files(folder, config):
    _write_tokenizer(folder)
    settings = {
        "image_processor_type": "FuyuImageProcessor",
        "processor_class": "FuyuProcessor",
        "target_height": 1080,
        "target_width": 1920,
    }
    write_json(folder, "preprocessor_config.json", settings)


_SIZES = {key: SIZES[key] for key in SIZES if key not in ("num_key_value_heads", "rms_norm_eps")}
FUYU = Family(
    {
        "architectures": ["FuyuForCausalLM"],
        "model_type": "fuyu",
        **_SIZES,
        "max_position_embeddings": 16384,
        "rope_theta": 25000.0,
        "partial_rotary_factor": 0.5,
        "patch_size": 30,
        "image_token_id": 3,
    },
    _add_tensors,
    _write_files,
)
