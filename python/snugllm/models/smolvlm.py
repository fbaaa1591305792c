"""SmolVLM and SmolVLM2: SigLIP, a pixel shuffle and Llama."""

from dataclasses import replace

from snugllm.config.section import Section
from snugllm.graph.model import Model
from snugllm.graph.ops import TakeRows
from snugllm.graph.program import Program
from snugllm.layers.decoder import trace_model
from snugllm.layers.encoder import FEATURES
from snugllm.layers.linear import linear
from snugllm.layers.scope import Scope
from snugllm.models.family import Variant
from snugllm.models.llama import llama
from snugllm.models.siglip import siglip

# Published files leave out the values that equal these.
_TEXT_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_VISION_DEFAULTS = {"hidden_size": 1152, "num_hidden_layers": 12, "num_attention_heads": 16}


def trace(root: Scope, variant: Variant) -> Model:
    config = variant.config
    text = config.child("text_config").with_defaults(_TEXT_DEFAULTS)
    text.choice("model_type", {"llama": None}, "llama")
    decoder = llama(text).named("model.text_model", "lm_head")
    decoder = replace(decoder, tied=config.flag("tie_word_embeddings"))
    if not variant.modalities & {"image", "video"}:
        return trace_model(root, decoder, unused=["model.vision_model", "model.connector"])
    return trace_model(root, decoder, {"vision": _vision(root, config, decoder.hidden_size)})


def _vision(root: Scope, config: Section, text_width: int) -> Program:
    vision = config.child("vision_config").with_defaults(_VISION_DEFAULTS)
    x = siglip(root / "model.vision_model", vision)
    blocks = root.ops.indices("blocks", FEATURES, config.count("scale_factor", 2) ** 2)
    x = root.ops.emit(TakeRows(x, blocks))
    x = linear(root / "model.connector.modality_projection.proj", x, text_width, bias=False)
    return root.ops.finish(x)
