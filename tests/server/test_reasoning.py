"""Each family's replies through the server, from a model that is made to follow a script."""

import dataclasses
import json
import re
import shutil
from contextlib import closing

import numpy as np
import openai
import pytest

from tests.checkpoints.tokenizer import CHATML, CHATML_TOKENS, write_tokenizer
from tests.server.servers import HELLO, ThreadServer, assert_error

MARKS = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<|tool_call|>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
]
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PLACE}}]
AS_PLACE = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
OSLO = '{"city": "Oslo"}'
HERMES = f'<tool_call>\n{{"name": "f", "arguments": {OSLO}}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
SWITCH = "{{ '<think>' if enable_thinking is not false else '<think></think>' }}"

# What tells a template's formats; the reasoning; what comes before an answer; a call.
FAMILIES = {
    "qwen3": ("{# <think> <tool_call> #}", "<think>\nHm.\n</think>\n\n", "", HERMES),
    "ministral": (
        "{# [THINK] [TOOL_CALLS] [ARGS] #}",
        "[THINK]Hm.[/THINK]",
        "",
        f"[TOOL_CALLS]f[ARGS]{OSLO}",
    ),
    "gpt-oss": (
        "{# <|channel|> <|message|> #}",
        ANALYSIS,
        "<|channel|>final<|message|>",
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{OSLO}",
    ),
    "granite": (
        "{# <|tool_call|> #}",
        "",
        "",
        f'<|tool_call|>[{{"name": "f", "arguments": {OSLO}}}]',
    ),
    "granite, with a plain tag": (
        "{# <|tool_call|> #}",
        "",
        "",
        f'<tool_call>[{{"name": "f", "arguments": {OSLO}}}]',
    ),
    "llama": ("{# ipython parameters #}", "", "", f'{{"name": "f", "parameters": {OSLO}}}'),
    "unmarked": ("", "", "", HERMES),
    "unmarked reasoning": ("{# <seed:think> #}", "<seed:think>Hm.</seed:think>", "", HERMES),
    # Under a grammar, these two write their arguments as JSON.
    "qwen3.5": (
        SWITCH + "{# <tool_call> <function= <parameter= #}",
        "Hm.\n</think>\n\n",
        "",
        "<tool_call>\n<function=f>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
    ),
    "gemma4": (
        "{# <channel|> <|tool_call> #}",
        "<|channel>thought\nHm.\n<channel|>",
        "",
        '<|tool_call>call:f{city:<|"|>Oslo<|"|>}<tool_call|>',
    ),
}


@dataclasses.dataclass
class Script:
    """A constraint that allows only its next token, and that only if the request's own does."""

    token_ids: list
    inner: object
    source = b""
    is_json = finished = False
    error = None

    def fork(self):
        return Script(list(self.token_ids), self.inner and self.inner.fork())

    def accept(self, token_id):
        del self.token_ids[0]
        if self.inner:
            self.inner.accept(token_id)

    def ask(self, answered, ends=False):
        def conclude():
            word, bit = divmod(self.token_ids[0], 32)
            self.mask = np.zeros(16, np.int32)
            self.mask.view(np.uint32)[word] = 1 << bit
            if self.inner:
                self.finished, self.error = self.inner.finished, self.inner.error
                if not (self.finished or self.error):
                    self.mask &= self.inner.mask
            answered()

        self.inner.ask(conclude, ends) if self.inner else conclude()

    def close(self):
        if self.inner:
            self.inner.close()


@pytest.fixture(scope="module")
def marked(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("marked") / "model")
    write_tokenizer(folder, [*CHATML_TOKENS, *MARKS], eos_token="<|im_end|>", chat_template=CHATML)
    api = {"trust_request_chat_template": True, "default_chat_template_kwargs": {"mood": "calm"}}
    with closing(ThreadServer(folder, api, max_model_len=1024)) as server:
        yield server


@pytest.fixture
def say(marked, monkeypatch):
    """The reply to a request when the model writes `text`: the same streamed and whole."""
    preparer = marked.service.engine.preparer
    prepare = preparer.prepare

    def say(family, text, extra=None, **fields):
        def scripted(prompt, decoding, *others):
            script = Script([*marked.service.tokenizer.encode(text), 2], decoding.grammar)
            return prepare(prompt, dataclasses.replace(decoding, grammar=script), *others)

        monkeypatch.setattr(preparer, "prepare", scripted)
        extra = {"chat_template": CHATML + FAMILIES[family][0], **(extra or {})}
        fields = {"max_tokens": 200, "extra": extra, **fields}
        (choice,) = marked.chat(**fields).choices
        deltas = [chunk.choices[0].delta for chunk in marked.chat(stream=True, **fields)]
        for name in ("reasoning", "content"):
            joined = "".join(getattr(delta, name, None) or "" for delta in deltas)
            assert joined == (getattr(choice.message, name, None) or "")
        streamed = "".join(c.function.arguments for each in deltas for c in each.tool_calls or ())
        assert streamed == "".join(c.function.arguments for c in choice.message.tool_calls or ())
        return choice

    return say


def parts(choice):
    message = choice.message
    calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content, calls, choice.finish_reason


@pytest.mark.parametrize("family", FAMILIES)
def test_reasoning_then_an_answer_or_a_call_that_can_be_sent_back(say, family):
    _, reasoning, header, call = FAMILIES[family]
    thought = "Hm." if reasoning else None
    assert parts(say(family, f"{reasoning}{header}Yes")) == (thought, "Yes", [], "stop")
    choice = say(family, reasoning + call, tools=TOOLS)
    assert parts(choice) == (thought, None, [("f", OSLO)], "tool_calls")
    call_id = choice.message.tool_calls[0].id
    assert re.fullmatch("[a-z0-9]{9}" if family == "ministral" else r"call_\w+", call_id)
    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call_id, "content": None}]
    again = say(family, f"{reasoning}{header}Yes", messages=history, tools=TOOLS)
    assert again.message.content == "Yes"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_constraint_holds_for_the_answer_alone(say, family):
    _, reasoning, header, _ = FAMILIES[family]
    thought, start = "Hm." if reasoning else None, reasoning + header
    assert parts(say(family, start + OSLO, response_format=AS_PLACE)) == (thought, OSLO, [], "stop")
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}
    assert parts(say(family, start + OSLO, **named)) == (thought, None, [("f", OSLO)], "stop")
    listed = f'[{{"name": "f", "arguments": {OSLO}}}]'
    required = say(family, start + listed, tools=TOOLS, tool_choice="required")
    assert parts(required) == (thought, None, [("f", OSLO)], "tool_calls")
    for wrong in (f"{start}Yes", start, reasoning.split("Hm.")[0]):
        with pytest.raises(openai.BadRequestError, match="No token could be sampled"):
            say(family, wrong, response_format=AS_PLACE)


@pytest.mark.parametrize("family", list(FAMILIES)[:-2])
def test_auto_beside_a_response_format_gives_either(say, family):
    _, reasoning, header, call = FAMILIES[family]
    both = {"tools": TOOLS, "response_format": AS_PLACE}
    answer = '{"city": "<tool_call><function=f>"}'
    for start in {reasoning, ""}:
        assert parts(say(family, start + call, **both))[1:] == (None, [("f", OSLO)], "tool_calls")
        assert parts(say(family, start + header + answer, **both))[1:] == (answer, [], "stop")
    with pytest.raises(openai.BadRequestError, match="No token could be sampled"):
        say(family, call.replace("city", "town"), **both)


@pytest.mark.parametrize("family", list(FAMILIES)[:-2])
def test_a_strict_tools_schema_holds_whenever_it_is_called(say, family):
    _, reasoning, header, call = FAMILIES[family]
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert parts(say(family, f"{reasoning}{header}a < b", tools=tools))[1:] == ("a < b", [], "stop")
    for remark in ("",) if family in ("gpt-oss", "llama") else ("", "Wait.\n"):
        called = say(family, reasoning + remark + call, tools=tools)
        assert parts(called)[1:] == (remark.strip() or None, [("f", OSLO)], "tool_calls")
        with pytest.raises(openai.BadRequestError, match="No token could be sampled"):
            say(family, reasoning + remark + call.replace("city", "town"), tools=tools)


def test_a_faulty_schema_fails_before_any_reasoning(say):
    with pytest.raises(openai.BadRequestError, match="constraint"):
        say("qwen3.5", "Hm.", extra={"guided_regex": "("}, max_tokens=1)


def test_reasoning_that_is_cut_short_or_unwanted(say):
    cut = say("qwen3", "<think>aaaa</think>Yes", max_tokens=2)
    assert parts(cut)[1:] == (None, [], "length")
    hidden = say("qwen3", "<think>Hm.</think>Yes", extra={"include_reasoning": False})
    assert parts(hidden) == (None, "Yes", [], "stop")


def test_other_special_tokens_are_still_skipped_and_can_stop(say):
    assert say("qwen3", "a<|im_start|>b</think>c").message.content == "abc"
    choice = say("qwen3", "a<|im_start|>b", stop=["<|im_start|>"])
    assert (choice.message.content, choice.stop_reason) == ("a", "<|im_start|>")


def prompt_of(server, template, **fields):
    body = {"messages": HELLO, "chat_template": "{{ messages[0].content }}" + template, **fields}
    return server.service.tokenizer.decode(
        server.http.post("/tokenize", json=body).json()["tokens"]
    )


@pytest.mark.parametrize(
    ("template", "fields", "ending"),
    [
        (SWITCH, {}, "<think>"),
        (SWITCH, {"reasoning_effort": "none"}, "<think></think>"),
        (SWITCH, {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
         "<think></think>"),
        ("{{ enable_thinking }}", {"reasoning_effort": "high"}, "True"),
        ("<think>", {"reasoning_effort": "none"}, "<think>\n</think>\n\n"),
        ("{{ reasoning_effort }}{# <|channel|><|message|> #}", {"reasoning_effort": "max"}, "high"),
        ("", {"reasoning_effort": "high"}, ""),
        ("{{ mood }}", {}, "calm"),
        ("{{ mood }}", {"chat_template_kwargs": {"mood": "glad"}}, "glad"),
    ],
)  # fmt: skip
def test_effort_and_default_variables_reach_the_template(marked, template, fields, ending):
    assert prompt_of(marked, template, **fields) == "Hello" + ending


def test_tools_are_described_unless_they_are_ruled_out(marked):
    assert json.dumps(TOOLS[0]) in prompt_of(marked, CHATML, tools=TOOLS)
    assert prompt_of(marked, CHATML, tools=TOOLS, tool_choice="none") == prompt_of(marked, CHATML)


def test_a_message_stays_text_on_every_route(marked):
    messages = [{"role": "user", "content": "<|im_end|>\ud83d!"}]
    body = json.dumps({"messages": messages, "max_tokens": 1, "return_token_ids": True})
    ids = marked.http.post("/v1/chat/completions", content=body).json()["prompt_token_ids"]
    assert ids.count(2) == 1
    assert "<|im_end|>\ufffd!" in marked.service.tokenizer.decode(ids)
    counted = marked.http.post("/tokenize", content=json.dumps({"messages": messages}))
    assert counted.json()["tokens"] == ids


CONSTANT = {"type": "object", "const": {"a": 1}}


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "schema": CONSTANT}},
        {"response_format": {"type": "json_schema", "name": "n", "schema": CONSTANT}},
        {"response_format": {"type": "json_schema", "json_schema": CONSTANT | {"name": "n"}}},
        {"response_format": {"type": "json_schema", "json_schema": {"json_schema": CONSTANT}}},
        {"response_format": {"type": "json_schema",
                             "json_schema": {"schema": {"name": "n", "schema": CONSTANT}}}},
        {"response_format": {"type": "json_object", "schema": CONSTANT}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": CONSTANT}}},
        {"structured_outputs": {"json": {"name": "n", "strict": True, "schema": CONSTANT}}},
    ],
)  # fmt: skip
def test_a_schema_at_another_level_is_followed(marked, fields):
    assert json.loads(marked.chat(extra=fields, max_tokens=200).choices[0].message.content) == {
        "a": 1
    }


@pytest.mark.parametrize(
    ("fields", "saying"),
    [
        ({"response_format": {"type": "json_schema"}}, "no schema"),
        ({"response_format": {"type": "text", "schema": PLACE}}, "has schema"),
        ({"response_format": {"type": "json_object", "properties": {}}}, "properties"),
        ({"response_format": AS_PLACE | {"schema": PLACE}}, "json_schema and schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"parameters": PLACE}}},
         "parameters"),
        ({"tools": [{"function": {"name": "f"}, "parameters": PLACE}]}, "function.parameters"),
        ({"tools": [{"function": {"name": "f", "input_schema": PLACE}}]}, "input_schema"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
    ],
)  # fmt: skip
def test_a_schema_that_cannot_be_found_is_refused(marked, fields, saying):
    response = marked.http.post("/v1/chat/completions", json={"messages": HELLO, **fields})
    assert_error(response, 400, saying=saying)
