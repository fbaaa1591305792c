"""SmolLM3, whose second layer here has no rotary positions."""

from tests.checkpoints.family import Family
from tests.checkpoints.text import SIZES, add_llama, write_chatml

SMOLLM3 = Family(
    {
        "architectures": ["SmolLM3ForCausalLM"],
        "model_type": "smollm3",
        **SIZES,
        "intermediate_size": 104,
        "num_hidden_layers": 3,
        "no_rope_layers": [1, 0, 1],
        "pad_token_id": 0,
        "tie_word_embeddings": True,
    },
    add_llama,
    write_chatml,
)
