"""The Responses API, through OpenAI's client and held to its models."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.scripts import WEATHER, answering, call, named_events, prompts_of, saying
from tests.server.servers import MODEL, assert_error

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": True}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def server(agent_server):
    return agent_server


def post(server, **fields):
    return server.http.post("/v1/responses", json={"temperature": 0, "input": "Hi"} | fields)


def create(server, input="Hi", **fields):
    fields = {"model": MODEL, "temperature": 0, "max_output_tokens": 8} | fields
    return server.openai.responses.create(input=input, **fields)


def without_ids(items):
    return [{k: v for k, v in each.items() if k not in ("id", "call_id")} for each in items]


def test_the_answer_is_the_chats(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    chat, response = server.chat(messages), create(server, instructions="Be brief.")
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        chat.usage.prompt_tokens,
        8,
    )
    count = server.openai.responses.input_tokens.count(input="Hi", instructions="Be brief.")
    assert count.input_tokens == chat.usage.prompt_tokens


@pytest.mark.parametrize("limit", [None, 30])
def test_a_stream_builds_the_whole_response(server, limit):
    text = f"Né 🙂\n{call('weather', city='Oslo')}\n{call('weather', city='Lima')}"
    fields = {"tools": TOOLS, "max_output_tokens": limit, **saying(text)}
    whole = post(server, **fields).json()
    Response.model_validate(whole, strict=False)
    events = named_events(post(server, stream=True, **fields).text)
    assert [EVENT.validate_python(each).sequence_number for each in events] == [*range(len(events))]
    assert [each["type"] for each in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] == ("response.incomplete" if limit else "response.completed")
    output = events[-1]["response"]["output"]
    assert without_ids(output) == without_ids(whole["output"])
    assert output == [e["item"] for e in events if e["type"] == "response.output_item.done"]
    for item in output:
        joined = "".join(e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"])
        assert joined == (item["content"][0]["text"] if "content" in item else item["arguments"])
    assert output[-1]["status"] == ("incomplete" if limit else "completed")
    if not limit:
        assert [json.loads(each["arguments"])["city"] for each in output[1:]] == ["Oslo", "Lima"]


def test_the_clients_helpers_parse_a_stream_and_a_format(server):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    with server.openai.responses.stream(model=MODEL, input="Hi", text_format=Place) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Place)


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": TOOLS},
    ],
)
def test_a_call_can_be_demanded(server, choice):
    other = [] if choice == "required" else [{"type": "function", "name": "now"}]
    fields = {"tool_choice": choice, "parallel_tool_calls": False, "max_output_tokens": 200}
    (item,) = create(server, tools=TOOLS + other, **fields).output
    assert (item.name, set(json.loads(item.arguments))) == ("weather", {"city"})


def test_items_reach_the_template_in_order(server):
    items = [
        {"role": "developer", "content": "D"},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "U"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "R"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "A", "annotations": []}]},
        *({"type": "function_call", "call_id": c, "name": "f", "arguments": "{}"} for c in "12"),
        *({"type": "function_call_output", "call_id": c, "output": f"O{c}"} for c in "12"),
        {"role": "system", "content": "S"},
    ]
    with prompts_of(server) as prompts:
        create(server, items, instructions="I")
    assert prompts == [
        "system:I\nD|user:U|assistant:(R)A1=f{}2=f{}|tool:O1<-1|tool:O2<-2|user:S|assistant:"
    ]


def test_three_ways_to_go_on_give_one_prompt(server):
    with answering(server, f"Wait.{call('weather', city='Oslo')}"):
        first = create(server, tools=TOOLS, instructions="Once", max_output_tokens=None)
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Rain"}
    opening = {"role": "user", "content": "Hi"}
    with prompts_of(server) as prompts:
        second = create(server, [result], previous_response_id=first.id)
        create(server, [opening, *first.output, result])
        create(server, [opening, *({"id": each.id} for each in first.output), result])
        server.openai.responses.delete(first.id)
        create(server, "And?", previous_response_id=second.id)
    assert prompts[0] == prompts[1] == prompts[2]
    assert "Rain" in prompts[0] and "Once" not in prompts[0]
    assert prompts[3].startswith(prompts[0])
    assert_error(server.http.get(f"/v1/responses/{first.id}"), 404)


def test_a_response_is_kept_for_its_own_key_and_only_if_asked(server):
    kept, private = create(server), create(server, store=False)
    assert server.openai.responses.retrieve(kept.id) == kept
    other = server.openai.with_options(api_key="other").responses
    for attempt in (
        lambda: other.retrieve(kept.id),
        lambda: other.delete(kept.id),
        lambda: other.create(model=MODEL, input="Hi", previous_response_id=kept.id),
        lambda: other.create(model=MODEL, input=[{"id": kept.output[0].id}]),
        lambda: create(server, previous_response_id=private.id),
    ):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            attempt()
    assert server.openai.responses.retrieve(kept.id) == kept


def test_the_store_keeps_to_its_pool_and_drops_the_least_recently_used(server):
    used, first = create(server), create(server)
    for _ in range(12):
        create(server, metadata={"padding": "x" * 60_000}, max_output_tokens=1)
        server.openai.responses.retrieve(used.id)
    assert_error(server.http.get(f"/v1/responses/{first.id}"), 404, saying="512 KiB")
    pool = server.service.engine.ledger.usage()["responses"]
    assert 400_000 < pool.used_bytes == server.usage()["responses_bytes"]
    assert pool.peak_bytes <= pool.capacity_bytes
    assert not server.service.responses.put("large", bytes(pool.capacity_bytes))
    assert server.openai.responses.retrieve(used.id) == used
    server.wait_until_idle()


def test_hosted_tools_are_named_and_skipped_and_namespaces_served(server, caplog):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "sky", "tools": TOOLS}]
    with answering(server, call("sky__weather", city="Oslo")), prompts_of(server) as prompts:
        response = post(server, tools=tools).json()
    assert "'web_search'" in caplog.text
    assert prompts[0].startswith("[<tool_call> sky__weather]user")
    (item,) = response["output"]
    assert (item["namespace"], item["name"], response["tools"]) == ("sky", "weather", tools[1:])


def test_logprobs_are_the_chats(server):
    options = {"logprobs": True, "top_logprobs": 2, "extra": saying("é 🙂!"), "max_tokens": 50}
    chat = server.chat([{"role": "user", "content": "Hi"}], **options).choices[0].logprobs.content
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, **saying("é 🙂!")}
    (item,) = post(server, **fields).json()["output"]
    assert item["content"][0]["logprobs"] == [each.model_dump() for each in chat]


def test_only_truncation_drops_turns_and_it_keeps_the_system_message(server):
    turns = [
        {"role": role, "content": f"{index}" * 40}
        for index in range(9)
        for role in ("user", "assistant")
    ]
    items = [{"role": "system", "content": "S"}, *turns, {"role": "user", "content": "Last"}]
    assert_error(post(server, input=items, stream=True), 400, saying="maximum context length")
    with prompts_of(server) as prompts:
        create(server, items, truncation="auto")
    assert prompts[0].startswith("system:S|user:5") and prompts[0].endswith("Last|assistant:")


@pytest.mark.parametrize(
    ("fields", "saying"),
    [
        ({"input": []}, "empty"),
        ({"input": [{"type": "computer_call"}]}, "must be message, function_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [7]}, "must be message"),
        ({"background": True, "store": False}, "background"),
        ({"conversation": "c"}, "previous_response_id"),
        ({"prompt": {"id": "p"}}, "does not implement prompt"),
        ({"instruction": "x"}, "Did you mean 'instructions'"),
        ({"n": 2}, "/v1/chat/completions"),
        ({"temperature": "hot"}, "temperature"),
        ({"text": {"format": {"type": "json_schema", "name": "n"}}}, "'schema'"),
        ({"tools": [{"type": "function"}]}, "name"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(server, fields, saying):
    assert_error(post(server, **fields), 400, saying=saying)


def test_a_late_failure_ends_the_stream_as_a_failed_response(server):
    (x,) = server.http.post("/tokenize", json={"prompt": "X"}).json()["tokens"]
    events = named_events(post(server, stream=True, allowed_token_ids=[x], **saying("XY")).text)
    failed = EVENT.validate_python(events[-1])
    assert (failed.type, failed.sequence_number) == ("response.failed", len(events) - 1)
    assert "No token could be sampled" in failed.response.error.message
    server.wait_until_idle()
