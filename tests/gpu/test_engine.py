"""Whole engines on the GPU, against the same on the CPU."""

import dataclasses

import numpy as np
import pytest
import torch

from snugllm import SamplingParams
from snugllm.backends.torch.kernels import launching
from tests.gguf.files import with_random_blocks, write
from tests.gguf.test_weights import K_TYPES
from tests.gpu.asking import (
    GREEDY,
    LENGTHS,
    ON_CPU,
    REQUESTS,
    answers,
    assert_close,
    reports,
    start,
)
from tests.torch_backend import prompts


@pytest.mark.parametrize("family", prompts.FAMILIES)
def test_default_settings_match_the_native_backend(tiny, family):
    work = (tiny(family), [prompts.prompt_for(family)] * 3, GREEDY)
    assert_close(answers(*work), answers(*work, device="cpu"))


def half_error(folder, **arguments):
    """The median error of 16-bit answers' logprobs, by float32's scores of the same tokens."""
    with start(folder, **{"dtype": "bfloat16", **arguments}) as llm:
        outputs = llm.generate(REQUESTS, LENGTHS, use_tqdm=False)
    whole = [{"prompt_token_ids": it.prompt_token_ids + it.outputs[0].token_ids} for it in outputs]
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with start(folder, **arguments | ON_CPU | {"dtype": "float32"}) as llm:
        scored = llm.generate(whole, scoring, use_tqdm=False)
    errors = [
        abs(ours[token].logprob - theirs[token].logprob)
        for (found,), exact in zip((it.outputs for it in outputs), scored, strict=True)
        for token, ours, theirs in zip(
            found.token_ids,
            found.logprobs,
            exact.prompt_logprobs[-len(found.token_ids) :],
            strict=True,
        )
    ]
    return np.median(errors)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("llama", {}),
        ("llama", {"quantization": "int4", "dtype": "float16"}),
        ("gemma3_text", {"quantization": "int8"}),
        ("qwen3_moe", {"quantization": "int4"}),
        ("gpt_oss", {}),
        ("qwen3_5_text", {}),
    ],
    ids=str,
)
def test_16_bits_stay_near_float32(tiny, family, arguments):
    assert half_error(tiny(family), **arguments) < 0.05


def test_a_gguf_file_of_mixed_types(wide, tmp_path):
    keys, tensors = wide
    path = write(tmp_path / "mixed.gguf", "llama", keys, with_random_blocks(tensors, K_TYPES)[0])
    assert half_error(path, max_model_len=128) < 0.05


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("llama", {}),
        ("llama", {"quantization": "int4", "kv_cache_dtype": "int8"}),
        ("llama", {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"}),
        ("llama", {"cpu_offload_gb": 1e-4}),
        ("mixtral", {"cpu_offload_gb": 1e-4, "quantization": "int8"}),
    ],
    ids=str,
)
def test_graphs_equal_eager(tiny, family, arguments):
    # With a graph for every size nothing is padded, so even 16-bit sums are made in the same order.
    sizes = [1, 2, 3, 4, 5, 6] if arguments else [1, 4, 6]
    graphs = {"mode": 0, "cudagraph_capture_sizes": sizes}
    found = answers(tiny(family), compilation_config=graphs, **arguments)
    assert_close(found, answers(tiny(family), enforce_eager=True, **arguments))


def test_torch_compile_gives_what_our_kernels_do(tiny):
    assert_close(answers(tiny("qwen3"), compilation_config=1), answers(tiny("qwen3")))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe_text"])
def test_kernels_that_start_early_change_no_bit(tiny, monkeypatch, family):
    """Wide enough that a kernel which did not wait would overtake the one before it."""
    wide = {"hidden_size": 2048, "intermediate_size": 4096, "moe_intermediate_size": 1024}
    arguments = {"hf_overrides": wide, "load_format": "dummy", "quantization": "int4"}
    early, options = answers(tiny(family), dtype="bfloat16", **arguments), launching.options
    in_turn = {"EARLY": False, "launch_pdl": False}
    monkeypatch.setattr(launching, "options", lambda device: options(device) | in_turn)
    assert answers(tiny(family), dtype="bfloat16", **arguments) == early


def test_the_tilings_of_other_gpus(tiny, monkeypatch):
    monkeypatch.setattr(launching, "capability", lambda _: (8, 0))
    assert half_error(tiny("qwen3_moe"), quantization="int4", max_num_batched_tokens=140) < 0.05


def test_offloaded_experts_give_what_resident_ones_do(tiny):
    assert_close(answers(tiny("mixtral"), cpu_offload_gb=1e-4), answers(tiny("mixtral")))


def test_seeded_sampling_matches_the_cpu_device(tiny):
    options = {"temperature": 0.8, "top_k": 8, "top_p": 0.9, "repetition_penalty": 1.3}
    params = [dataclasses.replace(each, seed=i, **options) for i, each in enumerate(LENGTHS)]
    assert_close(answers(tiny(), params=params), answers(tiny(), params=params, **ON_CPU))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_steps_never_synchronise(tiny, family):
    """torch does not count waiting on an event, which is how a result is read."""
    options = {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.0, "logprobs": 2}
    params = SamplingParams(max_tokens=8, prompt_logprobs=1, logit_bias={5: 1.0}, **options)
    with start(tiny(family)) as llm:
        reports(llm, params=params)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert len(reports(llm, params=params)) == len(REQUESTS)
        finally:
            torch.cuda.set_sync_debug_mode("default")
