"""A small engine on the GPU, and what it reports for a batch."""

import dataclasses

import pytest

from snugllm import LLM, SamplingParams
from tests.torch_backend import prompts
from tests.torch_backend.rig import prompts_of

SMALL = {"max_model_len": 448, "max_num_seqs": 6, "max_num_batched_tokens": 48, "dtype": "float32"}
# Tests share the GPU, and each would otherwise take most of it.
SMALL["kv_cache_memory_bytes"] = 32 << 20
ON_CPU = {"device": "cpu", "backend": "torch"}
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
# Different lengths walk the batch down through every graph, with and without padding.
REQUESTS = [{"prompt_token_ids": each} for each in prompts_of(3, 70, 17, 1, 33, 9)]
LENGTHS = [dataclasses.replace(GREEDY, max_tokens=count) for count in (4, 8, 12, 16, 20, 24)]


def start(folder, **arguments):
    return LLM(str(folder), **{"device": "cuda", "num_threads": 1, **SMALL, **arguments})


def reports(llm, requests=REQUESTS, params=LENGTHS, **options):
    outputs = llm.generate(requests, params, use_tqdm=False, **options)
    return [prompts.reported(each) for each in outputs]


def answers(folder, requests=REQUESTS, params=LENGTHS, **arguments):
    with start(folder, **arguments) as llm:
        return reports(llm, requests, params)


def assert_close(found, expected):
    assert found == [pytest.approx(each, abs=2e-3) for each in expected]
