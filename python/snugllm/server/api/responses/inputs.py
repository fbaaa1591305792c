"""The chat request that a Responses request stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from snugllm.errors import RequestError
from snugllm.server.api.openai.protocol import ChatRequest
from snugllm.server.api.responses import protocol
from snugllm.server.api.responses.protocol import Item, ResponsesRequest, ResponseTool
from snugllm.server.api.translation.request import (
    Part,
    Transcript,
    function_tool,
    image_part,
    skip_tool,
    text_part,
)


class Functions:
    """The request's functions, by the flat names that the model knows them by."""

    def __init__(self, tools: Sequence[ResponseTool]) -> None:
        self.by_name: dict[str, tuple[str | None, ResponseTool]] = {}
        self.served = [each for each in tools if each.type in ("function", "namespace")]
        for tool in tools:
            namespace = tool.name if tool.type == "namespace" else None
            for each in [tool] if namespace is None else tool.tools:
                if each.type == "function":
                    self.by_name[_flat(namespace, each.name)] = (namespace, each)
                else:
                    skip_tool(each.type)

    def naming(self, flat_name: str) -> dict[str, str]:
        """The fields by which a call names its function."""
        namespace, tool = self.by_name.get(flat_name, (None, None))
        if namespace is None or tool is None:
            return {"name": flat_name}
        return {"name": tool.name, "namespace": namespace}


def chat_request(
    request: ResponsesRequest, items: Sequence[Item], functions: Functions, max_model_len: int
) -> ChatRequest:
    fields: dict[str, Any] = _tool_fields(request, functions)
    if request.max_output_tokens is not None:
        fields["max_tokens"] = min(request.max_output_tokens, max_model_len)
    if (form := request.text.format) is not None:
        schema = {"json_schema": form.model_extra} if form.type == "json_schema" else {}
        if schema and "schema" not in (form.model_extra or {}):
            raise RequestError("A text.format of type json_schema needs its 'schema'.", "text")
        fields["response_format"] = {"type": form.type} | schema
    if "message.output_text.logprobs" in request.include or request.top_logprobs:
        fields |= {"logprobs": True, "top_logprobs": request.top_logprobs}
    if request.reasoning is not None:
        fields["reasoning_effort"] = request.reasoning.effort
    return request.as_chat(messages=_messages(request.instructions, items), **fields)


def _messages(instructions: str | None, items: Sequence[Item]) -> list[dict[str, Any]]:
    transcript = Transcript()
    transcript.say("system", _parts(instructions or []))
    for item in items:
        if isinstance(item, protocol.MessageItem):
            transcript.say(item.role, _parts(item.content))
        elif isinstance(item, protocol.CallItem):
            transcript.call(item.call_id, _flat(item.namespace, item.name), item.arguments)
        elif isinstance(item, protocol.ResultItem):
            transcript.answer(item.call_id, _parts(item.output or []))
        elif isinstance(item, protocol.ReasoningItem):
            transcript.think("\n".join(each.text for each in item.content or item.summary or ()))
    if not (messages := transcript.finish()):
        raise RequestError("The input is empty. Give a text, or a list of items.", "input")
    return messages


def _parts(content: str | Sequence[protocol.Content]) -> list[Part]:
    return [text_part(content)] if isinstance(content, str) else [_part(each) for each in content]


def _part(content: protocol.Content) -> Part:
    if isinstance(content, protocol.InputImage):
        return image_part(content.image_url)
    if isinstance(content, protocol.InputAudio):
        return content.model_dump()
    return text_part(content.refusal if isinstance(content, protocol.Refusal) else content.text)


def _tool_fields(request: ResponsesRequest, functions: Functions) -> dict[str, Any]:
    choice: Any = request.tool_choice
    offered = functions.by_name
    if isinstance(choice, protocol.NamedChoice):
        choice = function_tool(choice.name)
    elif isinstance(choice, protocol.AllowedChoice):
        allowed = {each.name for each in choice.tools}
        offered = {name: each for name, each in offered.items() if each[1].name in allowed}
        choice = choice.mode
    tools = [
        function_tool(name, tool.description, tool.parameters)
        for name, (_, tool) in offered.items()
    ]
    return {"tools": tools or None, "tool_choice": choice}


def _flat(namespace: str | None, name: str) -> str:
    return name if namespace is None else f"{namespace}__{name}"
