"""SmolLM3: Llama, with every few layers left without rotary positions."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.layers.decoder import Decoder
from snugllm.layers.layer import Layer, Norms
from snugllm.models import llama

_DEFAULTS = {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True}


def smollm3(config: Section) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    count, period = llama.count_layers(config), config.count("no_rope_layer_interval", 4)
    # Despite the name, a layer with a 1 does have them.
    rotates = config.counts("no_rope_layers", [(index + 1) % period for index in range(count)])
    if len(rotates) < count:
        raise config.invalid("no_rope_layers", "0 or 1 for each of the layers")
    usual = llama.read_attention(config)
    mixers = [usual if each else replace(usual, rotary=None) for each in rotates[:count]]
    if config.flag("use_sliding_window") and config.has("sliding_window"):
        slides = llama.sliding_layers(config, [not each.rotary for each in mixers])
        windows = (config.count("sliding_window") if each else None for each in slides)
        mixers = [replace(each, window=size) for each, size in zip(mixers, windows, strict=True)]
    mlp, norms = llama.read_mlp(config), Norms(llama.read_norm(config))
    return llama.read_decoder(config, (Layer(mixer, mlp, norms) for mixer in mixers))
