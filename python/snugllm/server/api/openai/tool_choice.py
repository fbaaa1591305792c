"""What a chat request's `tools` and `tool_choice` ask of the model, and how to read its reply."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from snugllm.errors import RequestError
from snugllm.sampling_params import StructuredOutputsParams
from snugllm.server.api.openai.protocol import ChatRequest, Tool
from snugllm.text.grammar import JSON_WHITESPACE
from snugllm.text.replies.call_formats import HERMES, JSON_LIST, CallFormat
from snugllm.text.replies.reader import ReplyShape


def plan_tool_use(
    request: ChatRequest, form: CallFormat | None
) -> tuple[ReplyShape, StructuredOutputsParams | None]:
    """How to read the answer, and the constraint on it if a call is demanded.

    `form` is the model's own format, or None if its template teaches one that we cannot read.
    """
    choice = request.tool_choice
    tools = {tool.function.name: tool.function.parameters or {} for tool in request.tools or ()}
    if choice == "none" or (not tools and choice in (None, "auto")):
        return ReplyShape(), None
    if not tools:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    shape = ReplyShape(tools=tools, parallel=request.parallel_tool_calls, own_format=form or HERMES)
    if isinstance(choice, Tool):
        name = choice.function.name
        if name not in tools:
            raise RequestError(f"tool_choice names {name!r}, which is not in tools.", "tool_choice")
        constraint = StructuredOutputsParams(json=_arguments_schema(tools[name]))
        return replace(shape, named_tool=name), constraint
    if choice == "required":
        return replace(shape, calls=JSON_LIST), calls_constraint(JSON_LIST, shape, {})
    if form is None:
        raise RequestError(
            "tool_choice 'auto' cannot read the format of tool calls that this chat template "
            "teaches. Name a tool, use 'required' or 'none', or start the server with "
            "--tool-call-parser.",
            "tool_choice",
        )
    return replace(shape, calls=form), None


def calls_constraint(
    form: CallFormat, shape: ReplyShape, special: Mapping[str, int], or_text: bool = False
) -> StructuredOutputsParams:
    """One or more calls. Each schema stays a document of its own, so its `$ref`s hold.

    `special` has the ids of the marks that are special tokens, which no text can spell. With
    `or_text`, free text may come before the calls or in their place.
    """

    def lark(text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
        return " ".join(
            f"<[{special[piece]}]>" if piece in special else json.dumps(piece, ensure_ascii=False)
            for piece in filter(None, pieces)
        )

    def calls(skipped: str = "") -> str:
        ways = []
        for name, parameters in shape.tools.items():
            before, after = form.around_arguments(name)
            schema = json.dumps(_arguments_schema(parameters) | {"x-guidance": JSON_WHITESPACE})
            ways.append(f"{lark(before.removeprefix(skipped))} %json {schema} {lark(after)}")
        return "\n    | ".join(ways)

    more = f"({lark(form.between)} call)*" if shape.parallel and form.between is not None else ""
    rules = {"call": calls()}
    if form.bare or not form.openers:
        tag = "".join(f"{lark(each)}? " for each in form.openers)
        rules["start"] = f"{tag}{lark(form.start)} call {more} {lark(form.end)}"
        if or_text:
            rules["start"] += r" | /\s*([^{\[<\s](?s:.*)|<[^|](?s:.*))?/"
    else:
        # Any of the openers may stand for the usual one.
        usual, text = form.openers[0], "TEXT" if or_text else ""
        for index, each in enumerate(form.openers):
            lazy = "[lazy]" if or_text and each not in special else ""
            rules[f"opener{index}{lazy}"] = f"{text} {lark(each)}"
        opener = " | ".join(f"opener{index}" for index in range(len(form.openers)))
        rest = lark(form.start.removeprefix(usual))
        rules["start"] = f"({opener}) {rest} first {more} {lark(form.end)}"
        rules["first"] = "call" if form.start else calls(usual)
        if or_text:
            rules |= {"start": f"{rules['start']} | TEXT", "TEXT": "/(?s:.*)/"}
    return StructuredOutputsParams(grammar="\n".join(map(": ".join, rules.items())))


def _arguments_schema(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments are an object. A plain list of them is taken to be complete."""
    schema = {"type": "object", **parameters}
    plain = schema.keys() <= {"type", "title", "description", "$defs", "properties", "required"}
    if plain and (schema.get("properties") or not schema.get("required")):
        return schema | {"additionalProperties": False}
    return schema
