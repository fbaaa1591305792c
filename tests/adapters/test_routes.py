"""Adapters by name, in the server and in a batch."""

import asyncio
import contextlib
import json
import signal

import pytest

from snugllm import AsyncLLM
from snugllm.cli import main
from tests.adapters.asking import GREEDY, PROMPT, answer, logprobs, start
from tests.server.servers import HELLO, MODEL, ThreadServer, assert_error

BODY = {"prompt": PROMPT["prompt_token_ids"], "max_tokens": 6, "temperature": 0}
BODY |= {"logprobs": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def adapters(tiny, trained):
    return [trained(tiny(), seed)[0] for seed in range(2)]


@pytest.fixture(scope="module")
def expected(tiny, adapters):
    with start(tiny()) as llm:
        return [answer(llm, each) for each in (*adapters, None)]


@pytest.fixture(scope="module")
def server(tiny, adapters):
    api = {"lora_modules": (f"first={adapters[0].path}",)}
    with contextlib.closing(ThreadServer(tiny(), api, dtype="float32", enable_lora=True)) as server:
        yield server


def logprobs_in(reply):
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def ask(server, model):
    return server.http.post("/v1/completions", json=BODY | {"model": model})


def test_a_request_names_an_adapter_as_its_model(server, expected):
    reply = ask(server, "first").json()
    assert (reply["model"], logprobs_in(reply)) == ("first", expected[0])
    assert logprobs_in(ask(server, MODEL).json()) == expected[2]
    assert server.chat(model="first").choices[0].message != server.chat().choices[0].message
    assert {it.id: it.parent for it in server.openai.models.list()} == {MODEL: None, "first": MODEL}


def test_the_responses_and_messages_apis_use_the_adapter(server):
    for model in ("first", MODEL):
        shared = {"model": model, "temperature": 0}
        body = shared | {"messages": HELLO, "max_tokens": 16}
        chat = server.http.post("/v1/chat/completions", json=body).json()
        message = server.http.post("/v1/messages", json=body).json()
        response = server.openai.responses.create(input=HELLO, max_output_tokens=16, **shared)
        expected = chat["choices"][0]["message"]["content"]
        assert (message["model"], message["content"][0]["text"]) == (model, expected)
        assert (response.model, response.output_text) == (model, expected)


def test_loading_and_unloading_need_the_opt_in(server, adapters, expected, monkeypatch):
    def post(verb, path=adapters[1].path, **fields):
        body = {"lora_name": "later", "lora_path": path, **fields}
        return server.http.post(f"/v1/{verb}_lora_adapter", json=body)

    assert_error(post("load"), 404, saying="VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    assert_error(post("unload", lora_name="first"), 404)
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    assert_error(post("load", f"{adapters[0].path}/missing"), 400, saying="no folder")
    assert_error(post("load", lora_name=MODEL), 400, "lora_name")
    assert post("load").status_code == 200
    assert logprobs_in(ask(server, "later").json()) == expected[1]
    assert_error(post("load", adapters[0].path), 400, saying="load_inplace")
    assert post("load", adapters[0].path, load_inplace=True).status_code == 200
    assert logprobs_in(ask(server, "later").json()) == expected[0]
    assert post("unload").status_code == 200
    assert_error(post("unload"), 404, "lora_name")
    assert_error(ask(server, "later"), 404, "model")


def test_an_aborted_request_frees_its_slot_and_one_that_slept_goes_on(tiny, adapters, expected):
    async def scenario(llm):
        endless = GREEDY.clone()
        endless.max_tokens = 2000
        holder = llm.generate(PROMPT, endless, "holder", lora_request=adapters[0])
        await anext(holder)
        await llm.sleep()
        await llm.wake_up()
        while len(found := logprobs(await anext(holder))) < 6:
            pass
        assert found[:6] == expected[0]
        await holder.aclose()
        return [each async for each in llm.generate(PROMPT, GREEDY, lora_request=adapters[1])][-1]

    llm = AsyncLLM(tiny(), dtype="float32", device="cpu", num_threads=1, enable_lora=True)
    try:
        assert logprobs(asyncio.run(scenario(llm))) == expected[1]
    finally:
        llm.shutdown()


def test_run_batch_takes_lora_modules(tiny, adapters, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        {"custom_id": it, "url": "/v1/completions", "body": BODY | {"model": it}} for it in "ab"
    ]
    source.write_text("\n".join(map(json.dumps, lines)))
    modules = [f"a={adapters[0].path}", json.dumps({"name": "b", "path": adapters[1].path})]
    words = ["run-batch", "-i", str(source), "-o", str(target), "--model", str(tiny())]
    words += ["--dtype=float32", "--device=cpu", "--lora-modules", *modules]
    assert main(words) != 0
    assert main([*words, "--enable-lora"]) == 0
    results = map(json.loads, target.read_text().splitlines())
    found = {each["custom_id"]: logprobs_in(each["response"]["body"]) for each in results}
    assert found == {"a": expected[0], "b": expected[1]}
