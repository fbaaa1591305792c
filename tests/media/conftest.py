import pytest

from snugllm import LLM


@pytest.fixture
def start(tiny):
    """`start(family, **engine_args)` is an `LLM` that is closed after the test."""
    started = []

    def start_one(family, **engine_args):
        started.append(LLM(tiny(family), **engine_args))
        return started[-1]

    yield start_one
    for llm in started:
        llm.close()
