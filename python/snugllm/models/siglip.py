"""The SigLIP vision tower, which SmolVLM and Gemma 3 share."""

from snugllm.config.section import Section
from snugllm.graph.values import Value
from snugllm.layers.attention import Attention, read_heads
from snugllm.layers.encoder import Encoder, add_positions, embed_patches
from snugllm.layers.mlp import ACTIVATIONS, MLP
from snugllm.layers.norm import Norm
from snugllm.layers.scope import Scope
from snugllm.models.llama import count_layers


def patches_per_side(config: Section) -> int:
    return config.count("image_size") // config.count("patch_size")


def siglip(at: Scope, config: Section) -> Value:
    """Reads `pixels`, `positions` and `segments`, and gives a row for each patch."""
    width, patch = config.count("hidden_size"), config.count("patch_size")
    activation = config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh")
    encoder = Encoder(
        count_layers(config),
        Attention(
            read_heads(config, width), input_biases=(True,) * 3, output="out_proj", output_bias=True
        ),
        MLP(config.count("intermediate_size", 3072), activation, True, None, "mlp.fc1", "mlp.fc2"),
        Norm("layer", config.number("layer_norm_eps", 1e-6)),
        ("layer_norm1", "layer_norm2"),
    )
    x = embed_patches(at / "embeddings.patch_embedding", (width, 3, patch, patch), bias=True)
    x = add_positions(at, x, "embeddings.position_embedding.weight", patches_per_side(config) ** 2)
    return encoder(at / "encoder.layers", x, at / "post_layernorm")
