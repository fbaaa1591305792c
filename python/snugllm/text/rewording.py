"""Ways to put a conversation so that a template which lacks a role or a field still shows it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from snugllm.record import record
from snugllm.text.messages import REASONING_KEYS, text_of, text_part
from snugllm.text.replies.call_formats import CallFormat

Normal = dict[str, Any]
RESULT_MARKS = ("<tool_response>", "</tool_response>")

_INSTRUCTING = ("system", "developer")


@record
class Chat:
    messages: list[Normal]
    tools: Sequence[Any]
    documents: Any
    calls: CallFormat
    """How calls are written where the template does not write them."""


Rewording = Callable[[Chat], Chat]


def apply(steps: Sequence[Rewording], chat: Chat) -> Chat:
    for step in steps:
        chat = step(chat)
    return chat


def developer_as_system(chat: Chat) -> Chat:
    renamed = [m | {"role": "system"} if m["role"] == "developer" else m for m in chat.messages]
    return replace(chat, messages=renamed)


def describe_tools(chat: Chat) -> Chat:
    listing = "\n".join(map(_json, chat.tools))
    example = chat.calls.write([("tool_name", {"parameter": "value"})])
    text = (
        f"You can call these tools:\n{listing}\n\n"
        f"To call one, answer in this form:\n{example}\n"
        "If no tool is needed, answer as usual."
    )
    return replace(_instructed(chat, text), tools=())


def describe_documents(chat: Chat) -> Chat:
    documents = chat.documents if isinstance(chat.documents, list) else [chat.documents]
    return _instructed(chat, "Use these documents:\n" + "\n".join(map(_json, documents)))


def short_ids(chat: Chat) -> Chat:
    """Mistral's templates take only ids of 9 letters or digits, whoever made the call."""

    def short(given: object) -> str:
        if isinstance(given, str) and re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    messages = [dict(message) for message in chat.messages]
    for message in messages:
        if message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id"))
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": short(call.get("id"))} for call in calls]
    return replace(chat, messages=messages)


def reasoning_as_part(chat: Chat) -> Chat:
    """Where Mistral's templates look for it."""
    messages = [
        m | {"content": [{"type": "thinking", "thinking": m["thinking"]}, *m["content"]]}
        if m["role"] == "assistant" and isinstance(m.get("thinking"), str)
        else m
        for m in chat.messages
    ]
    return replace(chat, messages=messages)


def one_text_before_calls(chat: Chat) -> Chat:
    """gpt-oss's template takes reasoning or content beside a call, and refuses both."""
    messages = [
        m | {"thinking": f"{m['thinking']}\n{text_of(m)}", "content": [text_part("")]}
        if "tool_calls" in m and "thinking" in m and text_of(m)
        else m
        for m in chat.messages
    ]
    return replace(chat, messages=messages)


def results_as_user(chat: Chat) -> Chat:
    def convert(message: Normal) -> list[Normal]:
        opener, closer = RESULT_MARKS
        return _joined([text_part(opener)], message["content"], [text_part(closer)], gap="\n")

    return _as_user(chat, lambda _, message: message["role"] == "tool", convert)


def _complete_tools(chat: Chat) -> Chat:
    """OpenAI's API makes these optional, and some templates do not."""
    tools = []
    for tool in chat.tools:
        if isinstance(tool, Mapping) and isinstance(tool.get("function"), Mapping):
            function = dict(tool["function"])
            function["description"] = function.get("description") or ""
            if isinstance(parameters := function.get("parameters") or {}, Mapping):
                function["parameters"] = {"type": "object", "properties": {}, **parameters}
            tool = {**tool, "function": function}
        tools.append(tool)
    return replace(chat, tools=tools)


def _one_opening_message(chat: Chat) -> Chat:
    count = _num_opening(chat)
    if count < 2:
        return chat
    content = _joined(*(message["content"] for message in chat.messages[:count]))
    return replace(chat, messages=[{"role": "system", "content": content}, *chat.messages[count:]])


def _one_call_a_turn(chat: Chat) -> Chat:
    """Each call is followed by its own result."""
    messages: list[Normal] = []
    waiting = chat.messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        if len(results) != len(calls):
            messages += [message, *results]
            continue
        places = {ascii(call.get("id")): place for place, call in enumerate(calls)}
        results.sort(key=lambda each: places.get(ascii(each.get("tool_call_id")), len(calls)))
        for call, result in zip(calls, results, strict=True):
            messages += [message | {"tool_calls": [call]}, result]
            message = {"role": message["role"], "content": [text_part("")]}
    return replace(chat, messages=messages)


def _later_instructions_as_user(chat: Chat) -> Chat:
    """In place, so that the turns before stay a prefix that the cache holds."""
    count = _num_opening(chat)
    return _as_user(chat, lambda index, each: index >= count and each["role"] in _INSTRUCTING)


def _instructions_as_user(chat: Chat) -> Chat:
    return _as_user(chat, lambda _, message: message["role"] in _INSTRUCTING)


def _calls_as_text(chat: Chat) -> Chat:
    messages = [dict(message) for message in chat.messages]
    for message in messages:
        if calls := message.pop("tool_calls", None):
            functions = (call["function"] for call in calls)
            text = chat.calls.write((each["name"], each["arguments"]) for each in functions)
            message["content"] = _joined(message["content"], [text_part(text)], gap="\n")
    return replace(chat, messages=messages)


REMEDIES: tuple[Rewording, ...] = (
    _complete_tools,
    developer_as_system,
    _one_opening_message,
    _one_call_a_turn,
    _later_instructions_as_user,
    _instructions_as_user,
    _calls_as_text,
    results_as_user,
)
"""For a template that drops or refuses something, from the mildest on."""


def outline(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """The same turns with a short word for each text, and what each word that must show stands for.

    A template may leave out reasoning, and a remark beside a call.
    """
    messages, words = [], {}
    for index, message in enumerate(chat.messages):
        brief = message | {key: "thought" for key in REASONING_KEYS if key in message}
        if any(part["type"] != "text" or part["text"].strip() for part in message["content"]):
            brief["content"] = [text_part(f"said{index}x")]
            if "tool_calls" not in message:
                words[f"said{index}x"] = f"a message with the role {message['role'][:40]!r}"
        if calls := message.get("tool_calls"):
            names = [f"called{index}x{place}x" for place in range(len(calls))]
            words |= dict.fromkeys(names, "a tool call")
            brief["tool_calls"] = [
                call | {"function": {"name": name, "arguments": {"key": name}}}
                for call, name in zip(calls, names, strict=True)
            ]
        messages.append(brief)
    return replace(chat, messages=messages), words


def shown_words(text: str) -> set[str]:
    return set(re.findall(r"said\d+x|called\d+x\d+x", text))


def _instructed(chat: Chat, text: str) -> Chat:
    messages = list(chat.messages)
    if messages[0]["role"] not in _INSTRUCTING:
        messages.insert(0, {"role": "system", "content": []})
    messages[0] = messages[0] | {"content": _joined(messages[0]["content"], [text_part(text)])}
    return replace(chat, messages=messages)


def _num_opening(chat: Chat) -> int:
    roles = (message["role"] for message in chat.messages)
    return next((i for i, role in enumerate(roles) if role not in _INSTRUCTING), len(chat.messages))


def _as_user(
    chat: Chat,
    applies: Callable[[int, Normal], bool],
    convert: Callable[[Normal], list[Normal]] = lambda message: message["content"],
) -> Chat:
    """A message that changes role joins the user's messages beside it, so that roles alternate."""
    turns: list[list[Normal]] = []
    after_changed = False
    for index, message in enumerate(chat.messages):
        if changed := applies(index, message):
            message = {"role": "user", "content": convert(message)}
        beside_user = turns and turns[-1][0]["role"] == message["role"] == "user"
        if beside_user and (changed or after_changed):
            turns[-1].append(message)
        else:
            turns.append([message])
        after_changed = changed
    joined = [
        turn[0] | {"content": _joined(*(m["content"] for m in turn))} if turn[1:] else turn[0]
        for turn in turns
    ]
    return replace(chat, messages=joined)


def _joined(*contents: list[Normal], gap: str = "\n\n") -> list[Normal]:
    """Where a text ends one content and another begins the next, they become one part."""
    runs: list[Normal | list[str]] = []
    for content in contents:
        for place, part in enumerate(each for each in content if each.get("text") != ""):
            if part["type"] != "text":
                runs.append(part)
            elif place == 0 and runs and isinstance(runs[-1], list):
                runs[-1].append(part["text"])
            else:
                runs.append([part["text"]])
    parts = [text_part(gap.join(run)) if isinstance(run, list) else run for run in runs]
    return parts or [text_part("")]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
