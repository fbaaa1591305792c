"""A request's way in: FastAPI validates it, from a body that the queue counts as it arrives."""

import asyncio
import sys
import time
import traceback
from collections.abc import AsyncGenerator, Callable, Coroutine
from functools import partial
from typing import Annotated, Any

from fastapi import Body, Form, Request
from fastapi.routing import APIRoute
from starlette.datastructures import FormData, Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response
from starlette.types import Message

from snugllm.errors import RequestError
from snugllm.server.api.route import Route
from snugllm.server.bodies import check_body_size, parse_object, reserve_body
from snugllm.server.failures import ApiError
from snugllm.server.http.exchange import TICKET, Exchange
from snugllm.server.service import Service

STALL_SECONDS = 60
"""How long a client may neither send nor read before it loses its place."""
PATIENCE_SECONDS = 5
"""The same for one that has been making progress, when others need its place."""
# And for an upload that has not got going.
_STARTING_SECONDS = 1
_UPLOAD_SECONDS = 600
_HEADER_BYTES = 200
# Below this, parsing is quicker than handing it to a thread.
_INLINE_BODY_BYTES = 16 << 10


class _QueuedRequest(Request):
    """Starlette's own reads any amount, for any time, and parses it with no regard to memory."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.scope, request.receive)
        self.service: Service = request.app.state.service
        self.ticket = self.scope[TICKET] = self.service.queue.admit(uploading=True)
        self._given = request.headers
        # FastAPI parses only what is labelled as JSON, and `curl -d` labels it as a form.
        self._headers = Headers(raw=[(b"content-type", b"application/json"), *request.headers.raw])
        self._data = bytearray()

    async def stream(self) -> AsyncGenerator[bytes, None]:
        if self.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError(415, "Compressed requests are not supported. Send the body as it is.")
        ticket = self.ticket
        check_body_size(ticket, int(self.headers.get("content-length", 0)))
        head = sum(_HEADER_BYTES + len(name) + len(value) for name, value in self._given.raw)
        ticket.reserve(head + 2 * len(self.scope["raw_path"]) + len(self.scope["query_string"]))
        # Bytes count as they come, so a client cannot take the queue by merely promising them.
        deadline, size, has_moved, more = time.monotonic() + _UPLOAD_SECONDS, 0, False, True
        while more:
            seconds = min(STALL_SECONDS, deadline - time.monotonic())
            message = await self._next_piece(seconds, has_moved)
            has_moved = size > 0
            size, more = size + len(message["body"]), message.get("more_body", False)
            check_body_size(ticket, size)
            ticket.reserve(len(message["body"]) * 9 // 8, uploading=more)
            if not more:
                ticket.place()
                reserve_body(ticket, size, reserved_bytes=size * 9 // 8)
            yield message["body"]

    async def _next_piece(self, seconds: float, has_moved: bool) -> Message:
        receiving = asyncio.ensure_future(self.receive())
        cancel = partial(receiving.get_loop().call_soon_threadsafe, receiving.cancel)
        patience = PATIENCE_SECONDS if has_moved else _STARTING_SECONDS
        self.ticket.wait_for_client(patience, cancel, has_moved)
        try:
            await asyncio.wait([receiving], timeout=seconds)
        finally:
            self.ticket.stop_waiting()
            is_late = receiving.cancel() or receiving.cancelled()
        self.ticket.require_kept()
        if is_late:
            raise ApiError(408, "The request's body took too long to arrive. Send it again.")
        if (message := receiving.result())["type"] == "http.disconnect":
            raise ApiError(408, "The client has gone.")
        return message

    async def body(self) -> Any:
        async for piece in self.stream():
            self._data += piece
        return self._data or b" "  # FastAPI would not ask `json` about an empty one.

    def discard_body(self) -> None:
        self._data = bytearray()

    async def json(self) -> dict[str, Any]:
        def parse() -> dict[str, Any]:
            fields = parse_object(self._data, self.ticket, "Send it as UTF-8.")
            self._data.clear()
            return fields

        is_small = len(self._data) < _INLINE_BODY_BYTES
        return parse() if is_small else await self.service.prepare(parse, self.ticket)

    async def form(self, **_: Any) -> FormData:  # type: ignore[override]
        if not self._given.get("content-type", "").lower().startswith("multipart/form-data"):
            raise RequestError(
                "Send the audio as the 'file' of a multipart/form-data body.", "file"
            )
        try:
            form = await _FormParser(self._given, self.stream(), max_files=1, max_fields=64).parse()
        except (MultiPartException, ValueError, LookupError) as error:
            raise RequestError(f"The multipart form cannot be read: {error}") from None
        try:
            fields: dict[str, Any] = {
                name: value if isinstance(value, str) else await value.read()
                for name, value in form.items()
                if value
            }
            # A list comes as one field for each item, with brackets after its name.
            for name in [each for each in fields if each.endswith("[]")]:
                fields[name] = ",".join(map(str, form.getlist(name)))
            return FormData(fields)
        finally:
            await form.close()


class _FormParser(MultiPartParser):
    """Keeps the file in memory, where the queue has counted it."""

    spool_max_size = max_file_size = sys.maxsize


class QueuedRoute(APIRoute):
    """Takes a place in the queue before the body is read, and hands it on to the `Exchange`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        validate = super().get_route_handler()

        async def handle(request: Request) -> Response:
            queued = _QueuedRequest(request)
            try:
                return await validate(queued)
            except BaseException as error:
                queued.ticket.close()
                queued.discard_body()
                # FastAPI's frame holds the body and the error, in a cycle.
                traceback.clear_frames(error.__traceback__)
                raise

        return handle


def endpoint(route: Route) -> Callable[..., Any]:
    async def answer(body: Any, request: _QueuedRequest) -> Response:
        service, ticket = request.service, request.ticket
        quiet_seconds = service.settings.sse_keep_alive_interval
        return Exchange(lambda: route.answer(service, body, ticket), ticket, quiet_seconds)

    source = Form(media_type="multipart/form-data") if route.is_form else Body()
    answer.__annotations__["body"] = Annotated[route.kind, source]
    return answer
