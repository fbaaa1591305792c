"""At full size, the plan holds the weights that transformers would, from config.json alone."""

import pytest
import torch
import transformers

from snugllm import plan
from snugllm.config import EngineArgs, load_model_config
from snugllm.models import build_model
from tests.weights.test_mxfp4 import SETTINGS as MXFP4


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
GRANITE_1B = sizes(
    24, 1024, 512, 16, 8,
    num_local_experts=32,
    num_experts_per_tok=8,
    vocab_size=49155,
    tie_word_embeddings=True,
)  # fmt: skip
QWEN_30B = sizes(48, 2048, 6144, 32, 4, head_dim=128)
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}
LFM2_1B = sizes(16, 2048, 12288, 32, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14])
LFM2_8B = sizes(24, 2048, 7168, 32, 8, layer_types=["conv", "conv", "full_attention", "conv"] * 6)
QWEN_9B = {"vision_config": {"out_hidden_size": 4096}}
QWEN_35B = {"vision_config": {"out_hidden_size": 2048}}


@pytest.mark.parametrize(
    ("architecture", "settings", "kv_kib"),
    [
        ("SmolLM3ForCausalLM", {}, 72),
        ("Phi3ForCausalLM", {}, 384),
        ("Ministral3ForCausalLM", {}, 136),
        ("Gemma4ForCausalLM", GEMMA_E2B, 6 + 12),
        ("Gemma4ForCausalLM", GEMMA_26B, 20 + 200),
        ("Qwen3VLForConditionalGeneration", QWEN_4B, 144),
        ("GraniteMoeForCausalLM", GRANITE_1B, 48),
        ("MixtralForCausalLM", {}, 128),
        ("OlmoeForCausalLM", {"intermediate_size": 1024}, 128),
        ("Qwen3MoeForCausalLM", QWEN_30B, 96),
        ("GptOssForCausalLM", GPT_OSS_20B, 48),
        ("Qwen3_5ForConditionalGeneration", QWEN_9B, 32),
        ("Qwen3_5MoeForConditionalGeneration", QWEN_35B, 20),
        ("Lfm2ForCausalLM", LFM2_1B, 12),
        ("Lfm2MoeForCausalLM", LFM2_8B, 12),
    ],
)
def test_the_plan_has_the_weights_of_transformers(tmp_path, architecture, settings, kv_kib):
    kind = getattr(transformers, architecture)
    config = kind.config_class(architectures=[architecture], **settings)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = kind(config)
    count, text = model.num_parameters(), config.get_text_config()
    stacks = [each for name, each in model.named_parameters() if ".experts." in name]
    top_k = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
    idle = sum(each[top_k:].numel() for each in stacks)
    found = plan(str(tmp_path), device="cpu", skip_tokenizer_init=True, memory_budget="200GiB")
    assert found.fits
    assert found.weights_bytes == pytest.approx(2 * count, rel=2e-3)
    assert found.weights_bytes - found.active_weights_bytes == pytest.approx(2 * idle, rel=2e-3)
    assert found.kv_bytes_per_token == kv_kib << 10


def test_gpt_oss_20b_is_planned_with_its_experts_at_4_bits(tmp_path):
    settings = {"architectures": ["GptOssForCausalLM"], "quantization_config": MXFP4}
    transformers.GptOssConfig(**GPT_OSS_20B, **settings).save_pretrained(tmp_path)
    found = plan(str(tmp_path), device="cpu", skip_tokenizer_init=True, memory_budget="16GiB")
    experts, others = 24 * 32 * 3 * 2880**2, 1_804_459_584
    assert found.fits
    assert found.weights_bytes == pytest.approx(experts * 4.25 / 8 + 2 * others, rel=2e-3)


def test_layers_that_only_read_a_cache_run_on_the_output_rows_alone(tiny):
    model = build_model(load_model_config(EngineArgs(model=str(tiny("gemma4")))))
    rows = [op.x.rows.name for op in model.decoder.ops if op.name == "gated_linear"]
    assert rows == ["tokens"] * 4 + ["outputs"] * 3
