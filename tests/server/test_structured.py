"""Constrained output from a model with random weights, which only a working mask can explain."""

import json
import re
from contextlib import closing
from typing import Literal

import openai
import pydantic
import pytest

from snugllm import LLM, SamplingParams, StructuredOutputsParams
from tests.server.servers import HELLO, MODEL, ThreadServer

SAMPLED = {"temperature": 1, "seed": 0, "n": 4, "max_tokens": 400}


class Place(pydantic.BaseModel, extra="forbid"):
    unit: Literal["°C", "°F"]
    inland: bool


class Weather(pydantic.BaseModel, extra="forbid"):
    code: str = pydantic.Field(pattern="^[A-Z]{3}$")
    degrees: int = pydantic.Field(ge=-5, le=40)
    place: Place


def tool(name, model=None):
    function = {"name": name} | ({"parameters": model.model_json_schema()} if model else {})
    return {"type": "function", "function": function}


TOOLS = [tool("weather", Weather), tool("place", Place), tool("now")]


@pytest.fixture(scope="module")
def server(tiny):
    """The tools' descriptions take a token a character."""
    with closing(ThreadServer(tiny("llama"), max_model_len=2048)) as roomy:
        yield roomy


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


def both_ways(server, **fields):
    """The choices of a whole reply, checked against those that the client joins from a stream."""
    whole = server.chat(**fields).choices
    joined = [{"content": "", "calls": {}, "reason": None} for _ in whole]
    for chunk in server.chat(stream=True, **fields):
        (choice,) = chunk.choices
        own = joined[choice.index]
        own["content"] += choice.delta.content or ""
        own["reason"] = choice.finish_reason
        for call in choice.delta.tool_calls or ():
            assert (call.id is None) == (call.index in own["calls"])
            name, arguments = own["calls"].get(call.index, (call.function.name, ""))
            own["calls"][call.index] = (name, arguments + call.function.arguments)
    assert [(c["content"], list(c["calls"].values()), c["reason"]) for c in joined] == [
        (c.message.content or "", calls_of(c.message), c.finish_reason) for c in whole
    ]
    return whole


def test_the_client_parses_a_schema_into_its_model(server):
    reply = server.openai.chat.completions.parse(
        model=MODEL, messages=HELLO, response_format=Weather, **SAMPLED
    )
    assert all(isinstance(each.message.parsed, Weather) for each in reply.choices)
    assert len({each.message.content for each in reply.choices}) > 1


def test_json_object(server):
    closers = server.http.post("/tokenize", json={"prompt": '"}'}).json()["tokens"]
    bias = dict.fromkeys(closers, 6)
    reply = server.chat(response_format={"type": "json_object"}, logit_bias=bias, **SAMPLED)
    assert all(isinstance(json.loads(each.message.content), dict) for each in reply.choices)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[a-c]{3}-[0-9]{2}"}}, r"[a-c]{3}-[0-9]{2}"),
        ({"structured_outputs": {"choice": ["a|b", 'ja "🙂"\n']}}, 'a\\|b|ja "🙂"\n'),
        ({"structured_outputs": {"grammar": 'root ::= "x" ("y" | "z")'}}, "x[yz]"),
        ({"structured_outputs": {"choice": ["<|im_end|>"]}}, re.escape("<|im_end|>")),
        ({"guided_choice": ["yes", "no"], "ignore_eos": True}, "yes|no"),
        (
            {"structured_outputs": {"json": {"const": {"a": [1]}}, "disable_any_whitespace": True}},
            re.escape('{"a":[1]}'),
        ),
    ],
)
def test_constraints(server, extra, pattern):
    for choice in server.complete(extra=extra, **SAMPLED).choices:
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"


def test_a_model_that_loves_blanks_still_finishes_its_json(server):
    (space,) = server.http.post("/tokenize", json={"prompt": " "}).json()["tokens"]
    extra = {"structured_outputs": {"json": Place.model_json_schema()}}
    reply = server.complete(extra=extra, logit_bias={space: 100}, max_tokens=480)
    Place.model_validate_json(reply.choices[0].text)


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "("},
        {"choice": []},
        {"json": "{"},
        {"json": "[]"},
        {"json": {"type": "number", "minimum": 2, "maximum": 1}},
        {"json": {"$ref": "#/nowhere"}},
        {"grammar": "start: missing"},
        {"regex": "a", "choice": ["a"]},
        {},
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused(server, constraint):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(stream=True, extra={"structured_outputs": constraint})
    assert caught.value.param == "structured_outputs"


def test_offline_constraints_leave_their_neighbours_alone(tiny):
    free = SamplingParams(temperature=0)
    schema = StructuredOutputsParams(json=Weather.model_json_schema())
    with LLM(tiny("llama"), max_model_len=512, num_threads=1, device="cpu") as llm:
        (alone,) = llm.generate("Hi", free, use_tqdm=False)
        both = [SamplingParams(structured_outputs=schema, **SAMPLED), free]
        constrained, beside = llm.generate(["Hi", "Hi"], both, use_tqdm=False)
    assert beside.outputs == alone.outputs
    for each in constrained.outputs:
        Weather.model_validate_json(each.text)


def test_a_tokenizer_that_adds_a_leading_space_still_spells_the_constraint(tiny):
    choice = StructuredOutputsParams(choice=['the"cat 🙂'])
    with LLM(tiny("internvl"), max_model_len=512, num_threads=1, language_model_only=True) as llm:
        (output,) = llm.generate("Hi", SamplingParams(structured_outputs=choice), use_tqdm=False)
    assert output.outputs[0].text == 'the"cat 🙂'


def test_a_named_tool(server):
    named = {"type": "function", "function": {"name": "weather"}}
    for choice in both_ways(server, tools=TOOLS, tool_choice=named, **SAMPLED):
        ((name, arguments),) = calls_of(choice.message)
        assert (name, choice.message.content, choice.finish_reason) == ("weather", None, "stop")
        Weather.model_validate_json(arguments)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_required_tool(server, parallel):
    fields = SAMPLED | {"n": 8, "parallel_tool_calls": parallel}
    choices = both_ways(server, tools=TOOLS[1:], tool_choice="required", **fields)
    finished = [calls_of(each.message) for each in choices if each.finish_reason == "tool_calls"]
    assert (max(map(len, finished)) > 1) == parallel
    for name, arguments in (call for calls in finished for call in calls):
        if name == "now":
            assert json.loads(arguments) == {}
        else:
            {"weather": Weather, "place": Place}[name].model_validate_json(arguments)


CALL = '<tool_call>\n{"name": "place", "arguments": {"unit": "°C"}}\n</tool_call>'


def saying(text):
    return {"tools": TOOLS, "max_tokens": 300, "extra": {"guided_choice": [text]}}


def test_auto_finds_calls_and_their_results_can_be_sent_back(server):
    (choice,) = both_ways(server, **saying(f"Let me see.\n{CALL}\n{CALL}"))
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert calls_of(choice.message) == [("place", '{"unit": "°C"}')] * 2
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "inland"}
        for call in choice.message.tool_calls
    ]
    assert server.chat([*HELLO, choice.message, *results], tools=TOOLS).usage.completion_tokens


def test_tool_choice_none_leaves_the_text_alone(server):
    (choice,) = both_ways(server, tool_choice="none", **saying(CALL))
    assert (choice.message.content, choice.message.tool_calls) == (CALL, None)


@pytest.mark.parametrize("missing", [1, 18, 50])
def test_a_call_cut_short_ends_with_length(server, missing):
    needed = server.chat(**saying(CALL)).usage.completion_tokens
    (choice,) = both_ways(server, **saying(CALL) | {"max_tokens": max(needed - missing, 1)})
    assert choice.finish_reason == "length"


@pytest.mark.parametrize("how", ["required", {"type": "function", "function": {"name": "place"}}])
def test_a_forced_call_cut_short_ends_with_length(server, how):
    (choice,) = both_ways(server, tools=TOOLS[:2], tool_choice=how, max_tokens=5)
    assert choice.finish_reason == "length"
