import random

import pytest

from snugllm.text.tool_calls import BARE_JSON, HERMES, CallReader, detect_format

F = '{"name": "f", "arguments": {"a": "}\\"</tool_call>", "b": [{}]}}'
CALL_F = ("f", '{"a": "}\\"</tool_call>", "b": [{}]}')
G = '{"name": "g", "parameters": {}}'


def read(form, pieces, parallel=True):
    reader, content, calls = CallReader(form, {"f", "g"}, parallel), "", {}
    for position, piece in enumerate(pieces, 1):
        delta = reader.feed(piece, final=position == len(pieces))
        content += delta.get("content", "")
        for call in delta.get("tool_calls", ()):
            name, arguments = calls.get(call["index"], (call["function"].get("name"), ""))
            calls[call["index"]] = (name, arguments + call["function"]["arguments"])
    return content, list(calls.values())


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, "a < b <tool \n", None, []),
        (HERMES, "Write <tool_call> and </tool_call>.", None, []),
        (HERMES, "<tool_call>{broken}</tool_call>", None, []),
        (HERMES, '<tool_call>{"name": "f', None, []),
        (HERMES, f"<<tool_call>{F}</tool_call>\n", "<", [CALL_F]),
        (HERMES, f"So\n<tool_call>\n{F}\n</tool_call> done", "So done", [CALL_F]),
        (HERMES, f"<tool_call>{F}</tool_call>\n<tool_call>{G}", "", [CALL_F, ("g", "{}")]),
        (HERMES, f"<tool_call>{F[:-1]}\n</tool_call>", "", [CALL_F]),
        (HERMES, '<tool_call>{"arguments": {"é": 1}, "name": "f"}', "", [("f", '{"é": 1}')]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1', "", [("f", '{"a": 1')]),
        (BARE_JSON, f"{G}; {F}", "", [("g", "{}"), CALL_F]),
        (BARE_JSON, f"<|python_tag|>{G}\n", "", [("g", "{}")]),
        (BARE_JSON, f"[{F}, {G}]", "", [CALL_F, ("g", "{}")]),
        (BARE_JSON, '{"type": "function", "name": "g", "parameters": {}}', "", [("g", "{}")]),
        (BARE_JSON, '{"name": "Ada", "parameters": {"age": 36}}', None, []),
        (BARE_JSON, '[{"name": "f"}, 2]', None, []),
        (BARE_JSON, f"Call it as {G}", None, []),
        (BARE_JSON, " \n", None, []),
    ],
)
def test_every_split_of_a_text_reads_the_same(form, text, content, calls):
    expected = (text if content is None else content, calls)
    assert read(form, [text]) == read(form, list(text)) == expected
    rng = random.Random(0)
    for _ in range(20):
        cuts = [0, *sorted(rng.choices(range(len(text)), k=4)), len(text)]
        assert read(form, [text[cuts[i] : cuts[i + 1]] for i in range(5)]) == expected


def test_only_the_first_call_is_kept_unless_they_may_be_parallel():
    assert read(BARE_JSON, [f"{F};{G}"], parallel=False) == ("", [CALL_F])


def test_the_template_tells_the_format():
    assert detect_format("answer within <tool_call></tool_call> tags") is HERMES
    assert detect_format('Environment: ipython {"name": ..., "parameters": ...}') is BARE_JSON
    assert detect_format("<tool_call><function=name>") is None
    assert detect_format("{{ messages }}") is None
