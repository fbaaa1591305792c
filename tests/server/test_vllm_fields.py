"""vLLM's own request fields, routes and flags."""

from contextlib import closing

import pytest

from snugllm import __version__
from tests.server.scripts import TEMPLATE, WEATHER, prompts_of
from tests.server.servers import HELLO, MODEL, ThreadServer, assert_error, events_of, wait_until

CHAT = "/v1/chat/completions"
SHORT = {"messages": HELLO, "max_tokens": 4, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def flagged(tiny):
    api = {
        "reasoning_parser": "deepseek_r1",
        "response_role": "bot",
        "return_tokens_as_token_ids": True,
        "exclude_tools_when_tool_choice_none": True,
        "enable_force_include_usage": True,
        "sse_keep_alive_interval": 0.05,
        "fingerprint_mode": "custom",
        "fingerprint_value": "mine",
    }
    http = {"dev_mode": True, "api_key": ("secret", "other")}
    with closing(ThreadServer(tiny("llama"), api, http, chat_template=TEMPLATE)) as own:
        own.http.headers["authorization"] = "Bearer secret"
        yield own


def test_what_openai_and_vllm_send_as_null_is_there(server):
    reply = server.http.post(CHAT, json=SHORT).json()
    (choice,) = reply["choices"]
    assert reply["system_fingerprint"].startswith(f"snugllm-{__version__}-")
    for holder, names in (
        (reply, "service_tier prompt_logprobs prompt_token_ids"),
        (choice, "logprobs stop_reason token_ids"),
        (choice["message"], "refusal annotations audio function_call reasoning"),
    ):
        assert {holder[name] for name in names.split()} == {None}
    (choice,) = server.http.post("/v1/completions", json={"prompt": "a"}).json()["choices"]
    assert choice["prompt_logprobs"] is choice["token_ids"] is None


def test_a_stream_tells_of_its_prompt_once_at_the_top(server):
    asked = SHORT | {"return_token_ids": True, "return_prompt_text": True}
    whole = server.http.post(CHAT, json=asked).json()
    first, *rest = events_of(server.http.post(CHAT, json=asked | {"stream": True}).text)
    assert "Hello" in whole["prompt_text"] == first["prompt_text"]
    assert whole["prompt_token_ids"] == first["prompt_token_ids"]
    assert not any("prompt_token_ids" in each for each in rest)


def test_the_actual_token_leads_its_top_logprobs(server):
    logprobs = server.complete(echo=True, logprobs=2, max_tokens=0).choices[0].logprobs
    assert [next(iter(each)) for each in logprobs.top_logprobs[1:]] == logprobs.tokens[1:]


def test_beams_are_choices_and_one_beam_is_the_greedy_answer(server):
    beams = {"use_beam_search": True, "ignore_eos": True}
    greedy = server.complete(logprobs=1, extra={"ignore_eos": True}).choices[0]
    beam = server.complete(logprobs=1, extra=beams).choices[0]
    assert (beam.text, beam.logprobs) == (greedy.text, greedy.logprobs)
    choices = server.chat(n=3, logprobs=True, extra=beams).choices
    totals = [sum(each.logprob for each in choice.logprobs.content) for choice in choices]
    assert sorted(set(totals), reverse=True) == totals
    for bad in ({"use_beam_search": True, "stop": "a"}, {"length_penalty": 2}):
        assert_error(server.http.post(CHAT, json=SHORT | bad), 400, saying=list(bad)[-1])
    server.wait_until_idle()


def test_relayed_routes_answer_as_their_own_would(server):
    other = [{"role": "user", "content": "Bye"}]
    alone = [server.http.post(CHAT, json=SHORT | {"messages": m}).json() for m in (HELLO, other)]
    batch = server.http.post(f"{CHAT}/batch", json=SHORT | {"messages": [HELLO, other]}).json()
    assert [each["message"] for each in batch["choices"]] == [
        each["choices"][0]["message"] for each in alone
    ]
    assert batch["usage"]["completion_tokens"] == 8
    assert server.http.post("/invocations", json=SHORT).json()["choices"] == alone[0]["choices"]
    assert_error(server.http.post("/invocations", json={"text": "a"}), 400, saying="messages")
    assert_error(server.http.post(f"{CHAT}/batch", json=SHORT | {"messages": [HELLO, [1]]}), 400)
    server.wait_until_idle()


def test_a_loop_and_a_cut_prompt(server):
    looping = {
        "allowed_token_ids": [50],
        "repetition_detection": {"max_pattern_size": 1, "min_count": 3},
    }
    cut = {"truncate_prompt_tokens": 2, "truncation_side": "right", "return_token_ids": True}
    (choice,) = server.complete([5, 6, 7], extra=looping | cut).choices
    assert (choice.finish_reason, choice.prompt_token_ids) == ("repetition", [5, 6])
    response = server.openai.responses.create(model=MODEL, input="a", extra_body=looping)
    assert response.status == "incomplete"


def test_the_flags_that_shape_a_reply(flagged):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
    listed = {"logprobs": True, "logprob_token_ids": [7, 90], "allowed_token_ids": [50]}
    with prompts_of(flagged) as prompts:
        reply = flagged.chat(tools=tools, tool_choice="none", extra=listed)
    (choice,) = reply.choices
    assert (choice.message.role, reply.system_fingerprint) == ("bot", "mine")
    assert "weather" not in prompts[0]
    top = {each.token for each in choice.logprobs.content[0].top_logprobs}
    assert top == {"token_id:7", "token_id:50", "token_id:90"}
    counts = [chunk.usage.completion_tokens for chunk in flagged.chat(stream=True)]
    assert (counts[0], counts[-1]) == (0, 8)


def test_a_budget_ends_the_reasoning_in_each_protocol(flagged):
    free = flagged.chat(max_tokens=2).choices[0].message.reasoning
    choose = {"thinking_token_budget": 2, "structured_outputs": {"choice": ["Yes"]}}
    message = flagged.chat(max_tokens=40, extra=choose).choices[0].message
    assert (message.reasoning, message.content) == (free, "Yes")
    with flagged.anthropic() as client:
        thinking = {"type": "enabled", "budget_tokens": 2}
        asked = {"model": MODEL, "messages": HELLO, "extra_body": {"temperature": 0}}
        thought, text = client.messages.create(max_tokens=30, thinking=thinking, **asked).content
    assert (thought.thinking, text.type) == (free, "text")


def test_a_stream_that_waits_for_a_pause_to_end_is_kept_alive(flagged):
    flagged.http.post("/pause")
    assert flagged.http.get("/is_paused").json() == {"is_paused": True}
    with flagged.http.stream("POST", CHAT, json=SHORT | {"stream": True}) as answer:
        lines = answer.iter_lines()
        assert next(lines) == ": keep-alive"
        flagged.http.post("/resume")
        assert "data: [DONE]" in list(lines)


def test_a_background_response_can_be_polled_cancelled_or_deleted(flagged):
    responses = flagged.openai.responses
    asked = {"model": MODEL, "input": "Hi", "max_output_tokens": 4, "temperature": 0}
    flagged.http.post("/pause")
    kept, cancelled, deleted = (responses.create(background=True, **asked) for _ in range(3))
    assert responses.retrieve(kept.id).status == kept.status == "queued"
    stranger = {"authorization": "Bearer other"}
    assert_error(flagged.http.post(f"/v1/responses/{kept.id}/cancel", headers=stranger), 404)
    assert responses.cancel(cancelled.id).status == "cancelled"
    responses.delete(deleted.id)
    flagged.http.post("/resume")
    wait_until(lambda: responses.retrieve(kept.id).status != "queued")
    assert (
        responses.retrieve(kept.id).output[0].content == responses.create(**asked).output[0].content
    )
    assert_error(flagged.http.post(f"/v1/responses/{kept.id}/cancel"), 400)
    assert_error(flagged.http.get(f"/v1/responses/{deleted.id}"), 404)
    flagged.wait_until_idle()


@pytest.mark.parametrize("is_special", [False, True])
def test_a_structural_tags_trigger_leads_into_its_structure(server, is_special):
    tokenizer = server.service.tokenizer
    other = max(tokenizer.special_ids - set(server.service.engine.preparer.eos_token_ids))
    trigger = tokenizer.id_to_token(other) if is_special else "<"
    structure = {"begin": f"{trigger}f=", "schema": {"const": 7}, "end": ";"}
    form = {"type": "structural_tag", "structures": [structure], "triggers": [trigger]}
    asked = {"response_format": form, "skip_special_tokens": False, "max_tokens": 12}
    eager = {"logit_bias": {tokenizer.token_to_id(trigger): 100}}
    assert (
        server.complete(extra=asked | eager).choices[0].text.startswith(f"{trigger}f=7;{trigger}")
    )
    for bad in ({"triggers": ["x"]}, {"structures": None}, {"triggers": [trigger, ""]}):
        body = SHORT | {"response_format": form | bad}
        assert_error(server.http.post(CHAT, json=body), 400, saying="A structural tag is")
