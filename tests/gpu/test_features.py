"""Adapters, speculation, grammars, pooling and the asynchronous engine, on the GPU."""

import asyncio
import dataclasses
import re

import numpy as np
import pytest

from snugllm import AsyncEngineArgs, AsyncLLMEngine
from snugllm.engine import weight_keeper
from snugllm.sampling_params import StructuredOutputsParams
from snugllm.weights.reader import CheckpointReader
from tests.gpu.asking import (
    GREEDY,
    LENGTHS,
    ON_CPU,
    REQUESTS,
    SMALL,
    answers,
    assert_close,
    reports,
    start,
)
from tests.speculation.test_same_output import NGRAM, accepted_share
from tests.torch_backend import prompts


def test_graphs_see_adapters_that_are_loaded_after_capture(tiny, trained):
    adapters = [None, trained(tiny())[0], trained(tiny(), 1, r=4)[0]] * 2
    found = []
    for device in ("cuda", "cpu"):
        with start(tiny(), device=device, enable_lora=True, max_loras=2) as llm:
            found.append(reports(llm, lora_request=adapters))
    assert_close(*found)
    assert found[0][1] != pytest.approx(answers(tiny(), device="cpu")[1], abs=0.05)


@pytest.mark.parametrize("method", ["ngram", "draft", "mtp"])
def test_speculation_keeps_the_answers(tiny, eager, foresee, metric, method):
    folder = tiny("qwen3_5_text", mtp_num_hidden_layers=1) if method == "mtp" else tiny()
    with start(folder, device="cpu") as llm:
        expected = foresee(llm.generate(REQUESTS, LENGTHS))
    config = {"ngram": NGRAM, "draft": {"model": str(folder)}, "mtp": {"method": "mtp"}}[method]
    with start(folder, speculative_config=config) as llm:
        assert_close(reports(llm), list(map(prompts.reported, expected)))
        share = accepted_share(llm, metric)
    assert share > 0.3 or method == "mtp"


def test_a_start_on_threads_from_the_weight_cache(tiny, monkeypatch, tmp_path):
    """The first start's entry is filled while its draft model's graphs are captured."""
    monkeypatch.setenv("SNUGLLM_CACHE", str(tmp_path))
    monkeypatch.setattr(weight_keeper, "SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr(weight_keeper, "_FIRST_PAUSE_SECONDS", 0)
    folder, arguments = tiny("mixtral"), {"quantization": "int5", "num_threads": 4}
    arguments["speculative_config"] = {"model": str(folder), "quantization": "int5"}
    first = answers(folder, **arguments)
    monkeypatch.setattr(CheckpointReader, "_pieces", None)
    assert_close(answers(folder, **arguments), first)
    assert_close(answers(folder, quantization="int5", **ON_CPU), first)


def test_a_grammar_holds_beside_free_requests(tiny):
    pattern = r"(\d\d-[xyz]{1,3};){2}"
    constraint = StructuredOutputsParams(regex=pattern)
    held = dataclasses.replace(
        GREEDY, max_tokens=30, ignore_eos=False, structured_outputs=constraint
    )
    with start(tiny()) as llm:
        first, *others = llm.generate(REQUESTS, [held, *LENGTHS[1:]])
    assert re.fullmatch(pattern, first.outputs[0].text)
    assert_close(list(map(prompts.reported, others)), answers(tiny(), device="cpu")[1:])


@pytest.mark.parametrize("architecture", ["BertModel", "Qwen3Model"])
def test_embeddings_match_the_native_backend(tmp_path, architecture):
    from tests.pooling.conftest import write_model

    folder, found = write_model(tmp_path, architecture), []
    for device in ("cuda", "cpu"):
        sizes = {"max_model_len": 400, "max_num_batched_tokens": 400, "kv_cache_memory_bytes": None}
        with start(folder, device=device, runner="pooling", **sizes) as llm:
            found.append([each.outputs.embedding for each in llm.embed(REQUESTS)])
    np.testing.assert_allclose(*found, atol=1e-4)


def test_steps_run_on_another_thread_than_the_capture(tiny):
    async def ask():
        arguments = AsyncEngineArgs(model=str(tiny()), device="cuda", **SMALL)
        engine = AsyncLLMEngine.from_engine_args(arguments)

        async def last(index):
            stream = engine.generate(REQUESTS[index], LENGTHS[index], str(index))
            return prompts.reported([each async for each in stream][-1])

        try:
            return await asyncio.gather(*map(last, range(len(REQUESTS))))
        finally:
            engine.shutdown()

    assert_close(asyncio.run(ask()), answers(tiny(), device="cpu"))
