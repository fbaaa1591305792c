import random

import pytest

from snugllm import LLM


@pytest.fixture
def start(tiny):
    """Starts engines on a tiny checkpoint, and closes them after the test."""
    engines = []

    def start_(model=None, **arguments):
        defaults = {"device": "cpu", "num_threads": 1, "max_model_len": 256}
        engines.append(LLM(model or tiny("llama"), **{**defaults, **arguments}))
        return engines[-1]

    yield start_
    for each in engines:
        each.close()


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny("llama"), device="cpu", num_threads=1, max_model_len=256, max_logprobs=-1) as llm:
        yield llm


@pytest.fixture(scope="session")
def prompts():
    """Of awkward lengths, and with shared beginnings."""
    rng = random.Random(0)
    stem = rng.choices(range(3, 512), k=70)
    shapes = [(0, 1), (0, 15), (16, 0), (32, 1), (70, 30), (70, 63), (48, 9), (0, 150)]
    return [
        {"prompt_token_ids": stem[:shared] + rng.choices(range(3, 512), k=own)}
        for shared, own in shapes
    ]


@pytest.fixture(scope="session")
def metric():
    def read(llm, name):
        return next(each.value for each in llm.get_metrics() if each.name == f"vllm:{name}")

    return read
