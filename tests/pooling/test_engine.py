"""What a pooling engine accepts, refuses and holds."""

import asyncio
import os
import random
import shutil
import string
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tokenizers import Tokenizer
from tokenizers.models import Unigram

from benches.memory_workloads import measure
from snugllm import AsyncLLM, PoolingParams, plan
from snugllm.engine.pooling.loop import PoolingLoop
from snugllm.engine.pooling.request import Input, PoolingRequest, Wanted
from snugllm.errors import ConfigError, RequestError, StepError
from tests.pooling import workloads
from tests.pooling.texts import MIXED, TRUNCATE, embed, score, start, texts


@pytest.fixture(scope="module")
def llm(plain):
    with start(plain("BertModel")) as llm:
        yield llm


def test_a_long_text_is_refused_unless_it_may_be_cut(llm):
    (text,) = texts([200_000])
    with pytest.raises(RequestError, match=r"Prompt 1: .* 400 tokens .*truncate_prompt_tokens"):
        llm.embed(["short", text])
    whole = llm.get_tokenizer().encode
    assert llm.embed(text, **TRUNCATE)[0].prompt_token_ids == [*whole(text[:9000])[:399], 2]
    end = {"truncate_prompt_tokens": 9, "truncation_side": "left"}
    (found,) = llm.embed(text, tokenization_kwargs=end)
    assert found.prompt_token_ids == [0, *whole(text[-9000:])[-8:]]


def test_token_ids_are_read_as_they_are(llm):
    (text,) = llm.embed(MIXED[1])
    assert llm.embed({"prompt_token_ids": text.prompt_token_ids})[0].outputs == text.outputs
    assert llm.embed([]) == []


def test_an_embedder_scores_by_the_cosine(llm):
    vectors = embed(llm)
    assert_allclose(score(llm, MIXED[0], MIXED), vectors @ vectors[0], atol=1e-6)
    assert_allclose(
        score(llm, MIXED[:2], MIXED[2:4]), (vectors[:2] * vectors[2:4]).sum(1), atol=1e-6
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("Hi"), "embed"),
        (lambda llm: llm.classify("Hi"), "can do embed and token_embed"),
        (lambda llm: llm.embed([[9999]]), "outside the vocabulary"),
        (lambda llm: llm.embed({"prompt_token_ids": []}), "empty"),
        (lambda llm: llm.embed({"prompt": "a", "multi_modal_data": {}}), "multi_modal_data"),
        (lambda llm: llm.embed("Hi", pooling_params=PoolingParams(dimensions=65)), "at most 64"),
        (lambda llm: llm.embed("Hi", tokenization_kwargs={"truncate_prompt_tokens": 1}), "least 3"),
        (lambda llm: llm.embed("a", tokenization_kwargs={"max_tokens_per_doc": 3}), "for scores"),
        (lambda llm: llm.embed("a", lora_request=[{}]), "must be a LoRARequest"),
        (lambda llm: llm.score("a", "b", chat_template="{{ 1 }}"), "No template applies"),
        (lambda llm: llm.score(["a", "b"], ["c"]), "one query or one for each"),
    ],
)
def test_a_bad_call_says_why(llm, call, message):
    with pytest.raises(RequestError, match=message):
        call(llm)


def test_the_runner_must_suit_the_model(plain, tiny):
    with pytest.raises(ConfigError, match="BertModel"):
        plan(str(plain("BertModel")), runner="generate")
    with pytest.raises(ConfigError, match="no classifier"):
        plan(str(tiny()), convert="classify")
    with start(tiny()) as llm, pytest.raises(RequestError, match="runner='pooling'"):
        llm.embed("Hi")


def test_the_plan_has_no_cache_and_covers_what_is_held(llm):
    embed(llm, texts([300, 300, 4]), **TRUNCATE)
    planned, held = llm.memory_plan, llm.memory_usage()
    assert planned.kv_cache_bytes == held["kv_cache_bytes"] == 0
    assert planned.weights_bytes == held["weights_bytes"]
    assert 0 < held["activation_bytes"] <= planned.activation_bytes
    assert "It fits" in str(planned)


def test_an_embedder_with_a_unigram_tokenizer_peaks_just_under_its_plan(
    plain, tmp_path, monkeypatch
):
    """Such a tokenizer takes some 30 times the size of its file."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), os.pathsep)
    folder, draw = shutil.copytree(plain("XLMRobertaModel"), tmp_path / "m"), random.Random(0)
    words = {"".join(draw.choices(string.ascii_lowercase, k=i % 9 + 2)) for i in range(60_000)}
    pieces = [(each, -1.0) for each in ("<s>", "<pad>", "</s>", "<unk>", "a", "b", *sorted(words))]
    Tokenizer(Unigram(pieces, 3)).save(str(folder / "tokenizer.json"))
    sizes = {"vocab_size": len(pieces), "hidden_size": 256, "intermediate_size": 2048}
    settings = {"load_format": "dummy", "device": "cpu", "num_threads": 1, "hf_overrides": sizes}
    result = measure("embed", folder, script=workloads.__file__, **settings)
    assert 0.85 * result["planned_bytes"] <= result["peak_rss_bytes"] <= result["planned_bytes"]


def test_a_budget_shortens_the_context_or_gives_advice(plain, tmp_path):
    folder = shutil.copytree(
        plain("Qwen3Model", max_position_embeddings=1 << 20), tmp_path / "long"
    )
    (folder / "tokenizer_config.json").write_text("{}")
    fitted = plan(str(folder), memory_budget="128MiB", device="cpu")
    assert fitted.fits
    assert 512 < fitted.max_model_len == fitted.max_num_batched_tokens < 1 << 20
    short = plan(str(folder), memory_budget="128MiB", device="cpu", max_model_len=1 << 20)
    assert any("max_model_len" in each.args for each in short.advice)


def test_sleep_and_a_failed_step_lose_nothing(llm):
    before = embed(llm)
    llm.sleep()
    llm.wake_up()
    with (
        mock.patch("snugllm.backends.cpu.CpuBackend.encode", side_effect=MemoryError),
        pytest.raises(StepError),
    ):
        embed(llm)
    assert np.array_equal(embed(llm), before)


def test_a_long_list_holds_up_no_other_request():
    pooler = mock.Mock(run=lambda _, inputs, slots: [np.zeros(1)] * len(inputs))
    loop, one = PoolingLoop(None, pooler, 10, 4), Input(np.zeros(5), Wanted(False, True, 1))
    loop.add("long", PoolingRequest([one] * 100))
    loop.add("short", PoolingRequest([one]))
    assert [each.request_id for each in loop.step() + loop.step() if each.finished] == ["short"]
    loop.abort("long")
    assert not loop.has_work()


def test_async_llm_encodes(llm, plain):
    async def encode():
        async with AsyncLLM(plain("BertModel"), dtype="float32", device="cpu") as engine:
            return [each async for each in engine.encode(MIXED[1], PoolingParams(), "one")]

    (found,) = asyncio.run(encode())
    assert found.request_id == "one"
    assert np.array_equal(found.outputs.data, embed(llm)[1])
