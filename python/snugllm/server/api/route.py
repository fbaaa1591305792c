"""What a protocol declares for each of its routes. It knows nothing of HTTP."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from snugllm.server.admission import Ticket
from snugllm.server.service import Service

Events = AsyncGenerator[dict[str, Any], None]
Reply = dict[str, Any] | str | Events
"""A JSON document, plain text, or the events of a stream."""


@dataclass(frozen=True)
class Route:
    kind: type[BaseModel]
    handler: Callable[[Service, Any, Ticket], Awaitable[Reply]]
    is_form: bool = False
    in_batches: bool = False

    async def answer(self, service: Service, request: BaseModel, ticket: Ticket) -> Reply:
        if name := getattr(request, "model", None):
            service.require_model(name)
        return await self.handler(service, request, ticket)
