"""Every message reaches the model, whatever its template lacks."""

import json
import re

import pytest

from snugllm.errors import RequestError
from snugllm.text.chat_template import ChatTemplate
from snugllm.text.replies.call_formats import LFM

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
ANY_ROLE = "{% for m in messages %}({{ m.role }}: {{ m.content }}){% endfor %}"


def showing(condition, otherwise="", extra=""):
    return (
        f"{{% for m in messages %}}{{% if {condition} %}}({{{{ m.role }}}}: {{{{ m.content }}}}"
        f"{extra}){{% else %}}{otherwise}{{% endif %}}{{% endfor %}}"
    )


CHAT_ROLES = "m.role in ['user', 'assistant']"
ONE_SYSTEM = f"{CHAT_ROLES} or (loop.first and m.role == 'system')"
REFUSE = "{{ raise_exception('No such role') }}"


def render(source, *messages, **options):
    listed = [{"role": m[0], "content": m[1]} if isinstance(m, tuple) else m for m in messages]
    return ChatTemplate({"default": source}, {}, {}).render(listed, **options)


def calling(*arguments):
    calls = [
        {"id": f"call_{i}", "type": "function", "function": {"name": "weather", "arguments": each}}
        for i, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(index, content):
    return {"role": "tool", "tool_call_id": f"call_{index}", "content": content}


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (ANY_ROLE, "(system: A)(user: B)"),
        (showing(ONE_SYSTEM), "(system: A)(user: B)"),
        (showing("m.role in ['user', 'developer']"), "(developer: A)(user: B)"),
        (showing(CHAT_ROLES), "(user: A\n\nB)"),
        (showing(CHAT_ROLES, REFUSE), "(user: A\n\nB)"),
    ],
)
def test_a_developer_message(source, text):
    assert render(source, ("developer", "A"), ("user", "B")) == text


@pytest.mark.parametrize("otherwise", ["", REFUSE])
def test_further_system_messages_keep_their_place_and_the_earlier_prefix(otherwise):
    source = showing(ONE_SYSTEM, otherwise)
    first = [("system", "A"), ("developer", "B"), ("user", "C"), ("system", "D")]
    assert render(source, *first) == "(system: A\n\nB)(user: C\n\nD)"
    second = render(source, *first, ("assistant", "E"), ("system", "F"), ("user", "G"))
    assert second == render(source, *first) + "(assistant: E)(user: F\n\nG)"


def test_a_message_that_cannot_be_shown_is_refused_by_its_role():
    with pytest.raises(RequestError, match="leave out a message with the role 'critic'"):
        render(showing(ONE_SYSTEM), ("user", "A"), ("critic", "B"))
    with pytest.raises(RequestError, match="No such role"):
        render(showing(ONE_SYSTEM, REFUSE), ("user", "A"), ("critic", "B"))


@pytest.mark.parametrize("source", [ANY_ROLE, showing(ONE_SYSTEM)])
def test_tools_calls_and_results_reach_a_template_that_knows_none(source):
    messages = [("system", "A"), ("user", "B"), calling('{"city": "Oslo"}'), result(0, "Rain")]
    system, turns = render(source, *messages, tools=TOOLS).split(")(user: B)")
    assert system.startswith("(system: A\n\n")
    assert json.dumps(TOOLS[0]) in system
    assert "<tool_call>" in system
    assert turns == (
        '(assistant: <tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>)'
        "(user: <tool_response>\nRain\n</tool_response>)"
    )
    assert "[weather(city='Oslo')]" in render(source, *messages, tools=TOOLS, calls=LFM)


def test_documents_reach_a_template_that_knows_none():
    variables = {"documents": [{"text": "Fact"}]}
    assert '{"text": "Fact"})(user: A)' in render(ANY_ROLE, ("user", "A"), variables=variables)
    own = "{{ documents[0].text }}" + ANY_ROLE
    assert render(own, ("user", "A"), variables=variables) == "Fact(user: A)"


FIRST_CALL = showing(
    "true", extra="{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls else '' }}"
)


def test_parallel_calls_reach_a_template_that_takes_one_a_turn():
    text = render(FIRST_CALL, calling('{"a": 0}', '{"a": 1}'), result(1, "B"), result(0, "A"))
    assert text == '(assistant: {"a": 0})(tool: A)(assistant: {"a": 1})(tool: B)'


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ('{"city": "Pa', {"city": "Pa"}),
        ('{"days": [1, 2], "ci', {"days": [1, 2]}),
        ("", {}),
        ("{", {}),
        ("[1]", {"arguments": "[1]"}),
        ("Paris", {"arguments": "Paris"}),
        ('{"city": "\\ud83d\n"}', {"city": "\ufffd\n"}),
    ],
)
def test_whatever_a_model_wrote_as_arguments_can_be_sent_back(given, shown):
    text = render(FIRST_CALL, calling(given), result(0, None))
    assert text == f"(assistant: {json.dumps(shown, ensure_ascii=False)})(tool: )"


def test_openais_older_form_of_a_call():
    call = {"role": "assistant", "function_call": {"name": "weather", "arguments": '{"a": 0}'}}
    assert render(FIRST_CALL, call, ("function", "A")) == '(assistant: {"a": 0})(tool: A)'


def test_mistral_gets_ids_of_nine_letters_or_digits():
    calls = "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }} {{ c.id }}{% endfor %}"
    source = showing("true", extra=calls + "{{ m.tool_call_id }}")
    text = render(source, calling("{}", "{}"), result(0, "="), result(1, "="))
    asked, answered = re.findall(r"weather (\w+)", text), re.findall(r"=(\w+)", text)
    assert asked == answered
    assert len({each for each in asked if re.fullmatch("[a-zA-Z0-9]{9}", each)}) == 2


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_goes_back_under_the_name_that_the_template_reads(sent, read):
    reply = {"role": "assistant", "content": None, "refusal": None, sent: "Hm."}
    assert render(f"{{{{ messages[0].{read} }}}}", reply) == "Hm."


def test_a_tool_needs_no_description_even_if_the_template_does():
    source = "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}"
    assert render(source + ANY_ROLE, ("user", "A"), tools=TOOLS) == "weather(user: A)"
