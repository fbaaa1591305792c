"""At full size, the plan holds the weights that transformers would, from config.json alone."""

import pytest
import torch
import transformers

from snugllm import plan
from snugllm.config import EngineArgs, load_model_config
from snugllm.models import build_model


def sizes(layers, hidden, inner, heads, kv_heads, **rest):
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    return dict(
        zip(names, (layers, hidden, inner, heads), strict=True),
        num_key_value_heads=kv_heads,
        **rest,
    )


GEMMA_E2B = sizes(
    35, 1536, 6144, 8, 1,
    layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
    num_kv_shared_layers=20,
    use_double_wide_mlp=True,
)  # fmt: skip
GEMMA_26B = sizes(
    30, 2816, 2112, 16, 8,
    hidden_size_per_layer_input=0,
    attention_k_eq_v=True,
    num_global_key_value_heads=2,
    enable_moe_block=True,
    num_experts=128,
    top_k_experts=8,
    moe_intermediate_size=704,
)  # fmt: skip
QWEN_4B = {
    "text_config": sizes(36, 2560, 9728, 32, 8),
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "out_hidden_size": 2560,
        "deepstack_visual_indexes": [5, 11, 17],
    },
    "tie_word_embeddings": True,
}


@pytest.mark.parametrize(
    ("architecture", "settings", "kv_kib"),
    [
        ("SmolLM3ForCausalLM", {}, 72),
        ("Phi3ForCausalLM", {}, 384),
        ("Ministral3ForCausalLM", {}, 136),
        ("Gemma4ForCausalLM", GEMMA_E2B, 6 + 12),
        ("Gemma4ForCausalLM", GEMMA_26B, 20 + 200),
        ("Qwen3VLForConditionalGeneration", QWEN_4B, 144),
    ],
)
def test_the_plan_has_the_weights_of_transformers(tmp_path, architecture, settings, kv_kib):
    kind = getattr(transformers, architecture)
    config = kind.config_class(architectures=[architecture], **settings)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        count = kind(config).num_parameters()
    found = plan(str(tmp_path), device="cpu", skip_tokenizer_init=True, memory_budget="200GiB")
    assert found.fits
    assert found.weights_bytes == pytest.approx(2 * count, rel=2e-3)
    assert found.kv_bytes_per_token == kv_kib << 10


def test_layers_that_only_read_a_cache_run_on_the_output_rows_alone(tiny):
    model = build_model(load_model_config(EngineArgs(model=str(tiny("gemma4")))))
    rows = [op.x.rows.name for op in model.decoder.ops if op.name == "gated_linear"]
    assert rows == ["tokens"] * 4 + ["outputs"] * 3
