"""The Messages API, through Anthropic's client."""

import json
from contextlib import closing
from typing import Literal

import anthropic
import pydantic
import pytest

from tests.media.samples import data_url, noise, saved
from tests.server.scripts import WEATHER, answering, call, named_events, prompts_of, saying
from tests.server.servers import HELLO, MODEL, ThreadServer

TOOLS = [{"name": "weather", "description": "The weather.", "input_schema": WEATHER}]
GREEDY = {"temperature": 0}


@pytest.fixture
def server(agent_server):
    return agent_server


@pytest.fixture(scope="module")
def client(agent_server):
    with agent_server.anthropic() as own:
        yield own


def create(client, messages=HELLO, extra=None, **fields):
    fields = {"model": MODEL, "max_tokens": 8, "extra_body": GREEDY | (extra or {})} | fields
    return client.messages.create(messages=messages, **fields)


def test_the_answer_and_the_counts_are_the_chats(server, client):
    chat = server.chat([{"role": "system", "content": "Be brief."}, *HELLO])
    message = create(client, system="Be brief.")
    anthropic.types.Message.model_validate(message.to_dict())
    assert (message.content[0].text, message.stop_reason) == (
        chat.choices[0].message.content,
        "max_tokens",
    )
    usage, counted = (
        message.usage,
        client.messages.count_tokens(model=MODEL, messages=HELLO, system="Be brief."),
    )
    assert usage.cache_read_input_tokens > 0 and usage.output_tokens == 8
    assert usage.input_tokens + usage.cache_read_input_tokens == chat.usage.prompt_tokens
    assert counted.input_tokens == chat.usage.prompt_tokens


def test_the_client_joins_a_stream_into_the_whole_message(client):
    text = f"Né 🙂\n{call('weather', city='Oslo')}\n{call('weather', city='Lima')}"
    fields = {"model": MODEL, "messages": HELLO, "tools": TOOLS, "extra_body": saying(text)}
    whole = client.messages.create(max_tokens=8000, **fields)
    with client.messages.stream(max_tokens=8000, **fields) as stream:
        assert "".join(stream.text_stream) == "Né 🙂"
        joined = stream.get_final_message()
    for message in (whole, joined):
        assert (message.stop_reason, message.content[0].text) == ("tool_use", "Né 🙂")
        assert [each.input for each in message.content[1:]] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert joined.usage.output_tokens == whole.usage.output_tokens


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_call_can_be_demanded(client, choice):
    fields = {"tools": TOOLS, "tool_choice": choice | {"disable_parallel_tool_use": True}}
    message = create(client, max_tokens=200, **fields)
    (block,) = message.content
    assert (message.stop_reason, block.name, set(block.input)) == ("tool_use", "weather", {"city"})
    cut = create(client, max_tokens=message.usage.output_tokens - 4, **fields)
    assert (cut.stop_reason, type(cut.content[0].input)) == ("max_tokens", dict)


def test_the_ways_to_stop(client):
    ended = create(client, extra=saying("one two"), max_tokens=50)
    assert (ended.stop_reason, ended.stop_sequence) == ("end_turn", None)
    stopped = create(client, extra=saying("one two"), max_tokens=50, stop_sequences=[" t"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " t")
    assert stopped.content[0].text == "one"


def test_the_client_parses_a_format(client):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    message = client.messages.parse(model=MODEL, messages=HELLO, max_tokens=99, output_format=Place)
    assert isinstance(message.parsed_output, Place)


def test_blocks_reach_the_template_in_order(server, client, caplog):
    answer = [
        {"type": "thinking", "thinking": "R", "signature": "s"},
        {"type": "text", "text": "A"},
        {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "é"}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": "O", "is_error": True},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "D"}},
    ]
    messages = [
        *HELLO,
        {"role": "assistant", "content": answer},
        {"role": "user", "content": results},
        {"role": "assistant", "content": "So"},
    ]
    system = [{"type": "text", "text": each} for each in ("x-anthropic-billing-header: 1", "S")]
    with prompts_of(server) as prompts:
        hosted = [{"type": "web_search_20250305", "name": "web_search"}]
        create(client, messages, system=system, tools=hosted)
    assert prompts == [
        'system:S|user:Hello|assistant:(R)A1=f{"a": "é"}|tool:The call failed.\nO<-1|user:D|'
        "assistant:So"
    ]
    assert "'web_search_20250305'" in caplog.text


def test_a_system_message_in_each_turn_keeps_the_cached_prefix(server, client):
    messages, length = [], 0
    for turn in range(3):
        messages += [{"role": "user", "content": "Go on. " * 5}]
        messages += [{"role": "system", "content": f"This is turn {turn}."}]
        with answering(server, "Yes"), prompts_of(server) as prompts:
            message = create(client, messages, system="Be brief.")
        assert prompts[0].endswith(f"turn {turn}.|assistant:")
        assert message.usage.cache_read_input_tokens > length - 16
        length = message.usage.input_tokens + message.usage.cache_read_input_tokens
        messages.append({"role": "assistant", "content": message.content})


def test_errors_have_anthropics_shape(client):
    for kind, attempt in {
        "authentication_error": lambda: create(client.with_options(api_key="wrong")),
        "not_found_error": lambda: create(client, model="other"),
        "invalid_request_error": lambda: create(client, max_tokens=0, stream=True),
    }.items():
        with pytest.raises(anthropic.APIStatusError) as caught:
            attempt()
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


def test_a_late_failure_is_an_error_event(server):
    (x,) = server.http.post("/tokenize", json={"prompt": "X"}).json()["tokens"]
    body = {"messages": HELLO, "max_tokens": 9, "stream": True, "allowed_token_ids": [x]}
    events = named_events(server.http.post("/v1/messages", json=body | saying("XY")).text)
    assert [each["type"] for each in (events[0], events[-1])] == ["message_start", "error"]
    assert "No token could be sampled" in json.dumps(events[-1])


def test_an_image_gives_one_answer_in_all_three_protocols(tiny):
    url = data_url(saved(noise(0)))
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}

    def asking(part):
        return [{"role": "user", "content": [part]}]

    with closing(ThreadServer(tiny("qwen2_5_vl"))) as own, own.anthropic() as client:
        chat = own.chat(asking({"type": "image_url", "image_url": {"url": url}}))
        message = create(client, asking({"type": "image", "source": source}))
        response = own.openai.responses.create(
            model=MODEL,
            input=asking({"type": "input_image", "image_url": url}),
            max_output_tokens=8,
            **GREEDY,
        )
    assert chat.choices[0].message.content == message.content[0].text == response.output_text
    assert response.usage.input_tokens == chat.usage.prompt_tokens
