"""Llama, and the families that differ from it only in settings: Mistral, Granite and Qwen."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.layers.attention import Attention, read_heads
from snugllm.layers.decoder import Decoder, LayerKind
from snugllm.layers.mlp import ACTIVATIONS, MLP
from snugllm.layers.norm import Norm
from snugllm.layers.rotary import read_rotary, rope_settings

_MOST_LAYERS = 1024


def count_layers(config: Section, key: str = "num_hidden_layers") -> int:
    if config.count(key) > _MOST_LAYERS:
        raise config.invalid(key, f"at most {_MOST_LAYERS}")
    return config.count(key)


def sliding_layers(config: Section, default: list[bool]) -> list[bool]:
    """Which layers have a window: those that `layer_types` marks, if the file has it."""
    if not config.has("layer_types"):
        return default
    types, known = config.get("layer_types"), ("full_attention", "sliding_attention")
    if (
        not isinstance(types, list)
        or len(types) < len(default)
        or any(each not in known for each in types)
    ):
        raise config.invalid("layer_types", f"{' or '.join(known)} for each of the layers")
    return [each == "sliding_attention" for each in types[: len(default)]]


def llama(config: Section) -> Decoder:
    hidden_size = config.count("hidden_size")
    heads = read_heads(config, hidden_size)
    bias = config.flag("attention_bias")
    return Decoder(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        layers=(LayerKind(read_rotary(rope_settings(config), heads.size)),) * count_layers(config),
        attention=Attention(heads, input_biases=(bias,) * 3, output_bias=bias),
        mlp=MLP(
            config.count("intermediate_size"),
            config.choice("hidden_act", ACTIVATIONS, "silu"),
            config.flag("mlp_bias"),
        ),
        norm=Norm("rms", config.number("rms_norm_eps", 1e-6)),
        tied=config.flag("tie_word_embeddings"),
    )


def mistral(config: Section) -> Decoder:
    config = config.with_defaults({"sliding_window": 4096, "num_key_value_heads": 8})
    return _with_window(llama(config), config, 0 if config.has("sliding_window") else None)


def granite(config: Section) -> Decoder:
    decoder = llama(config)
    return replace(
        decoder,
        attention=replace(decoder.attention, custom_scale=config.number("attention_multiplier", 1)),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def qwen2(config: Section) -> Decoder:
    decoder = _qwen(config)
    attention = replace(decoder.attention, input_biases=(True,) * 3, output_bias=False)
    return replace(decoder, attention=attention)


def qwen3(config: Section) -> Decoder:
    decoder = _qwen(config.with_defaults({"head_dim": 128}))
    return replace(decoder, attention=replace(decoder.attention, head_norm=decoder.norm))


def _qwen(config: Section) -> Decoder:
    config = config.with_defaults({"sliding_window": 4096})
    slides = config.flag("use_sliding_window") and config.has("sliding_window")
    first = config.count("max_window_layers", 28, least=0) if slides else None
    return _with_window(llama(config), config, first)


def _with_window(decoder: Decoder, config: Section, first_layer: int | None) -> Decoder:
    if first_layer is None:
        return decoder
    full = decoder.layers[0]
    windowed = replace(full, window=config.count("sliding_window"))
    slides = sliding_layers(config, [index >= first_layer for index in range(len(decoder.layers))])
    return replace(decoder, layers=tuple(windowed if each else full for each in slides))
