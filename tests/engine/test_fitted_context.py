"""An answer that a context fitted to memory cuts short never passes for a whole one."""

import json
import re
import signal
from contextlib import closing

import pytest

import snugllm
from snugllm import SamplingParams
from snugllm.cli import main
from tests.server.servers import HELLO, ThreadServer

LONGEST = 4096


@pytest.fixture(scope="module")
def model(tiny):
    """Its cache takes 16 KiB a token, so a budget soon bounds the context."""
    return tiny("llama", max_position_embeddings=LONGEST, num_hidden_layers=8, head_dim=128)


def least(model, **arguments):
    return snugllm.plan(model, device="cpu", memory_budget="20MiB", **arguments).peak_bytes


def test_the_stop_reason_names_it_only_if_it_is_the_cause(start, model):
    llm = start(model, max_model_len=None, memory_budget=least(model, num_threads=1))
    length = llm.memory_plan.max_model_len
    prompt = [5] * (length - 3)

    def reason(llm, max_tokens):
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        (answer,) = llm.generate(prompt, params, use_tqdm=False)[0].outputs
        assert answer.finish_reason == "length"
        return answer.stop_reason

    named = f"fitted context: max_model_len={length}"
    assert [reason(llm, each) for each in (3, 4, None)] == [None, named, named]
    assert reason(start(model, max_model_len=length), None) is None


def test_every_protocol_names_it(model):
    budget = least(model, serving=True, num_threads=1, max_num_seqs=8)
    with closing(ThreadServer(model, max_model_len=None, memory_budget=budget)) as server:
        length = server.llm.memory_plan.max_model_len
        taken = server.http.post("/tokenize", json={"messages": HELLO}).json()["count"]
        chat = [{"role": "user", "content": "Hello" + "#" * (length - taken - 2)}]

        def answer(path, **body):
            return server.http.post(path, json=body | {"temperature": 0}).json()

        named = f"fitted context: max_model_len={length}"
        assert answer("/v1/chat/completions", messages=chat)["choices"][0]["stop_reason"] == named
        assert answer("/v1/responses", input=chat)["incomplete_details"]["stop_reason"] == named
        message = answer("/v1/messages", messages=chat, max_tokens=32_000)
        assert message["stop_reason"] == "model_context_window_exceeded"


def test_the_context_of_a_transcript_is_never_fitted(tiny):
    model = tiny("whisper", decoder_layers=8, d_model=256)
    plan = snugllm.plan(model, device="cpu", memory_budget=least(model))
    assert (plan.fits, plan.max_model_len) == (True, 448)
    assert least(model, max_model_len=128) < plan.peak_bytes


def test_generate_fails_and_names_a_budget_that_finishes_the_answer(model, caplog, capsys):
    budget = least(model, num_threads=1)
    length = snugllm.plan(model, device="cpu", num_threads=1, memory_budget=budget).max_model_len
    words = ["generate", str(model), "--device=cpu", "--num-threads=1", "--ignore-eos"]
    words += ["--prompt", "#" * (length - 3), "--max-tokens=40"]
    assert main([*words, f"--memory-budget={budget}"]) == 1
    advised = re.search(r"give --memory-budget (\w+)", caplog.text + capsys.readouterr().err)[1]
    assert main([*words, f"--memory-budget={advised}"]) == 0


def test_a_batch_counts_them(model, tmp_path, caplog, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    arguments = {"serving": True, "num_threads": 1}
    budget = least(model, **arguments)
    length = snugllm.plan(model, device="cpu", memory_budget=budget, **arguments).max_model_len
    body = {"prompt": [5] * (length - 3), "ignore_eos": True}
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
    flags = ["--device=cpu", "--num-threads=1", f"--memory-budget={budget}"]
    main(["run-batch", "-i", str(source), "-o", str(target), "--model", str(model), *flags])
    (choice,) = json.loads(target.read_text())["response"]["body"]["choices"]
    assert choice["stop_reason"].startswith("fitted context")
    assert re.search("1 answers were cut .* --memory-budget", caplog.text + capsys.readouterr().err)
