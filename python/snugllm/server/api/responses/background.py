"""Responses that run on after their request is answered. The client polls the store for them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from snugllm.errors import RequestError
from snugllm.server.admission import Ticket
from snugllm.server.api.responses import history
from snugllm.server.api.responses.outputs import ResponseWriter
from snugllm.server.api.responses.protocol import Item
from snugllm.server.failures import ApiError
from snugllm.server.service import Service

_NO_ROOM = "The response is larger than the store. Stream it, or raise --max-queued-bytes."


async def start(
    service: Service,
    items: list[Item],
    writer: ResponseWriter,
    work: Callable[[], Awaitable[dict[str, Any]]],
    ticket: Ticket,
) -> dict[str, Any]:
    """Once this has returned, the ticket is the background's to close. `work` stores its result."""
    queued = next(writer.opening())["response"] | {"status": "queued"}
    await service.prepare(lambda: history.save(service, items, queued), ticket)
    if not queued["store"]:
        raise ApiError(413, _NO_ROOM)

    def end(task: asyncio.Future[dict[str, Any]]) -> None:
        with ticket:
            is_wanted = service.background.pop(queued["id"], None) is not None
            if task.cancelled():
                ending = queued | {"status": "cancelled"}
            elif (error := task.exception()) is not None:
                ending = writer.failure(ApiError.of(error))["response"]
            elif not task.result()["store"]:
                ending = writer.failure(ApiError(413, _NO_ROOM))["response"]
            else:
                return
            if is_wanted:
                history.save(service, items, ending)

    service.background[queued["id"]] = task = asyncio.ensure_future(work())
    task.add_done_callback(end)
    return dict(queued)


async def cancel(service: Service, response_id: str) -> None:
    history.stored_response(service, response_id)  # Only the key that made it gets past this.
    if (task := service.background.get(response_id)) is None:
        raise RequestError("Only a response that is running in the background can be cancelled.")
    task.cancel()
    await asyncio.wait([task])
