"""The text side of Ministral 3 and Mistral Small 3. Their Pixtral tower is left unread."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.graph.model import Model
from snugllm.layers.decoder import Decoder, trace_model
from snugllm.layers.layer import Layer, Norms
from snugllm.layers.rotary import rope_settings
from snugllm.layers.scope import Scope
from snugllm.models import llama
from snugllm.models.family import Variant

_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
_RENAMES = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\b", "language_model.lm_head"),
    (r"^model\.(vision_tower|multi_modal_projector)\.", r"\1."),
)


def ministral3(config: Section) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    attention, rope = llama.read_attention(config), rope_settings(config)
    if attention.rotary and rope.get("llama_4_scaling_beta"):
        # Queries grow with their position. All of a head is rotated, so its table can do that.
        if rope.number("partial_rotary_factor", 1) != 1:
            raise rope.invalid("partial_rotary_factor", "1")
        growth = rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings")
        attention = replace(attention, query_rotary=replace(attention.rotary, growth=growth))
    if config.has("sliding_window"):
        attention = replace(attention, window=config.count("sliding_window"))
    layer = Layer(attention, llama.read_mlp(config), Norms(llama.read_norm(config)))
    return llama.read_decoder(config, [layer] * llama.count_layers(config))


def trace(root: Scope, variant: Variant) -> Model:
    config, text = variant.config, variant.config.child("text_config")
    readers = {"ministral3": ministral3, "mistral": llama.mistral}
    decoder: Decoder = text.choice("model_type", readers, "mistral")(text)
    decoder = replace(decoder, tied=config.flag("tie_word_embeddings", decoder.tied))
    decoder = decoder.named("language_model.model", "language_model.lm_head")
    return trace_model(root, decoder, {}, _RENAMES, ["vision_tower", "multi_modal_projector"])
