"""Checks a conversation's messages, and gives them the one form that the rest works on."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from snugllm.errors import RequestError

Message = Mapping[str, Any]

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MAY_BE_EMPTY = ("assistant", "tool", "function")


def check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(
            "A conversation is a list of one or more messages, such as "
            "[{'role': 'user', 'content': 'Hello'}].",
            "messages",
        )
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"Message {index} must be a dict with a 'role'.", "messages")
        content = message.get("content")
        if content is None and message["role"] not in _MAY_BE_EMPTY:
            raise RequestError(f"Message {index} has no 'content'.", "messages")
        if not isinstance(content, str | list | tuple | None):
            raise RequestError(
                f"The content of message {index} must be a string or a list of parts, "
                f"not {type(content).__name__}.",
                "messages",
            )


def normal_message(message: Message) -> dict[str, Any]:
    """A copy with no nulls, whose content is a list of parts and whose arguments are objects."""
    normal = {key: value for key, value in message.items() if value is not None}
    content = normal.get("content") or normal.pop("refusal", "")
    normal["content"] = [
        _part(each) for each in (content if isinstance(content, list | tuple) else [content])
    ]
    # OpenAI's older form has one call, answered by the role `function`.
    if normal["role"] == "function":
        normal["role"] = "tool"
    older = normal.pop("function_call", None)
    if calls := normal.pop("tool_calls", None) or (older and [{"function": older}]):
        listed = calls if isinstance(calls, list | tuple) else [calls]
        normal["tool_calls"] = [_call(each) for each in listed]
    # Templates disagree on the name of a reply's reasoning.
    given = [normal.pop(key) for key in REASONING_KEYS if isinstance(normal.get(key), str)]
    if reasoning := next(filter(None, given), None):
        normal |= dict.fromkeys(REASONING_KEYS, reasoning)
    return normal


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def text_of(message: Message) -> str:
    """A normal message's text."""
    return "\n".join(part["text"] for part in message["content"] if part["type"] == "text")


def _part(part: object) -> dict[str, Any]:
    if isinstance(part, str):
        return text_part(part)
    if isinstance(part, Mapping):
        kind = part.get("type") or "text"
        if kind not in TEXT_PARTS:
            return dict(part)
        if isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            return text_part(text)
    raise RequestError("A text part must look like {'type': 'text', 'text': 'Hello'}.", "messages")


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(
            "Each of tool_calls must be a dict with a 'function' that has a 'name'.", "messages"
        )
    arguments = _arguments(function.get("arguments") or {})
    return {**call, "function": {**function, "arguments": arguments}}


def _arguments(given: object) -> Mapping[str, Any]:
    """OpenAI sends them as JSON text, and templates expect an object.

    The text is whatever a model wrote. Of a call that was cut short, what it has is kept.
    """
    value = given
    if isinstance(given, str):
        try:
            value = json.loads(given, strict=False)
        except (ValueError, RecursionError):
            value = _beginning(given)
    return value if isinstance(value, Mapping) else {"arguments": given}


def _beginning(text: str) -> object:
    from pydantic_core import from_json

    try:
        return from_json(text, allow_partial="trailing-strings")
    except (ValueError, TypeError):
        return None
