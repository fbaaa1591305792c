"""What a chat request's `tools` and `tool_choice` ask of the model, and how to read its reply."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snugllm.errors import RequestError
from snugllm.sampling_params import StructuredOutputsParams
from snugllm.server.api.openai.protocol import ChatRequest, Function, Tool
from snugllm.text.grammar import JSON_WHITESPACE
from snugllm.text.tool_calls import (
    BARE_JSON,
    FORMATS,
    CallReader,
    NamedCallReader,
    detect_format,
)


@dataclass(frozen=True)
class ToolUse:
    new_reader: Callable[[], CallReader | NamedCallReader]
    constraint: StructuredOutputsParams | None = None


def plan_tool_use(request: ChatRequest, template: str, parser: str | None) -> ToolUse | None:
    """None if the reply is plain text whatever it says."""
    choice, parallel = request.tool_choice, request.parallel_tool_calls
    functions = {tool.function.name: tool.function for tool in request.tools or ()}
    if choice == "none" or (not functions and choice in (None, "auto")):
        return None
    if not functions:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if isinstance(choice, Tool):
        name = choice.function.name
        if name not in functions:
            raise RequestError(f"tool_choice names {name!r}, which is not in tools.", "tool_choice")
        constraint = StructuredOutputsParams(json=_arguments_schema(functions[name]))
        return ToolUse(lambda: NamedCallReader(name), constraint)
    if choice == "required":
        constraint = StructuredOutputsParams(grammar=_calls_grammar(functions, parallel))
        return ToolUse(lambda: CallReader(BARE_JSON, functions), constraint)
    form = FORMATS[parser] if parser else detect_format(template)
    if form is None:
        raise RequestError(
            "tool_choice 'auto' needs a chat template that teaches the Hermes/Qwen or the Llama 3 "
            "format of tool calls, and this model's does not. Name a tool, use 'required' or "
            "'none', or start the server with --chat-template and --tool-call-parser.",
            "tool_choice",
        )
    return ToolUse(lambda: CallReader(form, functions, parallel))


def _arguments_schema(function: Function) -> dict[str, Any]:
    """Arguments are an object. A plain list of them is taken to be complete."""
    schema = {"type": "object", **(function.parameters or {})}
    plain = schema.keys() <= {"type", "title", "description", "$defs", "properties", "required"}
    if plain and (schema.get("properties") or not schema.get("required")):
        return schema | {"additionalProperties": False}
    return schema


def _calls_grammar(functions: dict[str, Function], parallel: bool) -> str:
    """A JSON array of calls. Each schema stays a document of its own, so its `$ref`s hold."""
    calls = []
    for name, function in functions.items():
        start = json.dumps(f'{{"name": "{name}", "arguments": ', ensure_ascii=False)
        schema = _arguments_schema(function) | {"x-guidance": JSON_WHITESPACE}
        calls.append(f'{start} %json {json.dumps(schema)} "}}"')
    more = '(", " call)*' if parallel else ""
    return f'start: "[" call {more} "]"\ncall: ' + "\n    | ".join(calls)
