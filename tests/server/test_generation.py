"""Completions and chat, through the official client."""

from contextlib import closing

import pytest

from snugllm import LLM, SamplingParams
from tests.server.servers import HELLO, MODEL, ThreadServer, events_of

PROMPT = "Once upon a time"
LONG = {"ignore_eos": True}


@pytest.fixture(scope="module")
def offline(tiny):
    with LLM(tiny("llama"), max_model_len=512, num_threads=1, device="cpu") as llm:
        yield llm


def generate(llm, prompt=PROMPT, **params):
    return llm.generate(prompt, SamplingParams(**params), use_tqdm=False)[0]


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 1.2, "seed": 3, "n": 3},
        {"temperature": 1, "seed": 4, "top_p": 0.5, "top_k": 20, "min_p": 0.01},
        {"temperature": 0, "repetition_penalty": 1.5, "presence_penalty": 1, "min_tokens": 12},
        {"temperature": 0, "frequency_penalty": 2, "allowed_token_ids": [70, 80, 90]},
        {"temperature": 0, "logit_bias": {77: 100}, "stop_token_ids": [77]},
    ],
)
def test_completions_equal_offline_results_streamed_or_not(server, offline, params):
    expected = generate(offline, max_tokens=12, **params).outputs
    fields = {"max_tokens": 12, "extra": params | {"return_token_ids": True}}
    whole = server.complete(**fields)
    assert [(c.text, c.token_ids, c.finish_reason, c.stop_reason) for c in whole.choices] == [
        (each.text, each.token_ids, each.finish_reason, each.stop_reason) for each in expected
    ]
    *chunks, last = server.complete(stream=True, stream_options={"include_usage": True}, **fields)
    for each in expected:
        own = [c.choices[0] for c in chunks if c.choices[0].index == each.index]
        assert "".join(c.text for c in own) == each.text
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [each.finish_reason]
    assert last.choices == []
    assert last.usage.completion_tokens == sum(len(each.token_ids) for each in expected)
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert len({chunk.id for chunk in chunks}) == 1


def test_chat_equals_the_offline_result_streamed_or_not(server, offline):
    params = {"temperature": 1, "seed": 1, "n": 2, "max_tokens": 20}
    (expected,) = offline.chat(HELLO, SamplingParams(**params), use_tqdm=False)
    whole = server.chat(**params)
    assert (whole.object, whole.model) == ("chat.completion", MODEL)
    assert [(c.message.role, c.message.content) for c in whole.choices] == [
        ("assistant", each.text) for each in expected.outputs
    ]
    assert whole.usage.prompt_tokens == len(expected.prompt_token_ids)
    with server.openai.chat.completions.stream(model=MODEL, messages=HELLO, **params) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert [c.message.content for c in streamed.choices] == [e.text for e in expected.outputs]


def test_several_prompts_number_their_choices_prompt_by_prompt(server, offline):
    prompts = ["One", "Another one"]
    reply = server.complete(prompts, n=2, temperature=1, seed=5)
    outputs = [generate(offline, each, n=2, seed=5, max_tokens=8) for each in prompts]
    assert [c.index for c in reply.choices] == [0, 1, 2, 3]
    assert [c.text for c in reply.choices] == [c.text for each in outputs for c in each.outputs]
    by_ids = server.complete(
        [each.prompt_token_ids for each in outputs], n=2, temperature=1, seed=5
    )
    assert [c.text for c in by_ids.choices] == [c.text for c in reply.choices]
    assert reply.usage.prompt_tokens == sum(len(each.prompt_token_ids) for each in outputs)


def test_chat_logprobs(server, offline):
    params = SamplingParams(temperature=1, seed=2, max_tokens=10, logprobs=3, ignore_eos=True)
    expected = offline.chat(HELLO, params, use_tqdm=False)[0].outputs[0]
    fields = {"temperature": 1, "seed": 2, "max_tokens": 10, "logprobs": True, "top_logprobs": 3}
    choice = server.chat(extra=LONG, **fields).choices[0]
    content = choice.logprobs.content
    for entry, token_id, step in zip(content, expected.token_ids, expected.logprobs, strict=True):
        assert entry.logprob == step[token_id].logprob
        best = sorted((each.logprob for each in step.values()), reverse=True)[:3]
        assert [each.logprob for each in entry.top_logprobs] == best
        assert bytes(entry.bytes) == offline.get_tokenizer().token_bytes(token_id)
    chunks = [c.choices[0].logprobs for c in server.chat(stream=True, extra=LONG, **fields)]
    assert [entry for each in chunks if each for entry in each.content] == content


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_for_every_choice(server, offline, max_tokens):
    prompt = "Café 🙂 " * 12
    expected = generate(offline, prompt, prompt_logprobs=1)
    ids, size = expected.prompt_token_ids, len(expected.prompt_token_ids)
    scores = [
        step and step[i].logprob for i, step in zip(ids, expected.prompt_logprobs, strict=True)
    ]
    fields = {"echo": True, "logprobs": 1, "n": 2, "temperature": 1, "max_tokens": max_tokens}
    reply = server.complete(prompt, extra=LONG, **fields)
    assert reply.usage.completion_tokens == 2 * max_tokens
    for choice in reply.choices:
        assert choice.text.startswith(prompt) and (max_tokens or choice.text == prompt)
        assert choice.logprobs.token_logprobs[:size] == scores
        assert len(choice.logprobs.tokens) == len(choice.logprobs.top_logprobs) == size + max_tokens
        assert choice.finish_reason == "length"
        assert not max_tokens or choice.logprobs.text_offset[size] == len(prompt)


def test_prompt_logprobs_and_token_ids_in_vllms_form(server):
    reply = server.chat(extra={"prompt_logprobs": 0, "return_token_ids": True})
    first, *rest = reply.prompt_logprobs
    assert first is None
    assert [int(next(iter(step))) for step in rest] == reply.prompt_token_ids[1:]


def test_a_stop_string_is_never_streamed(server):
    extra = {"structured_outputs": {"choice": ["ab 🙂<END>x"]}}
    chunks = list(server.chat(stream=True, stop="<END>", max_tokens=30, extra=extra))
    assert "".join(each.choices[0].delta.content for each in chunks) == "ab 🙂"
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].choices[0].stop_reason) == (
        "stop",
        "<END>",
    )


def test_default_and_clamped_lengths(server):
    assert server.complete(max_tokens=None, extra=LONG).usage.completion_tokens == 16
    assert (
        server.chat(max_tokens=9, max_completion_tokens=2, extra=LONG).usage.completion_tokens == 2
    )
    assert server.complete([5] * 500, max_tokens=100, extra=LONG).usage.total_tokens == 512
    messages = [{"role": "user", "content": "\x01" * 440}]
    assert server.chat(messages, max_tokens=None, extra=LONG).usage.total_tokens == 512


def test_a_prompt_is_truncated_only_when_asked(server):
    reply = server.complete(list(range(3, 500)) * 2, extra={"truncate_prompt_tokens": 10})
    assert reply.choices[0].text == server.complete(list(range(490, 500))).choices[0].text


def test_chat_can_continue_and_echo_the_last_message(server):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    plain = server.chat(messages, extra=extra).choices[0].message.content
    echoed = server.chat(messages, extra=extra | {"echo": True}).choices[0].message.content
    assert echoed == "Well," + plain


def test_cached_tokens_are_reported_and_a_salt_separates_them(server):
    prompt = list(range(100, 170))
    salts = ("a", "a", "b")
    usages = [server.complete(prompt, extra={"cache_salt": salt}).usage for salt in salts]
    assert [each.prompt_tokens_details.cached_tokens for each in usages] == [0, 64, 0]


def test_usage_on_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "a", "max_tokens": 3, "stream": True, "stream_options": options} | LONG
    response = server.http.post("/v1/completions", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    counts = [each["usage"]["completion_tokens"] for each in events_of(response.text)]
    assert counts == [1, 2, 3, 3]


def test_tokenize_and_detokenize(server, offline):
    text = "Hello, wörld 🙂" * 100
    reply = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert reply["tokens"] == offline.get_tokenizer().encode(text)
    assert reply["count"] == len(reply["token_strs"]) > reply["max_model_len"] == 512
    assert server.http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {
        "prompt": text
    }
    chat = server.http.post("/tokenize", json={"model": MODEL, "messages": HELLO}).json()
    assert chat["tokens"] == server.chat(extra={"return_token_ids": True}).prompt_token_ids


def test_the_generation_config_fills_in_only_what_a_request_omits(tiny):
    config = {"top_k": 1, "max_new_tokens": 5}
    with closing(ThreadServer(tiny("llama"), override_generation_config=config)) as own:
        greedy = own.complete(max_tokens=50, extra=LONG)
        assert greedy.usage.completion_tokens == 5
        sampled = {"temperature": 2, "seed": 1}
        assert own.complete(extra=LONG, **sampled).choices == greedy.choices
        assert own.complete(extra=LONG | {"top_k": 0}, **sampled).choices != greedy.choices
