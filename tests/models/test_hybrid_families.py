"""The families with recurrent state against transformers, on tiny random checkpoints."""

import shutil

import pytest

from snugllm import plan
from snugllm.errors import ModelError
from tests.models.oracle import assert_agrees, engine, greedy, reference_logprobs, reference_model
from tests.models.samples import picture
from tests.models.test_media_families import QWEN_IMAGE, vision_model
from tests.models.test_text_families import run

CASES = {
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5-tied": (
        "qwen3_5_text",
        {
            "tie_word_embeddings": True,
            "attention_bias": True,
            "linear_num_key_heads": 4,
            "linear_conv_kernel_dim": 2,
            "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        },
    ),
    "qwen3_5-moe": ("qwen3_5_moe_text", {}),
    "lfm2-moe": ("lfm2_moe", {}),
    "lfm2-moe-plain": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    "lfm2": ("lfm2", {}),
    "lfm2-biases": (
        "lfm2",
        {
            "conv_bias": True,
            "conv_L_cache": 5,
            "tie_embedding": False,
            "block_auto_adjust_ff_dim": False,
            "layer_types": ["full_attention", "conv", "conv", "full_attention"],
        },
    ),
}


def resaved(model, original, folder):
    model.save_pretrained(folder)
    for path in original.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_matches_transformers_in_both_layouts_and_on_torch(tiny, tmp_path, case):
    family, overrides = CASES[case]
    folder = tiny(family, **overrides)
    output, model = run(folder), reference_model(folder)
    expected = reference_logprobs(model, output)
    assert_agrees(output, expected)
    assert_agrees(run(resaved(model, folder, tmp_path)), expected)
    assert_agrees(run(folder, backend="torch"), expected)


def test_qwen3_5_gives_its_text_model_from_beside_the_tower(tiny):
    output = run(tiny("qwen3_5"), limit_mm_per_prompt={"image": 0, "video": 0})
    assert_agrees(output, reference_logprobs(vision_model(tiny("qwen3_5")), output))


def test_a_snapshot_among_a_pictures_tokens_gives_the_same_bits(tiny):
    """The prompt ends within 8 tokens of the picture, so that is where its snapshot lies."""
    prompts = [
        {"prompt": f"See {QWEN_IMAGE}?", "multi_modal_data": {"image": each}}
        for each in (picture(300, 200), picture(300, 200).rotate(180))
    ]
    with engine(tiny("qwen3_5"), enable_prefix_caching=False, max_num_batched_tokens=200) as llm:
        cold = [greedy(llm, each).outputs for each in prompts]
    with engine(tiny("qwen3_5")) as llm:
        found = [greedy(llm, each) for each in prompts * 2]
    assert [each.num_cached_tokens for each in found] == [0, 0, 48, 48]
    assert [each.outputs for each in found] == cold * 2
    assert cold[0] != cold[1]


@pytest.mark.parametrize(
    ("family", "change"),
    [("qwen3_5_text", {"hidden_act": "gelu"}), ("lfm2", {"norm_eps": 1e-3})],
)
def test_the_comparison_notices_a_small_error(tiny, family, change):
    output = run(tiny(family), hf_overrides=change)
    with pytest.raises(AssertionError):
        assert_agrees(output, reference_logprobs(reference_model(tiny(family)), output))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_5_text", "layer_types", ["linear_attention"] * 4),
        ("qwen3_5_text", "layer_types", ["full_attention", "mamba"] * 2),
        ("qwen3_5_text", "linear_num_value_heads", 3),
        ("lfm2", "layer_types", ["full_attention"]),
        ("lfm2", "conv_L_cache", 17),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_its_key(tiny, family, key, value):
    with pytest.raises(ModelError, match=f"{key} is .* but must be"):
        plan(str(tiny(family)), device="cpu", hf_overrides={key: value})
