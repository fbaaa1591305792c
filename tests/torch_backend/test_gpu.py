"""What only a GPU can show. `benches/gpu.py` runs this file."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch

from snugllm import LLM, SamplingParams
from snugllm.backends.torch.probe import probe_gpus
from tests.torch_backend import prompts
from tests.torch_backend.expert_cases import *  # noqa: F403
from tests.torch_backend.kernel_cases import *  # noqa: F403
from tests.torch_backend.rig import prompts_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]

SMALL = {"max_model_len": 448, "max_num_seqs": 6, "max_num_batched_tokens": 48, "dtype": "float32"}
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
# Different lengths walk the batch down through every graph, with and without padding.
REQUESTS = [{"prompt_token_ids": each} for each in prompts_of(3, 70, 17, 1, 33, 9)]
LENGTHS = [dataclasses.replace(GREEDY, max_tokens=count) for count in (4, 8, 12, 16, 20, 24)]


def answers(folder, requests=REQUESTS, params=LENGTHS, **arguments):
    with LLM(folder, **{"device": "cuda", **SMALL, **arguments}) as llm:
        return [prompts.reported(each) for each in llm.generate(requests, params, use_tqdm=False)]


def assert_close(found, expected):
    assert found == [pytest.approx(each, abs=2e-3) for each in expected]


@pytest.mark.parametrize("family", prompts.FAMILIES)
def test_default_settings_match_the_native_backend(tiny, family):
    work = (tiny(family), [prompts.prompt_for(family)] * 3, GREEDY)
    assert_close(answers(*work), answers(*work, device="cpu"))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"quantization": "int4", "kv_cache_dtype": "int8"},
        {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"},
        {"cpu_offload_gb": 1e-4},
    ],
    ids=str,
)
def test_graphs_equal_eager(tiny, arguments):
    # With a graph for every size nothing is padded, so even 16-bit sums are made in the same order.
    sizes = [1, 2, 3, 4, 5, 6] if arguments else [1, 4, 6]
    graphs = {"mode": 0, "cudagraph_capture_sizes": sizes}
    found = answers(tiny(), compilation_config=graphs, **arguments)
    assert_close(found, answers(tiny(), enforce_eager=True, **arguments))


def test_seeded_sampling_matches_the_cpu_device(tiny):
    options = {"temperature": 0.8, "top_k": 8, "top_p": 0.9, "repetition_penalty": 1.3}
    params = [dataclasses.replace(each, seed=i, **options) for i, each in enumerate(LENGTHS)]
    expected = answers(tiny(), params=params, device="cpu", backend="torch")
    assert_close(answers(tiny(), params=params), expected)


def test_steps_never_synchronise(tiny):
    """torch does not count waiting on an event, which is how a result is read."""
    options = {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.0, "logprobs": 2}
    params = SamplingParams(max_tokens=8, prompt_logprobs=1, logit_bias={5: 1.0}, **options)
    with LLM(tiny(), device="cuda", **SMALL) as llm:
        llm.generate(REQUESTS, params, use_tqdm=False)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert len(llm.generate(REQUESTS, params, use_tqdm=False)) == len(REQUESTS)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_sleep_gives_the_memory_back(tiny):
    sizes = {"max_model_len": 2048, "max_num_seqs": 256, "enable_prefix_caching": False}
    graphs = {"cudagraph_capture_sizes": [8]}
    with LLM(tiny(), device="cuda", compilation_config=graphs, **sizes) as llm:
        before = llm.generate(REQUESTS, GREEDY, use_tqdm=False)
        held = torch.cuda.memory_reserved()
        llm.sleep()
        assert held - torch.cuda.memory_reserved() >= 0.9 * llm.memory_plan.kv_cache_bytes
        llm.wake_up()
        after = llm.generate(REQUESTS, GREEDY, use_tqdm=False)
    assert_close(list(map(prompts.reported, after)), list(map(prompts.reported, before)))


def fill_the_budget(folder, free_bytes):
    """Runs in a fresh process, so that the CUDA context counts."""
    overrides = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
    overrides |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 128_256}
    arguments = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
    llm = LLM(folder, device="cuda", memory_budget="6GiB", hf_overrides=overrides, **arguments)
    random = np.random.default_rng(0)
    lengths = [2000] * 24 + [8] * llm.memory_plan.max_num_seqs
    requests = [{"prompt_token_ids": random.integers(5, 500, each).tolist()} for each in lengths]
    options = {"top_p": 0.9, "presence_penalty": 1.0, "logprobs": 5, "prompt_logprobs": 1}
    llm.generate(requests, SamplingParams(detokenize=False, **options), use_tqdm=False)
    returned = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    peak = free_bytes - torch.cuda.mem_get_info()[0] + returned
    print(f"peak {peak >> 20} MiB, planned {llm.memory_plan.peak_bytes >> 20} MiB")
    assert peak <= llm.memory_plan.peak_bytes <= 6 << 30


def test_the_peak_stays_within_the_budget(tiny, pytestconfig):
    """This process holds memory on the same GPU meanwhile, and must not be charged for."""
    neighbour = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    call = f"fill_the_budget({str(tiny())!r}, {torch.cuda.mem_get_info()[0]})"
    script = f"from tests.torch_backend.test_gpu import fill_the_budget; {call}"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=pytestconfig.rootpath)
    del neighbour


def test_the_probe_agrees_with_torch():
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    (gpu,) = probe_gpus()
    assert (gpu.name, gpu.total_bytes) == (torch.cuda.get_device_name(), total_bytes)
    assert gpu.capability == torch.cuda.get_device_capability()
    assert gpu.free_bytes - gpu.context_bytes == pytest.approx(free_bytes, abs=64 << 20)
