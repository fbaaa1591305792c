import gc
import json
import tracemalloc

import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from snugllm.server.api import ROUTES
from tests.server.servers import HELLO, answer_on, assert_error

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": HELLO, "max_tokens": 2}, COMPLETE: {"prompt": "Hi", "max_tokens": 2}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "change", "param", "saying"),
    [
        (COMPLETE, {"prompt": "\x01" * 600}, "prompt", "512"),
        (COMPLETE, {"prompt": "long " * 100_000}, "prompt", "512"),
        (COMPLETE, {"prompt": ["fine", ""]}, "prompt", "empty"),
        (COMPLETE, {"prompt": []}, "prompt", "empty"),
        (COMPLETE, {"prompt": None}, "prompt", "required"),
        (COMPLETE, {"prompt": [1, 99999]}, "prompt", "vocabulary"),
        (COMPLETE, {"prompt": [1, "a"]}, "prompt", "prompt.1"),
        (COMPLETE, {"max_tokens": 513}, "max_tokens", "512"),
        (COMPLETE, {"max_tokens": 0}, "max_tokens", ""),
        (COMPLETE, {"temperature": -1}, "temperature", ""),
        (COMPLETE, {"temperature": "hot"}, "temperature", "number"),
        (COMPLETE, {"temprature": 0}, "temprature", "'temperature'"),
        (COMPLETE, {"logprobs": 21}, "logprobs", "max_logprobs"),
        (COMPLETE, {"logit_bias": {"99999": 1}}, "logit_bias", "vocabulary"),
        (COMPLETE, {"stop": ["a"] * 65}, "stop", "64"),
        (COMPLETE, {"suffix": "the end"}, "suffix", "does not implement"),
        (COMPLETE, {"best_of": 3}, "best_of", "does not implement"),
        (COMPLETE, {"use_beam_search": True, "stop": "a"}, "use_beam_search", "cannot apply"),
        (COMPLETE, {"allowed_token_ids": [70], "guided_choice": ["🙂"]}, None, "every token"),
        (CHAT, {"messages": []}, "messages", ""),
        (CHAT, {"messages": [{"content": "Hi"}]}, "messages", "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "?"}]}]}, "messages", ""),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": 5}]}, "messages", ""),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "logprobs"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "g"}}}, "tool_choice", "'g'"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "guided_regex": "a"}, None, "only one"),
        (CHAT, {"modalities": ["audio"]}, "modalities", "does not implement"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", "--trust-request-chat-template"),
    ],
)
def test_a_bad_request_gets_a_400_before_any_event(server, path, change, param, saying, stream):
    response = server.http.post(path, json=GOOD[path] | change | {"stream": stream})
    assert_error(response, 400, param, saying)
    server.wait_until_idle()


def test_fields_that_change_nothing_are_accepted(server):
    neutral = {"user": "me", "best_of": 1, "suffix": "", "seed": None, "our_trace_tag": 7}
    assert server.complete(extra=neutral).choices == server.complete().choices


@pytest.mark.parametrize(
    ("body", "saying"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "Hi"', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": NaN}', "not valid JSON"),
        (b"null", "not null"),
        (b"[]", "not an array"),
        (b'{"user":' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 20_000, "64 levels"),
    ],
    ids=range(7),
)
def test_a_body_that_is_no_request(server, body, saying):
    assert_error(server.http.post(COMPLETE, content=body), 400, saying=saying)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(server, encoding):
    body = json.dumps({"prompt": "café"}, ensure_ascii=False)
    reply = server.http.post("/tokenize", content=body.encode(encoding))
    assert reply.json() == server.http.post("/tokenize", content=body.encode()).json()


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("text", ["café".encode("cp1252"), "café".encode() + b"\xff"])
def test_a_body_that_is_not_unicode_is_refused(server, start, text):
    reply = server.http.post("/tokenize", content=start + b'{"prompt": "%b"}' % text)
    assert_error(reply, 400, saying="Send it as UTF-8")


def test_a_large_body_is_refused_before_it_is_sent(server):
    assert_error(answer_on(server.send(b"{", length=3 << 20)), 413, saying="2.00 MiB")


def test_a_large_body_of_unstated_length(server):
    assert_error(server.http.post(COMPLETE, content=(b" " * 65536 for _ in range(48))), 413)


@pytest.mark.parametrize(
    "change", [{"user": [{}] * 100_000}, {"n": 16384}, {"prompt": ["a"] * 5000}], ids=range(3)
)
def test_a_small_body_that_would_take_much_memory(server, change):
    response = server.http.post(COMPLETE, json=GOOD[COMPLETE] | change)
    assert_error(response, 413, saying="--max-queued-bytes")


@pytest.mark.parametrize(
    "end", [b', "seed": "x"}', b', "temprature": 1}', b', "seed": }', b', "model": "x"}']
)
def test_a_refused_body_is_freed_without_the_collector(server, end):
    body = b'{"prompt": "Hi", "user": "%b"%b' % (b"x" * (1 << 20), end)
    answer_on(server.send(body))
    gc.disable()
    tracemalloc.start()
    try:
        assert {answer_on(server.send(body)).status_code for _ in range(5)} <= {400, 404}
        server.wait_until_idle()
        assert tracemalloc.get_traced_memory()[0] < 2 << 20
    finally:
        tracemalloc.stop()
        gc.enable()


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.NotFoundError, match="Ask for 'tiny'"):
        server.chat(model="gpt-4")
    with pytest.raises(openai.BadRequestError, match="Whisper"):
        server.openai.audio.transcriptions.create(model="tiny", file=("a.wav", b"RIFF"))
    assert_error(server.http.get("/v1/nothing"), 404)
    assert_error(server.http.get(CHAT), 405)
    assert_error(server.http.post("/detokenize", json={"tokens": [10**6]}), 400, "tokens")


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode), ids=lambda mode: mode.value)
def test_generated_requests_never_cause_a_500(server, mode):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    posts = [each.ok() for each in schema.get_all_operations() if each.ok().path in ROUTES]
    assert {each.path for each in posts} == ROUTES.keys()
    for operation in posts:

        @settings(
            max_examples=15,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def check(case):
            if isinstance(case.body, dict):
                case.body.pop("model", None)  # A made-up one would end every request at its 404.
            response = case.call(base_url=server.url)
            assert response.status_code < 500, response.text

        check()
    server.wait_until_idle()
