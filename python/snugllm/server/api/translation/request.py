"""From another protocol's request to a chat request."""

from __future__ import annotations

import logging
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from snugllm.errors import RequestError
from snugllm.server.api.openai.other_fields import check_other_fields
from snugllm.server.api.openai.protocol import ChatRequest
from snugllm.server.failures import invalid_request

logger = logging.getLogger(__name__)

Part = dict[str, Any]
"""A part of a chat message's content."""

# Chat's other fields mean the same in any protocol, so a request may add them to its own.
_CHAT_FIELDS = ChatRequest.model_fields.keys() - {
    *("messages", "n", "echo", "stream_options", "logprobs", "top_logprobs", "prompt_logprobs"),
    *("return_token_ids", "max_tokens", "max_completion_tokens", "use_beam_search"),
    *("length_penalty", "logprob_token_ids", "return_prompt_text"),
}
_MAX_REPORTED_TOOLS = 64
_reported_tools: set[str] = set()


class TranslatedRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _check_fields(cls, body: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in body.items() if value is not None}
        known = cls.model_fields.keys() | _CHAT_FIELDS
        try:
            for name in (given.keys() & ChatRequest.model_fields.keys()) - known:
                if (
                    given[name]
                    and name != "stream_options"
                    and (name, given[name]) not in (("n", 1), ("length_penalty", 1))
                ):
                    raise RequestError(f"{name} belongs to /v1/chat/completions only.", name)
            check_other_fields(given, known)
        except RequestError as error:
            context = {"param": error.param, "message": str(error)}
            raise PydanticCustomError("other_field", "{message}", context) from None
        return {name: value for name, value in given.items() if name in known}

    def as_chat(self, **fields: Any) -> ChatRequest:
        """The translated `fields`, with those that needed no translation."""
        given = {name: value for name, value in fields.items() if value is not None}
        try:
            return ChatRequest.model_validate(
                {"model": self.model} | given | (self.model_extra or {})
            )
        except ValidationError as error:
            raise invalid_request(error.errors(include_url=False)) from None


class Transcript:
    """Builds chat messages in the order that every template takes.

    Only a system message that comes first stays one. Many templates refuse or drop a later one,
    and moving it to the top would change the prefix that earlier turns have cached, so it becomes
    the user's text where it stands.
    """

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []
        self._held_media: list[Part] = []

    def say(self, role: str, parts: list[Part]) -> None:
        if role in ("system", "developer"):
            is_opening = all(each["role"] == "system" for each in self.messages)
            role = "system" if is_opening else "user"
        if parts or role == "user":
            self._open(role)["content"] += parts

    def think(self, text: str) -> None:
        if text:
            message = self._open("assistant")
            message["reasoning"] = message.get("reasoning", "") + text

    def call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        calls = self._open("assistant").setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def answer(self, call_id: str, parts: list[Part]) -> None:
        """A tool's result. Templates take only text there, so its media follow as the user's."""
        texts = [each for each in parts if each["type"] == "text"]
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": texts})
        self._held_media += [each for each in parts if each["type"] != "text"]

    def finish(self) -> list[dict[str, Any]]:
        if self._held_media:
            self._open("user")
        return self.messages

    def _open(self, role: str) -> dict[str, Any]:
        if self._held_media:
            self.messages.append({"role": "user", "content": self._held_media})
            self._held_media = []
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(
    name: str, description: str | None = None, parameters: dict[str, Any] | None = None
) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def skip_tool(kind: str) -> None:
    """For a tool that only its vendor's servers can run. Agents offer these unasked."""
    if (kind := kind[:64]) not in _reported_tools and len(_reported_tools) < _MAX_REPORTED_TOOLS:
        _reported_tools.add(kind)
        logger.warning("Requests offer the tool %r, which is left out: only functions run.", kind)
