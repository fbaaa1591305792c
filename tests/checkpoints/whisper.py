"""Whisper, with a window of two seconds."""

from tests.checkpoints.family import Family
from tests.checkpoints.tokenizer import VOCAB_SIZE, write_json, write_tokenizer

_TOKENS = [
    f"<|{name}|>"
    for name in (
        "startofprev",
        "startoftranscript",
        "endoftext",
        "en",
        "de",
        "transcribe",
        "translate",
        "notimestamps",
    )
]


def _add_tensors(tensors, config):
    width = config["d_model"]
    tensors.linear("model.encoder.conv1", width, config["num_mel_bins"], 3, bias=True)
    tensors.linear("model.encoder.conv2", width, width, 3, bias=True)
    tensors.normal("model.decoder.embed_tokens.weight", config["vocab_size"], width)
    for side, end, attentions in (
        ("encoder", "source", ["self_attn"]),
        ("decoder", "target", ["self_attn", "encoder_attn"]),
    ):
        at, inner = f"model.{side}", config[f"{side}_ffn_dim"]
        tensors.normal(f"{at}.embed_positions.weight", config[f"max_{end}_positions"], width)
        for layer in (f"{at}.layers.{index}" for index in range(config[f"{side}_layers"])):
            for attention in attentions:
                for name in ("q", "k", "v", "out"):
                    tensors.linear(
                        f"{layer}.{attention}.{name}_proj", width, width, bias=name != "k"
                    )
                tensors.norm(f"{layer}.{attention}_layer_norm", width, bias=True)
            tensors.linear(f"{layer}.fc1", inner, width, bias=True)
            tensors.linear(f"{layer}.fc2", width, inner, bias=True)
            tensors.norm(f"{layer}.final_layer_norm", width, bias=True)
        tensors.norm(f"{at}.layer_norm", width, bias=True)


def _write_files(folder, config):
    write_tokenizer(folder, _TOKENS, eos_token="<|endoftext|>")
    settings = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "chunk_length": config["max_source_positions"] // 50,
        "feature_size": config["num_mel_bins"],
        "sampling_rate": 16000,
    }
    write_json(folder, "preprocessor_config.json", settings)
    languages = {token: _TOKENS.index(token) for token in ("<|en|>", "<|de|>")}
    generation = {"eos_token_id": 2, "is_multilingual": True, "lang_to_id": languages}
    write_json(folder, "generation_config.json", generation)


WHISPER = Family(
    {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "is_encoder_decoder": True,
        "vocab_size": VOCAB_SIZE,
        "d_model": 64,
        "encoder_layers": 2,
        "encoder_attention_heads": 4,
        "encoder_ffn_dim": 96,
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
        "decoder_ffn_dim": 128,
        "num_mel_bins": 80,
        "max_source_positions": 100,
        "max_target_positions": 448,
        "decoder_start_token_id": 1,
        "bos_token_id": 2,
        "eos_token_id": 2,
        "pad_token_id": 2,
    },
    _add_tensors,
    _write_files,
)
