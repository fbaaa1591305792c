"""POST /v1/responses and /v1/responses/input_tokens."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from snugllm.errors import RequestError
from snugllm.server.admission import Ticket
from snugllm.server.api.openai.tokens import count_chat
from snugllm.server.api.responses import background, history
from snugllm.server.api.responses.inputs import Functions, chat_request
from snugllm.server.api.responses.outputs import ResponseWriter
from snugllm.server.api.responses.protocol import Item, MessageItem, ResponsesRequest
from snugllm.server.api.route import Events, NamedEvents, Reply
from snugllm.server.api.translation.turn import Turn
from snugllm.server.bodies import reserve_body
from snugllm.server.service import Service


async def create(service: Service, request: ResponsesRequest, ticket: Ticket) -> Reply:
    if not request.background:
        return await _create(service, request, ticket)
    if request.stream or not request.store:
        raise RequestError(
            "A background response is read from the store. Leave out stream and store.",
            "background",
        )
    # It outlives this exchange, so it takes a place in the queue of its own.
    own = service.queue.admit()
    try:
        own.adapter = ticket.adapter
        size = await service.prepare(lambda: len(request.model_dump_json()), ticket)
        reserve_body(own, size)
        return await _create(service, request, own)
    except BaseException:
        own.close()
        raise


async def _create(service: Service, request: ResponsesRequest, ticket: Ticket) -> Reply:
    items, functions = await _read(service, request, ticket)
    turn = await _prepare(service, request, items, functions, ticket)
    writer = ResponseWriter(service, request, functions, turn)

    async def finish() -> dict[str, Any]:
        response = writer.finished()
        if request.store:
            await service.prepare(lambda: history.save(service, items, response), ticket)
        return response

    async def whole() -> dict[str, Any]:
        async with aclosing(turn.run()) as changes:
            async for _ in changes:
                pass
        return await finish()

    if request.stream:
        return NamedEvents(_events(turn, writer, finish), writer.failure)
    if request.background:
        return await background.start(service, items, writer, whole, ticket)
    return await whole()


async def count_tokens(service: Service, request: ResponsesRequest, ticket: Ticket) -> Reply:
    items, functions = await _read(service, request, ticket)
    longest = service.engine.plan.max_model_len
    chat = await service.prepare(lambda: chat_request(request, items, functions, longest), ticket)
    count = await count_chat(service, chat, ticket)
    return {"object": "response.input_tokens", "input_tokens": count}


async def _read(
    service: Service, request: ResponsesRequest, ticket: Ticket
) -> tuple[list[Item], Functions]:
    if request.conversation is not None:
        raise RequestError(
            "This server keeps no conversations. Use previous_response_id.", "conversation"
        )
    return await service.prepare(
        lambda: (history.conversation(service, request, ticket), Functions(request.tools)), ticket
    )


async def _prepare(
    service: Service,
    request: ResponsesRequest,
    items: list[Item],
    functions: Functions,
    ticket: Ticket,
) -> Turn:
    """With `truncation`, a prompt that is too long loses the older half of its turns, and again."""
    longest = service.engine.plan.max_model_len
    chat = await service.prepare(lambda: chat_request(request, items, functions, longest), ticket)
    try:
        return await Turn.prepare(service, chat, ticket)
    except RequestError as error:
        starts = [
            index
            for index, item in enumerate(items)
            if isinstance(item, MessageItem) and item.role == "user"
        ]
        if request.truncation != "auto" or error.param != "prompt" or len(starts) < 2:
            raise
    kept = items[: starts[0]] + items[starts[len(starts) // 2] :]
    return await _prepare(service, request, kept, functions, ticket)


async def _events(
    turn: Turn, writer: ResponseWriter, finish: Callable[[], Awaitable[dict[str, Any]]]
) -> Events:
    opening = writer.opening()
    async with aclosing(turn.run()) as batches:
        async for changes in batches:
            for event in opening:
                yield event
            for change in changes:
                for event in writer.events(change):
                    yield event
    response = await finish()
    yield writer.event(f"response.{response['status']}", response=response)
