"""Turns a conversation into a prompt, with the checkpoint's template or the user's."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snugllm.config import ModelFiles
from snugllm.config.text_files import read_text
from snugllm.errors import ConfigError, RequestError

Message = Mapping[str, Any]

# Appended to a message that is to be continued, to find where it ends in the rendered text.
_CONTINUE_MARK = "\ue000continue\ue001"
_RESERVED = ("messages", "tools", "add_generation_prompt")


class ChatTemplate:
    """A model's templates by name: `default`, and in some checkpoints `tool_use`."""

    def __init__(self, templates: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._templates = templates
        self._special_tokens = special_tokens

    def source(self, with_tools: bool = False) -> str | None:
        return (with_tools and self._templates.get("tool_use")) or self._templates.get("default")

    def takes_parts(self, source: str | None, with_tools: bool, content_format: str) -> bool:
        """Whether a message's content should be a list of parts rather than a string."""
        if content_format not in ("auto", "string", "openai"):
            raise RequestError(
                f"chat_template_content_format must be auto, string or openai, "
                f"not {content_format!r}.",
                "chat_template_content_format",
            )
        if content_format != "auto":
            return content_format == "openai"
        from snugllm.text.jinja import loops_over_content

        return loops_over_content(self._required(source, with_tools))

    def render(
        self,
        messages: Sequence[Message],
        *,
        source: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        content_format: str = "auto",
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """`source` is a template's text, never a path: it may come from a remote client."""
        from snugllm.text.jinja import render_sandboxed

        check_messages(messages)
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt=False, since one continues "
                "the last message and the other starts a new one.",
                "continue_final_message",
            )
        if clash := [name for name in _RESERVED if name in (variables or {})]:
            raise RequestError(
                f"Give {clash[0]} as an argument of its own, not in chat_template_kwargs.",
                "chat_template_kwargs",
            )
        as_parts = self.takes_parts(source, bool(tools), content_format)
        shaped = [_shape(message, as_parts) for message in messages]
        if continue_final_message:
            _mark_end(shaped[-1])
        text = render_sandboxed(
            self._required(source, bool(tools)),
            {
                **self._special_tokens,
                "documents": None,
                **(variables or {}),
                "messages": shaped,
                "tools": tools or None,
                "add_generation_prompt": add_generation_prompt,
            },
        )
        if not continue_final_message:
            return text
        if _CONTINUE_MARK not in text:
            raise RequestError(
                "The chat template leaves out the last message, so it cannot be continued.",
                "continue_final_message",
            )
        return text[: text.rindex(_CONTINUE_MARK)]

    def _required(self, source: str | None, with_tools: bool) -> str:
        source = source or self.source(with_tools)
        if source is None:
            raise RequestError(
                "This model has no chat template. Use its instruction-tuned version, send a plain "
                "prompt, or give a template with chat_template.",
                "messages",
            )
        return source


def find_templates(files: ModelFiles, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """The checkpoint's templates, from the newest of the three places that may hold them."""
    if path := files.path("chat_template.jinja"):
        return {"default": read_text(path)}
    found = (files.json("chat_template.json") or tokenizer_config).get("chat_template")
    if isinstance(found, list):
        return {each["name"]: each["template"] for each in found}
    return {"default": found} if isinstance(found, str) else {}


def read_template(text_or_path: str | os.PathLike[str]) -> str:
    """A template that a local user gave, either as text or as the path of a file."""
    given = os.fspath(text_or_path)
    if "{{" in given or "{%" in given:
        return given
    try:
        text = read_text(Path(given).expanduser())
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"chat_template {given[:200]!r} is neither a Jinja template nor a file that can be "
            f"read ({getattr(error, 'strerror', error)}). Check the path."
        ) from None
    try:
        return str(json.loads(text)["chat_template"])
    except (ValueError, TypeError, KeyError):
        return text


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
        if content is None and message["role"] != "assistant":
            raise RequestError(f"Message {index} has no 'content'.", "messages")
        if not isinstance(content, str | list | tuple | None):
            raise RequestError(
                f"The content of message {index} must be a string or a list of parts, "
                f"not {type(content).__name__}.",
                "messages",
            )


def _shape(message: Message, as_parts: bool) -> dict[str, Any]:
    """A copy, with its content and tool calls in the form that templates are written for."""
    content = message.get("content") or ""
    parts = [_part(each) for each in ([content] if isinstance(content, str) else content)]
    shaped = {**message, "content": parts}
    if all(each["type"] == "text" for each in parts) and (
        not as_parts or message["role"] == "tool"
    ):
        shaped["content"] = "\n".join(each["text"] for each in parts)
    if calls := shaped.pop("tool_calls", None):
        shaped["tool_calls"] = [_tool_call(each) for each in calls]
    return shaped


def _part(part: object) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Mapping):
        kind = part.get("type", "text")
        if kind not in ("text", "input_text", "output_text", "refusal"):
            return dict(part)
        if isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            return {"type": "text", "text": text}
    raise RequestError("A text part must look like {'type': 'text', 'text': 'Hello'}.", "messages")


def _tool_call(call: object) -> dict[str, Any]:
    """OpenAI sends a call's arguments as JSON text, and templates expect an object."""
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        raise RequestError("Each of tool_calls must be a dict with a 'function'.", "messages")
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise RequestError("A tool call's arguments must be valid JSON.", "messages") from None
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _mark_end(message: dict[str, Any]) -> None:
    content = message["content"]
    if isinstance(content, str):
        message["content"] += _CONTINUE_MARK
    elif content[-1]["type"] == "text":
        content[-1]["text"] += _CONTINUE_MARK
    else:
        content.append({"type": "text", "text": _CONTINUE_MARK})
