"""Each text family against transformers, on a tiny random checkpoint."""

import shutil

import numpy as np
import pytest

from tests.models.oracle import assert_agrees, engine, greedy, reference_logprobs, reference_model

PROMPT = {"prompt_token_ids": np.random.default_rng(0).integers(7, 512, 110).tolist()}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
CASES = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "rope-llama3": ("llama", {"rope_scaling": LLAMA3}),
    "rope-linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "rope-dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "rope-yarn": ("qwen2", {"rope_scaling": YARN}),
    "rope-yarn-tuned": (
        "qwen3",
        {"rope_scaling": {**YARN, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
    "mistral": ("mistral", {}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "granite": ("granite", {"vocab_size": 515}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "gemma3": ("gemma3_text", {}),
}


def run(folder, **arguments):
    with engine(folder, **arguments) as llm:
        return greedy(llm, PROMPT, prompt_logprobs=3)


@pytest.mark.parametrize("case", CASES)
def test_matches_transformers_in_the_old_and_new_layouts(tiny, tmp_path, case):
    family, overrides = CASES[case]
    folder = tiny(family, **overrides)
    output, model = run(folder), reference_model(folder)
    expected = reference_logprobs(model, output)
    assert_agrees(output, expected)

    model.save_pretrained(tmp_path)
    for path in folder.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    assert_agrees(run(tmp_path), expected)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", {"rope_theta": 11000.0}),
        ("llama", {"rms_norm_eps": 1e-4}),
        ("mistral", {"sliding_window": 25}),
        ("gemma3_text", {"hidden_activation": "gelu"}),
    ],
)
def test_the_comparison_notices_a_small_error(tiny, family, change):
    output = run(tiny(family), hf_overrides=change)
    with pytest.raises(AssertionError):
        assert_agrees(output, reference_logprobs(reference_model(tiny(family)), output))
