"""These read the whole GPU's memory, so nothing else may use it meanwhile."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from snugllm import LLM, SamplingParams
from snugllm.backends.torch.probe import probe_gpus
from tests.gpu.asking import GREEDY, assert_close, reports
from tests.models.samples import picture
from tests.torch_backend.prompts import IMAGE_TEXTS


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


# Widths that are no powers of two, so that no size suits the allocator.
DENSE = {"hidden_size": 2304, "intermediate_size": 7040, "num_hidden_layers": 12, "head_dim": 128}
DENSE |= {"num_attention_heads": 18, "num_key_value_heads": 6, "vocab_size": 128_256}
EXPERTS = {"num_experts": 48, "num_experts_per_tok": 6, "moe_intermediate_size": 384}
WIDE_HYBRID = {"hidden_size": 2304, "vocab_size": 151_936, "linear_num_value_heads": 24}
WIDE_HYBRID |= {
    "linear_num_key_heads": 12,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
TOWER = {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
MODELS = {
    "dense": ("llama", {"hf_overrides": DENSE}),
    "experts": (
        "qwen3_5_moe_text",
        {"hf_overrides": WIDE_HYBRID | EXPERTS, "quantization": "int4"},
    ),
    "images": ("qwen2_5_vl", {"hf_overrides": {"vision_config": TOWER}, "enforce_eager": True}),
}


def filled(folder, name):
    """An engine that has run its largest steps, with every kind of sampling."""
    arguments = {"load_format": "dummy", "dtype": "bfloat16", **MODELS[name][1]}
    llm = LLM(folder, device="cuda", memory_budget="6GiB", **arguments)
    random = np.random.default_rng(0)
    lengths = [2000] * 24 + [8] * llm.memory_plan.max_num_seqs
    requests = [{"prompt_token_ids": random.integers(50, 400, each).tolist()} for each in lengths]
    options = {"top_p": 0.9, "presence_penalty": 1.0, "logprobs": 5, "prompt_logprobs": 1}
    llm.generate(requests, SamplingParams(detokenize=False, **options), use_tqdm=False)
    if llm.memory_plan.media:
        prompt = {
            "prompt": IMAGE_TEXTS["qwen2_5_vl"],
            "multi_modal_data": {"image": picture(2000, 1500)},
        }
        llm.generate(prompt, GREEDY, use_tqdm=False)
    return llm


def check_the_peak(folder, name, free_bytes):
    """Runs in a fresh process, so that the CUDA context counts."""
    plan = (llm := filled(folder, name)).memory_plan
    returned = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    peak = free_bytes - torch.cuda.mem_get_info()[0] + returned
    print(f"{name}: peak {peak >> 20} MiB, planned {plan.peak_bytes >> 20} MiB")
    assert peak <= llm.memory_plan.peak_bytes <= 6 << 30


@pytest.mark.parametrize("name", MODELS)
def test_the_peak_stays_within_the_budget(tiny, pytestconfig, name):
    """This process holds memory on the same GPU meanwhile, and must not be charged for."""
    folder = tiny(MODELS[name][0], max_position_embeddings=8192)
    neighbour = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    call = f"check_the_peak({str(folder)!r}, {name!r}, {torch.cuda.mem_get_info()[0]})"
    script = f"from tests.gpu.test_memory import check_the_peak; {call}"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=pytestconfig.rootpath)
    del neighbour


def test_the_probe_agrees_with_torch():
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    (gpu,) = probe_gpus()
    assert (gpu.name, gpu.total_bytes) == (torch.cuda.get_device_name(), total_bytes)
    assert gpu.capability == torch.cuda.get_device_capability()
    assert gpu.free_bytes - gpu.context_bytes == pytest.approx(free_bytes, abs=64 << 20)
