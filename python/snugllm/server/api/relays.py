"""vLLM's routes that only hand their work on to others."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from snugllm.errors import RequestError
from snugllm.server.admission import Ticket
from snugllm.server.api.route import Reply, Route
from snugllm.server.bodies import reserve_copies
from snugllm.server.failures import invalid_request
from snugllm.server.service import Service

_CHAT = "/v1/chat/completions"
# By a field that only its requests have.
_INVOKED = {
    "messages": _CHAT,
    "prompt": "/v1/completions",
    "input": "/v1/embeddings",
    "query": "/rerank",
    "text_1": "/score",
    "queries": "/score",
}
_MAX_CONVERSATIONS = 256
_CONVERSATION_BYTES = 16 << 10


class Invocation(BaseModel):
    """The request of another route."""

    model_config = ConfigDict(extra="allow")


class ChatBatch(Invocation):
    """A chat request, with a list of conversations in place of one."""

    messages: list[list[Any]] = Field(min_length=1, max_length=_MAX_CONVERSATIONS, fail_fast=True)


def relays(routes: Mapping[str, Route]) -> dict[str, Route]:
    async def relay(path: str, service: Service, body: dict[str, Any], ticket: Ticket) -> Reply:
        try:
            request = await service.prepare(lambda: routes[path].kind.model_validate(body), ticket)
        except ValidationError as error:
            raise invalid_request(error.errors(include_url=False)) from None
        return await routes[path].answer(service, request, ticket)

    async def invoke(service: Service, request: Invocation, ticket: Ticket) -> Reply:
        body = request.model_extra or {}
        for name, path in _INVOKED.items():
            if name in body and path in routes:
                return await relay(path, service, body, ticket)
        raise RequestError(f"The request must have one of {', '.join(_INVOKED)}.")

    async def chat_each(service: Service, request: ChatBatch, ticket: Ticket) -> Reply:
        body = request.model_extra or {}
        for name, usual in (("stream", False), ("n", 1)):
            if body.get(name) not in (None, usual):
                raise RequestError(f"{name} is for {_CHAT}, with one conversation.", name)
        ticket.reserve(len(request.messages) * _CONVERSATION_BYTES)
        reserve_copies(ticket, body, len(request.messages) - 1)
        tasks = [
            asyncio.ensure_future(relay(_CHAT, service, body | {"messages": each}, ticket))
            for each in request.messages
        ]
        try:
            return _joined(cast("list[dict[str, Any]]", await asyncio.gather(*tasks)))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    return {
        "/invocations": Route(Invocation, invoke),
        f"{_CHAT}/batch": Route(ChatBatch, chat_each),
    }


def _joined(replies: list[dict[str, Any]]) -> dict[str, Any]:
    counts = ("prompt_tokens", "completion_tokens", "total_tokens")
    choices = [
        each["choices"][0] | {"index": index, "prompt_token_ids": each["prompt_token_ids"]}
        for index, each in enumerate(replies)
    ]
    usage = {name: sum(each["usage"][name] for each in replies) for name in counts}
    return replies[0] | {"choices": choices, "usage": usage, "prompt_token_ids": None}
