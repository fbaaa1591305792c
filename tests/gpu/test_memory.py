"""These read the whole GPU's memory, so nothing else may use it meanwhile."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from snugllm import LLM, SamplingParams
from snugllm.backends.torch.probe import probe_gpus
from tests.gpu.asking import GREEDY, assert_close, reports


def test_sleep_gives_the_memory_back(tiny):
    sizes = {"max_model_len": 2048, "max_num_seqs": 256, "enable_prefix_caching": False}
    graphs = {"cudagraph_capture_sizes": [8]}
    with LLM(tiny(), device="cuda", compilation_config=graphs, **sizes) as llm:
        before = reports(llm, params=GREEDY)
        held = torch.cuda.memory_reserved()
        llm.sleep()
        assert held - torch.cuda.memory_reserved() >= 0.9 * llm.memory_plan.kv_cache_bytes
        llm.wake_up()
        assert_close(reports(llm, params=GREEDY), before)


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
    script = f"from tests.gpu.test_memory import fill_the_budget; {call}"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=pytestconfig.rootpath)
    del neighbour


def test_the_probe_agrees_with_torch():
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    (gpu,) = probe_gpus()
    assert (gpu.name, gpu.total_bytes) == (torch.cuda.get_device_name(), total_bytes)
    assert gpu.capability == torch.cuda.get_device_capability()
    assert gpu.free_bytes - gpu.context_bytes == pytest.approx(free_bytes, abs=64 << 20)
