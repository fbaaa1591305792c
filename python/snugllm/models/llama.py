"""Llama, and the families that differ from it only in settings: Mistral, Granite and Qwen."""

from collections.abc import Iterable
from dataclasses import replace

from snugllm.config.section import Section
from snugllm.layers.attention import Attention, read_heads
from snugllm.layers.decoder import Decoder
from snugllm.layers.layer import Layer, Norms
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


def read_attention(config: Section) -> Attention:
    heads, bias = read_heads(config, config.count("hidden_size")), config.flag("attention_bias")
    rotary = read_rotary(rope_settings(config), heads.size)
    return Attention(heads, input_biases=(bias,) * 3, output_bias=bias, rotary=rotary)


def read_mlp(config: Section) -> MLP:
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    return MLP(config.count("intermediate_size"), activation, config.flag("mlp_bias"))


def read_norm(config: Section) -> Norm:
    return Norm("rms", config.number("rms_norm_eps", 1e-6))


def read_decoder(config: Section, layers: Iterable[Layer]) -> Decoder:
    sizes = config.count("vocab_size"), config.count("hidden_size")
    return Decoder(*sizes, tuple(layers), config.flag("tie_word_embeddings"))


def llama(config: Section) -> Decoder:
    return _dense(config, read_attention(config))


def mistral(config: Section) -> Decoder:
    config = config.with_defaults({"sliding_window": 4096, "num_key_value_heads": 8})
    return _dense(config, read_attention(config), 0 if config.has("sliding_window") else None)


def granite(config: Section) -> Decoder:
    scale = config.number("attention_multiplier", 1)
    return replace(
        _dense(config, replace(read_attention(config), custom_scale=scale)),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def qwen2(config: Section) -> Decoder:
    attention = replace(read_attention(config), input_biases=(True,) * 3, output_bias=False)
    return _qwen(config, attention)


def qwen3(config: Section) -> Decoder:
    config = config.with_defaults({"head_dim": 128})
    return _qwen(config, replace(read_attention(config), head_norm=read_norm(config)))


def _qwen(config: Section, attention: Attention) -> Decoder:
    config = config.with_defaults({"sliding_window": 4096})
    slides = config.flag("use_sliding_window") and config.has("sliding_window")
    first = config.count("max_window_layers", 28, least=0) if slides else None
    return _dense(config, attention, first)


def _dense(config: Section, full: Attention, first_windowed: int | None = None) -> Decoder:
    mixers = [full] * count_layers(config)
    if first_windowed is not None:
        windowed = replace(full, window=config.count("sliding_window"))
        slides = sliding_layers(config, [index >= first_windowed for index in range(len(mixers))])
        mixers = [windowed if each else full for each in slides]
    mlp, norms = read_mlp(config), Norms(read_norm(config))
    return read_decoder(config, (Layer(mixer, mlp, norms) for mixer in mixers))
