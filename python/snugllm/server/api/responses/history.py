"""Stored responses. Each holds its whole conversation, so it outlives those before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from snugllm.config.sizes import format_size
from snugllm.server.admission import Ticket
from snugllm.server.api.responses.outputs import response_of_item
from snugllm.server.api.responses.protocol import (
    Item,
    ItemReference,
    Items,
    MessageItem,
    ResponsesRequest,
)
from snugllm.server.bodies import parse_object, reserve_body
from snugllm.server.failures import ApiError
from snugllm.server.service import Service

_ITEMS: TypeAdapter[list[Item]] = TypeAdapter(Items)


def save(service: Service, items: Sequence[Item], response: dict[str, Any]) -> None:
    """Sets the response's `store` to whether there was room. A record is two lines of JSON."""
    conversation = [each.model_dump(exclude_none=True) for each in items] + response["output"]
    record = to_json(response) + b"\n" + to_json({"items": conversation})
    response["store"] = service.responses.put(response["id"], record)


def stored_response(service: Service, response_id: str) -> memoryview:
    """As JSON, which its readers share."""
    record = _record(service, response_id, "response_id")
    return memoryview(record)[: record.index(b"\n")]


def delete_response(service: Service, response_id: str) -> dict[str, Any]:
    _record(service, response_id, "response_id")
    service.responses.delete(response_id)
    if task := service.background.pop(response_id, None):
        task.cancel()
    return {"id": response_id, "object": "response", "deleted": True}


def conversation(service: Service, request: ResponsesRequest, ticket: Ticket) -> list[Item]:
    """The earlier items and the new ones, with each reference looked up."""
    items: list[Item] = []
    if (previous := request.previous_response_id) is not None:
        record = _record(service, previous, "previous_response_id")
        items = _ITEMS.validate_python(_parse(record[record.index(b"\n") :], ticket)["items"])
    if isinstance(request.input, str):
        return [*items, MessageItem(role="user", content=request.input)]
    for item in request.input:
        items.append(
            _look_up(service, item.id, ticket) if isinstance(item, ItemReference) else item
        )
    return items


def _look_up(service: Service, item_id: str, ticket: Ticket) -> Item:
    record = _record(service, response_of_item(item_id), "input")
    output = _parse(record[: record.index(b"\n")], ticket)["output"]
    if not (found := [each for each in output if each["id"] == item_id]):
        raise ApiError(404, f"No output item has the id {item_id[:100]!r}.", "input")
    return _ITEMS.validate_python(found)[0]


def _parse(data: bytes, ticket: Ticket) -> dict[str, Any]:
    """It costs the queue what it would as part of the body."""
    reserve_body(ticket, len(data), 0)
    return parse_object(data, ticket, "")


def _record(service: Service, response_id: str, param: str) -> bytes:
    if (record := service.responses.get(response_id)) is None:
        raise ApiError(
            404,
            f"The response {response_id[:100]!r} is not stored. The server keeps the last "
            f"{format_size(service.responses.max_bytes)} of them until it stops, and shows each "
            "only to the API key that made it. Send the whole conversation as input, or raise "
            "--max-queued-bytes.",
            param,
        )
    return record
