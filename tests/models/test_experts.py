"""Mixtures of experts: against transformers in every layout, split over ranks, and batched."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import snugllm
from snugllm.errors import ModelError
from snugllm.weights import stacks
from tests.models.oracle import (
    assert_agrees,
    engine,
    greedy,
    reference_logprobs,
    reference_model,
)
from tests.models.test_text_families import PROMPT, run

CASES = {
    "granite": ("granite_moe", {}),
    "granite-square": ("granite_moe", {"intermediate_size": 32}),
    "mixtral": ("mixtral", {}),
    "mixtral-window": ("mixtral", {"sliding_window": 24, "num_experts_per_tok": 1}),
    "qwen3": ("qwen3_moe", {}),
    "qwen3-some-dense": (
        "qwen3_moe",
        {
            "norm_topk_prob": False,
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
            "use_sliding_window": True,
            "sliding_window": 24,
        },
    ),
    "olmoe": ("olmoe", {}),
    "olmoe-renormalised": ("olmoe", {"norm_topk_prob": True, "num_experts_per_tok": 5}),
    "gpt-oss": ("gpt_oss", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_transformers_in_every_layout(tiny, tmp_path, case):
    family, overrides = CASES[case]
    folder = tiny(family, **overrides)
    output, model = run(folder), reference_model(folder)
    expected = reference_logprobs(model, output)
    assert_agrees(output, expected)

    for original in (True, False):
        saved = tmp_path / str(original)
        model.save_pretrained(saved, save_original_format=original, max_shard_size="200KB")
        for path in folder.glob("tokenizer*"):
            shutil.copy(path, saved)
        assert_agrees(run(saved), expected)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("granite_moe", {"num_experts_per_tok": 4}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gpt_oss", {"swiglu_limit": 1.55}),
        ("gpt_oss", {"swiglu_alpha": 1.68}),
    ],
)
def test_the_comparison_notices_a_small_error(tiny, family, change):
    output = run(tiny(family), hf_overrides=change)
    with pytest.raises(AssertionError):
        assert_agrees(output, reference_logprobs(reference_model(tiny(family)), output))


def scores(output):
    rows = [*(output.prompt_logprobs or [None])[1:], *output.outputs[0].logprobs]
    return [{token: entry.logprob for token, entry in row.items()} for row in rows]


def rewritten(folder, target, change):
    shutil.copytree(folder, target)
    tensors = change(load_file(folder / "model.safetensors"))
    tensors = {name: np.ascontiguousarray(each) for name, each in tensors.items()}
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("width", [32, 64, 72])
def test_transposed_stacks_are_told_by_their_shapes(
    tiny, tmp_path, monkeypatch, width, quantization
):
    """At 32 the gate and up stack is square, and at 64 the down stack is."""
    monkeypatch.setattr(stacks, "_BAND_BYTES", 8192)
    folder = tiny("granite_moe", intermediate_size=width)
    turned = rewritten(
        folder,
        tmp_path / "turned",
        lambda tensors: {k: v.swapaxes(1, 2) if v.ndim == 3 else v for k, v in tensors.items()},
    )
    expected = scores(run(folder, quantization=quantization))
    assert scores(run(turned, quantization=quantization)) == expected


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("granite_moe", {"num_local_experts": 5}, r"not 5 experts"),
        ("granite_moe", {"intermediate_size": 70}, r"input_linear.*unfit for experts 70 wide"),
        ("mixtral", {"num_local_experts": 5}, r"unexpected tensors .*experts\.5\.w1"),
        ("mixtral", {"num_local_experts": 7}, r"lacks tensors .*experts\.6\.w1"),
        ("mixtral", {"num_experts_per_tok": 7}, r"at most num_local_experts \(6\)"),
        ("mixtral", {"num_local_experts": 10**9}, r"at most 1024"),
        ("olmoe", {"clip_qkv": 8.0}, r"clip_qkv"),
    ],
)
def test_a_config_that_does_not_describe_the_experts_is_refused(tiny, family, change, message):
    with pytest.raises(ModelError, match=f"{message}|(router.layer|gate).weight .* has shape"):
        engine(tiny(family), hf_overrides=change)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("family", ["granite_moe", "gpt_oss"])
def test_the_same_bits_however_batched_chunked_cached_or_preempted(tiny, family, quantization):
    random = np.random.default_rng(1)
    others = [{"prompt_token_ids": random.integers(7, 512, n).tolist()} for n in (90, 3, 60, 100)]
    params = snugllm.SamplingParams(temperature=0, max_tokens=40, logprobs=5, ignore_eos=True)
    with engine(tiny(family), quantization=quantization, max_num_batched_tokens=7) as llm:
        alone = [scores(greedy(llm, each, 40)) for each in [*others, PROMPT]]
        cached = greedy(llm, PROMPT, 40)
    assert cached.num_cached_tokens > 0 and scores(cached) == alone[-1]
    sizes = {"max_num_seqs": 5, "max_num_batched_tokens": 400, "max_model_len": 160}
    with engine(
        tiny(family), quantization=quantization, num_gpu_blocks_override=22, **sizes
    ) as llm:
        together = llm.generate([*others, PROMPT], params, use_tqdm=False)
        (preempted,) = [each.value for each in llm.get_metrics() if "preempt" in each.name]
    assert preempted > 0
    assert [scores(each) for each in together] == alone


@pytest.mark.usefixtures("most_of_the_memory")
def test_real_granite_moe_in_float32():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    with engine(name) as llm:
        output = greedy(llm, "The capital of France is", max_tokens=32, prompt_logprobs=5)
    assert "Paris" in output.outputs[0].text
    expected = reference_logprobs(reference_model(name), output)
    assert_agrees(output, expected)
