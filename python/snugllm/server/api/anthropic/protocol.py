"""The requests of the Messages API, and the chat requests that they stand for."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json

from snugllm.errors import RequestError
from snugllm.server.api.openai.protocol import ChatRequest, Strings
from snugllm.server.api.translation.request import (
    Part,
    Transcript,
    TranslatedRequest,
    function_tool,
    image_part,
    skip_tool,
    text_part,
)

# Claude Code opens its system prompt with this. It changes with each request, and would spoil the
# prefix cache.
_BILLING_NOTE = "x-anthropic-billing-header:"


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class Base64Source(BaseModel):
    type: Literal["base64"]
    media_type: str
    data: str


class UrlSource(BaseModel):
    type: Literal["url"]
    url: str


class ImageBlock(BaseModel):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")


class TextSource(BaseModel):
    type: Literal["text"]
    data: str


class DocumentBlock(BaseModel):
    type: Literal["document"]
    source: TextSource
    title: str | None = None
    context: str | None = None


class ToolReferenceBlock(BaseModel):
    type: Literal["tool_reference"]
    tool_name: str


Shown = TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field({})


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        str | Annotated[list[Annotated[Shown, Field(discriminator="type")]], Field(fail_fast=True)]
    ) | None = None
    is_error: bool | None = None


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


ContentBlock = Annotated[
    Shown | ToolUseBlock | ToolResultBlock | ThinkingBlock, Field(discriminator="type")
]


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[ContentBlock], Field(fail_fast=True)]


class OfferedTool(BaseModel):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(BaseModel):
    format: OutputFormat | None = None
    effort: str | None = None


class CountRequest(TranslatedRequest):
    messages: list[InputMessage] = Field(min_length=1, fail_fast=True)
    system: str | Annotated[list[TextBlock], Field(fail_fast=True)] | None = None
    tools: list[OfferedTool] = Field([], fail_fast=True)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    mcp_servers: list[Any] = Field([])
    cache_control: Any = None
    """Every prefix is cached, asked or not."""

    def chat_request(self, **more: Any) -> ChatRequest:
        if self.mcp_servers:
            raise RequestError(
                "This server calls no MCP servers. Connect to them from the client, and send "
                "their tools in tools.",
                "mcp_servers",
            )
        messages = self._transcript()
        if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            more |= {"continue_final_message": True, "add_generation_prompt": False}
        if form := self.output_config.format or self.output_format:
            schema = {"name": "output", "schema": form.schema_}
            more["response_format"] = {"type": "json_schema", "json_schema": schema}
        more["reasoning_effort"] = self.output_config.effort
        return self.as_chat(messages=messages, **self._tool_fields(), **self._thinking(), **more)

    def _transcript(self) -> list[dict[str, Any]]:
        transcript = Transcript()
        system = _parts(self.system)
        transcript.say("system", [p for p in system if not p["text"].startswith(_BILLING_NOTE)])
        for message in self.messages:
            if isinstance(message.content, str):
                transcript.say(message.role, [text_part(message.content)])
                continue
            for block in message.content:
                if isinstance(block, ThinkingBlock):
                    transcript.think(block.thinking)
                elif isinstance(block, ToolUseBlock):
                    transcript.call(block.id, block.name, to_json(block.input).decode())
                elif isinstance(block, ToolResultBlock):
                    notice = [text_part("The call failed.")] if block.is_error else []
                    transcript.answer(block.tool_use_id, notice + _parts(block.content))
                else:
                    transcript.say(message.role, [_part(block)])
        return transcript.finish()

    def _tool_fields(self) -> dict[str, Any]:
        tools = []
        for tool in self.tools:
            if tool.type in (None, "custom"):
                tools.append(function_tool(tool.name, tool.description, tool.input_schema))
            else:
                skip_tool(str(tool.type))
        if (choice := self.tool_choice) is None:
            return {"tools": tools or None}
        named = {"any": "required", "tool": function_tool(choice.name)}
        return {
            "tools": tools or None,
            "tool_choice": named.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }

    def _thinking(self) -> dict[str, Any]:
        if self.thinking is None:
            return {}
        return {
            "chat_template_kwargs": {"enable_thinking": self.thinking.type != "disabled"},
            "thinking_token_budget": self.thinking.budget_tokens,
        }


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=1)
    stop_sequences: Strings | None = None


def _parts(content: str | list[Shown] | list[TextBlock] | None) -> list[Part]:
    if isinstance(content, str):
        return [text_part(content)] if content else []
    return [_part(block) for block in content or ()]


def _part(block: Shown) -> Part:
    if isinstance(block, TextBlock):
        return text_part(block.text)
    if isinstance(block, ToolReferenceBlock):
        return text_part(block.tool_name)
    if isinstance(block, DocumentBlock):
        return text_part("\n".join(filter(None, (block.title, block.context, block.source.data))))
    if isinstance(block.source, UrlSource):
        return image_part(block.source.url)
    return image_part(f"data:{block.source.media_type};base64,{block.source.data}")
