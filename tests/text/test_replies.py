import json
import random
import re
import sys

import pytest

from snugllm.text.replies import call_formats, reasoning
from snugllm.text.replies.call_formats import (
    CALL_FORMATS,
    GEMMA,
    GRANITE,
    HARMONY,
    HERMES,
    LFM,
    LLAMA,
    MISTRAL,
    MISTRAL_LIST,
    PHI,
    PYTHON,
    QWEN_XML,
    call_format,
)
from snugllm.text.replies.reader import ReplyReader, ReplyShape
from snugllm.text.replies.reasoning import THINK, Start, reasoning_format

F = '{"name": "f", "arguments": {"a": "}\\"</tool_call>", "b": [{}]}}'
CALL_F = ("f", '{"a": "}\\"</tool_call>", "b": [{}]}')
G = '{"name": "g", "parameters": {}}'
CALL_G = ("g", "{}")
Q = '<|"|>'
TYPED = {
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"$ref": "#/$defs/Code"},
        "items": {"type": "array"},
    },
    "$defs": {"Code": {"enum": ["1", "2"]}},
}
TOOLS = {"f": TYPED, "g": {}}


def read(pieces, **shape):
    reader, texts, calls = ReplyReader(ReplyShape(tools=TOOLS, **shape)), ["", ""], {}
    for position, piece in enumerate(pieces, 1):
        delta = reader.feed(piece, final=position == len(pieces))
        texts = [texts[0] + delta.get("reasoning", ""), texts[1] + delta.get("content", "")]
        for call in delta.get("tool_calls", ()):
            assert ("id" in call) == (call["index"] not in calls)
            name, arguments = calls.get(call["index"], (call["function"].get("name"), ""))
            calls[call["index"]] = (name, arguments + call["function"]["arguments"])
    return *texts, list(calls.values())


def read_every_way(text, **shape):
    whole, rng = read([text], **shape), random.Random(0)
    assert read([*text, ""], **shape) == whole
    for _ in range(10):
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=4)), len(text)]
        assert read([text[cuts[i] : cuts[i + 1]] for i in range(5)], **shape) == whole
    return whole


def xml(**values):
    inside = "".join(f"<parameter={key}>\n{each}\n</parameter>\n" for key, each in values.items())
    return f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"


def f_with(**arguments):
    return ("f", json.dumps(arguments, ensure_ascii=False))


CALLS = [
    (HERMES, "a < b <tool \n", None, []),
    (HERMES, "Write <tool_call> and </tool_call>.", None, []),
    (HERMES, "<tool_call>{broken}</tool_call>", None, []),
    (HERMES, '<tool_call>{"name": "f', None, []),
    (HERMES, f"<<tool_call>{F}</tool_call>\n", "<", [CALL_F]),
    (HERMES, f"So\n<tool_call>\n{F}\n</tool_call> done", "So done", [CALL_F]),
    (HERMES, f"<tool_call>{F}</tool_call>\n<tool_call>{G}", "", [CALL_F, CALL_G]),
    (HERMES, f"<tool_call>[{F}, {G}]</tool_call>", "", [CALL_F, CALL_G]),
    (HERMES, f"<tool_call>{F[:-1]}\n</tool_call>", "", [CALL_F]),
    (HERMES, '<tool_call>{"arguments": {"é": 1}, "name": "f"}', "", [("f", '{"é": 1}')]),
    (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [f_with(a=1)]),
    (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", [CALL_G]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1', "", [("f", '{"a": 1')]),
    (LLAMA, f"{G}; {F}", "", [CALL_G, CALL_F]),
    (LLAMA, f"{G}\n{F}", "", [CALL_G, CALL_F]),
    (LLAMA, f"<|python_tag|>{G}\n", "", [CALL_G]),
    (LLAMA, f"[{F}, {G}]", "", [CALL_F, CALL_G]),
    (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', "", [CALL_G]),
    (LLAMA, '{"name": "Ada", "parameters": {"age": 36}}', None, []),
    (LLAMA, '[{"name": "f"}, 2]', None, []),
    (LLAMA, f"Call it as {G}", None, []),
    (LLAMA, " \n", None, []),
    (GRANITE, f"<|tool_call|>[{F},\n {G}]", "", [CALL_F, CALL_G]),
    (GRANITE, f"<tool_call>[{G}]", "", [CALL_G]),
    (PHI, f"functools[{G}]", "", [CALL_G]),
    (PHI, "Import functools [sic].", None, []),
    (MISTRAL, 'Hm.[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}', "Hm.", [f_with(a=1), CALL_G]),
    (MISTRAL, "[TOOL_CALLS]g[CALL_ID]abcDEF123[ARGS]{}", "", [CALL_G]),
    (MISTRAL, f'[TOOL_CALLS] [{F[:-1]}, "id": "abcDEF123"}}]', "", [CALL_F]),
    (QWEN_XML, f"Well.\n\n{xml()}\n{xml(count=3)}", "Well.", [f_with(), f_with(count=3)]),
    (QWEN_XML, xml(text='12\n "é" <b>\n'), "", [f_with(text='12\n "é" <b>\n')]),
    (QWEN_XML, xml(text="", flag="True", code=1), "", [f_with(text="", flag=True, code="1")]),
    (QWEN_XML, xml(maybe="None", items="[1]"), "", [f_with(maybe=None, items=[1])]),
    (QWEN_XML, xml(maybe=7, count="NaN"), "", [f_with(maybe="7", count="NaN")]),
    (QWEN_XML, "<function=g>\n</function>\n</tool_call>", "", [CALL_G]),
    (QWEN_XML, "Write <function=name> there.", None, []),
    (QWEN_XML, xml(text="Paris")[:-40], "", [("f", '{"text": "Par')]),
    (
        GEMMA,
        f'<|tool_call>call:f{{a:{Q}x"\\n,}}{Q},b:[1,-2.5,true,{{c:null}}]}}<tool_call|>',
        "",
        [f_with(a='x"\\n,}', b=[1, -2.5, True, {"c": None}])],
    ),
    (GEMMA, "<|tool_call>call:g{}<tool_call|>" * 2, "", [CALL_G] * 2),
    (GEMMA, f"<|tool_call>call:f{{a:{Q}Pa", "", [("f", '{"a": "Pa')]),
    (
        LFM,
        "<|tool_call_start|>[f(from='it's', b={\"c\": (None, .5)}), g()]<|tool_call_end|>Wait",
        "Wait",
        [f_with(**{"from": "it's", "b": {"c": [None, 0.5]}}), CALL_G],
    ),
    (LFM, "<|tool_call_start|>[f(a='\\x41\\n\\d)', b='')]", "", [f_with(a="A\n\\d)", b="")]),
    (PYTHON, '[f(a="""x"y""")]', "", [f_with(a='x"y')]),
    (PYTHON, "[print(a=1)]", None, []),
]


@pytest.mark.parametrize(("form", "text", "content", "calls"), CALLS)
def test_calls(form, text, content, calls):
    assert read_every_way(text, calls=form) == ("", text if content is None else content, calls)


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
REASONED = [
    (THINK, "<think>\nHm.\n\nSo.\n</think>\n\n  Yes", ("Hm.\n\nSo.", "  Yes")),
    (THINK, "\n<think>\n\n</think>\n\nYes", ("", "Yes")),
    (THINK, "<think>Hm. </thi", ("Hm. </thi", "")),
    (THINK, " Write <think> so </think>.", ("", " Write <think> so </think>.")),
    (THINK, "<thin", ("", "<thin")),
    (reasoning.GEMMA, "<|channel>thought\nHm.\n<channel|>Yes", ("Hm.", "Yes")),
    (reasoning.MISTRAL, "[THINK]Hm.[/THINK]Yes", ("Hm.", "Yes")),
    (reasoning.HARMONY, f"{ANALYSIS}<|channel|>final<|message|>Yes<|return|>", ("Hm.", "Yes")),
    (reasoning.HARMONY, f"{ANALYSIS}{ANALYSIS}<|channel|>fin", ("Hm.\nHm.", "")),
    (reasoning.HARMONY, "No header", ("", "No header")),
]


@pytest.mark.parametrize(("form", "text", "parts"), REASONED)
def test_reasoning(form, text, parts):
    assert read_every_way(text, reasoning=form) == (*parts, [])


def test_a_call_that_is_only_thought_of_is_none():
    call = f"<tool_call>{G}</tool_call>"
    text = f"<think>{call}</think>\n{call}"
    assert read_every_way(text, reasoning=THINK, calls=HERMES) == (call, "", [CALL_G])
    named = read_every_way("<think>Hm.</think>{}", reasoning=THINK, named_tool="g")
    assert named == ("Hm.", "", [CALL_G])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        " to=functions.f<|channel|>commentary json",
    ],
)
def test_harmony_names_the_recipient_before_or_after_the_channel(header):
    remark = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    text = f'{ANALYSIS}{remark}{header}<|message|>{{"a": 1}}<|call|>'
    parts = read_every_way(text, reasoning=reasoning.HARMONY, calls=HARMONY)
    assert parts == ("Hm.", "Wait.", [f_with(a=1)])


@pytest.mark.parametrize(
    ("prompt", "continued", "parts"),
    [
        ("user <think> assistant\n", None, ("", "a</think>b")),
        ("assistant\n<think>\n", None, ("a", "b")),
        ("assistant\n<think>\n\n</think>\n\n", None, ("", "a</think>b")),
        ("", "<think>So", ("a", "b")),
        ("", "<think>So</think>Yes", ("", "a</think>b")),
    ],
)
def test_the_prompt_may_open_the_reasoning(prompt, continued, parts):
    start = THINK.start(prompt, continued)
    assert read_every_way("a</think>b", reasoning=THINK, start=start) == (*parts, [])


def test_deepseek_r1_reasons_without_an_opener():
    assert reasoning_format("deepseek_r1", "").start("assistant", None) is Start.IN_REASONING


def test_only_the_first_call_is_kept_unless_they_may_be_parallel():
    assert read([f"{F};{G}"], calls=LLAMA, parallel=False) == ("", "", [CALL_F])


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_each_format_reads_what_it_writes(name):
    form = CALL_FORMATS[name]
    arguments = {"text": "a'\"\\\n</tool_call>🙂", "items": [1.5, None, {"b": False}]}
    calls = [("f", arguments), ("g", {})][: 1 if form.between is None else 2]
    thinks = reasoning.HARMONY if form is HARMONY else None
    _, content, found = read_every_way(form.write(calls), calls=form, reasoning=thinks)
    assert (content, [(name, json.loads(text)) for name, text in found]) == ("", calls)


def test_damaged_replies_read_the_same_however_they_are_split():
    rng = random.Random(0)
    texts = [(None, form, text) for form, text, *_ in CALLS]
    texts += [(f, HARMONY if f.next_message else HERMES, text) for f, text, _ in REASONED]
    for _ in range(400):
        thinks, form, text = rng.choice(texts)
        pieces = re.findall(r"<[^<>]*>|\w+|.", text, re.DOTALL)
        pieces = [rng.choice(pieces) if rng.random() < 0.1 else each for each in pieces]
        read_every_way("".join(pieces[: rng.randint(1, 60)]), reasoning=thinks, calls=form)


@pytest.mark.parametrize(
    ("form", "start", "repeated"),
    [
        (HERMES, "<", " "),
        (HERMES, "", "\n"),
        (HERMES, "", "<tool_call>"),
        (HERMES, '<tool_call>{"arguments": ', '{"a":'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "', "x"),
        (LLAMA, "[", " "),
        (QWEN_XML, "<tool_call><function=f><parameter=items>", "\n</para"),
        (GEMMA, "<|tool_call>call:f{a:", "["),
        (LFM, "<|tool_call_start|>[f(a='", "' "),
    ],
)
def test_work_grows_with_the_text_and_no_faster(form, start, repeated):
    """Counts each call, and each character of the strings that the parser holds as it makes one."""

    def work(count):
        total = 0

        def charge(frame, event, _):
            nonlocal total
            if frame.f_code.co_filename.endswith("scanner.py"):
                total += 1 + len(getattr(frame.f_locals.get("self"), "_text", ""))

        reader = ReplyReader(ReplyShape(reasoning=THINK, calls=form, tools=TOOLS))
        sys.setprofile(charge)
        try:
            for piece in (start, *[repeated] * count):
                reader.feed(piece, final=False)
        finally:
            sys.setprofile(None)
        return total

    assert work(800) < 2.2 * work(400)


@pytest.mark.parametrize(
    ("template", "calls", "thinks"),
    [
        ("within <tool_call></tool_call> tags <think>", HERMES, THINK),
        ("<tool_call><function=name><parameter=key>", QWEN_XML, None),
        ('Environment: ipython {"name": ..., "parameters": ...}', LLAMA, None),
        ("respond with <|tool_call|> followed by a JSON list", GRANITE, None),
        ("<|channel>thought <channel|><|tool_call>call:", GEMMA, reasoning.GEMMA),
        ("<|start|>assistant<|channel|>final<|message|>", HARMONY, reasoning.HARMONY),
        ("List of tools: <|tool_list_start|>[ </think>", LFM, THINK),
        ("[THINK] [TOOL_CALLS] [ARGS]", MISTRAL, reasoning.MISTRAL),
        ("[TOOL_CALLS][", MISTRAL_LIST, None),
        ("<tool_call>name<arg_key>", None, None),
        ("{{ messages }}", None, None),
    ],
)
def test_the_template_tells_the_formats(template, calls, thinks):
    assert (call_format(None, template), reasoning_format(None, template)) == (calls, thinks)
    assert call_format("qwen3_xml", template) is call_formats.QWEN_XML
    assert reasoning_format("none", template) is None
