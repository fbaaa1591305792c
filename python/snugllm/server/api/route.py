"""What a protocol declares for each of its routes. It knows nothing of HTTP."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from snugllm.server.admission import Ticket
from snugllm.server.failures import ApiError
from snugllm.server.service import Service

Events = AsyncGenerator[dict[str, Any], None]
ErrorWriter = Callable[[ApiError], dict[str, Any]]


@dataclass(frozen=True)
class NamedEvents:
    """A stream whose events are each named by their `type`, and which has no mark at its end."""

    events: Events
    failure: ErrorWriter
    """The event that ends a stream that has failed."""


Reply = dict[str, Any] | str | Events | NamedEvents
"""A JSON document, plain text, or the events of a stream."""


@dataclass(frozen=True)
class Route:
    kind: type[BaseModel]
    handler: Callable[[Service, Any, Ticket], Awaitable[Reply]]
    is_form: bool = False
    in_batches: bool = False
    error_body: ErrorWriter = ApiError.body

    async def answer(self, service: Service, request: BaseModel, ticket: Ticket) -> Reply:
        if name := getattr(request, "model", None):
            await service.choose_model(name, ticket)
        return await self.handler(service, request, ticket)
