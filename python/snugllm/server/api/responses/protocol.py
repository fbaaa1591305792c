"""The requests of the Responses API."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from snugllm.server.api.openai.protocol import Strings
from snugllm.server.api.translation.request import TranslatedRequest


class InputText(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class Refusal(BaseModel):
    type: Literal["refusal"]
    refusal: str


class InputImage(BaseModel):
    type: Literal["input_image"]
    image_url: str


class InputAudio(BaseModel):
    type: Literal["input_audio"]
    input_audio: dict[str, Any]


Content = InputText | Refusal | InputImage | InputAudio
Contents = Annotated[list[Annotated[Content, Field(discriminator="type")]], Field(fail_fast=True)]


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Contents


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Contents | None = None


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Annotated[list[InputText], Field(fail_fast=True)] | None = None
    summary: Annotated[list[InputText], Field(fail_fast=True)] | None = None


class ItemReference(BaseModel):
    type: Literal["item_reference"] | None = None
    id: str


def _item_type(item: Any) -> Any:
    """A message and a reference may leave their type out."""
    if not isinstance(item, dict):
        return getattr(item, "type", None)
    return item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")


Item = MessageItem | CallItem | ResultItem | ReasoningItem | ItemReference
Items = Annotated[
    list[
        Annotated[
            Annotated[MessageItem, Tag("message")]
            | Annotated[CallItem, Tag("function_call")]
            | Annotated[ResultItem, Tag("function_call_output")]
            | Annotated[ReasoningItem, Tag("reasoning")]
            | Annotated[ItemReference, Tag("item_reference")],
            Discriminator(
                _item_type,
                custom_error_type="item_type",
                custom_error_message="An item's type must be message, function_call, "
                "function_call_output, reasoning or item_reference",
            ),
        ]
    ],
    Field(fail_fast=True),
]


class ResponseTool(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    tools: list[ResponseTool] = Field([], fail_fast=True)
    """Those of a namespace."""


class NamedChoice(BaseModel):
    type: Literal["function"]
    name: str


class AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ResponseTool] = Field(fail_fast=True)


class TextFormat(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"]


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None
    summary: str | None = None


class ResponsesRequest(TranslatedRequest):
    input: str | Items = Field([])
    instructions: str | None = None
    previous_response_id: str | None = Field(None, max_length=256)
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[ResponseTool] = Field([], fail_fast=True)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[NamedChoice | AllowedChoice, Field(discriminator="type")]
    ) = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Strings = Field([])
    top_logprobs: int | None = None
    metadata: dict[str, Any] = Field({})
    background: bool = False
    conversation: Any = None
    max_tool_calls: int | None = None
    """It limits only built-in tools, and there are none."""
