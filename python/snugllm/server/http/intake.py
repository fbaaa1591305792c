"""A request's way in: FastAPI validates it, from a body that the queue counts as it arrives."""

import asyncio
import sys
import traceback
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Annotated, Any

from fastapi import Body, Form, Request
from fastapi.routing import APIRoute
from starlette.datastructures import FormData, Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response

from snugllm.errors import RequestError
from snugllm.server.api.route import Route
from snugllm.server.bodies import parse_object, reserve_body
from snugllm.server.failures import ApiError
from snugllm.server.http.exchange import Exchange
from snugllm.server.service import Service

STALL_SECONDS = 60
"""How long a client may neither send nor read before it loses its place."""
_UPLOAD_SECONDS = 600
# Below this, parsing is quicker than handing it to a thread.
_INLINE_BODY_BYTES = 16 << 10


class _QueuedRequest(Request):
    """Starlette's own reads any amount, for any time, and parses it with no regard to memory."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.scope, request.receive)
        self.service: Service = request.app.state.service
        self.ticket = self.service.queue.admit()
        self._given = request.headers
        # FastAPI parses only what is labelled as JSON, and `curl -d` labels it as a form.
        self._headers = Headers(raw=[(b"content-type", b"application/json"), *request.headers.raw])
        self._data = bytearray()

    async def stream(self) -> AsyncGenerator[bytes, None]:
        if self.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError(415, "Compressed requests are not supported. Send the body as it is.")
        size, reserved = 0, int(self.headers.get("content-length", 0))
        reserve_body(self.ticket, reserved, reserved)
        clock = asyncio.get_running_loop().time
        deadline, more = clock() + _UPLOAD_SECONDS, True
        while more:
            seconds = min(STALL_SECONDS, deadline - clock())
            try:
                message = await asyncio.wait_for(self.receive(), seconds)
            except asyncio.TimeoutError:
                raise ApiError(408, "The request's body took too long to arrive.") from None
            if message["type"] == "http.disconnect":
                raise ApiError(408, "The client has gone.")
            size, more = size + len(message["body"]), message.get("more_body", False)
            if size > reserved:
                reserve_body(self.ticket, size - reserved, size)
                reserved = size
            yield message["body"]

    async def body(self) -> Any:
        async for piece in self.stream():
            self._data += piece
        return self._data or b" "  # FastAPI would not ask `json` about an empty one.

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
                # FastAPI's frame holds the body and the error, in a cycle.
                traceback.clear_frames(error.__traceback__)
                raise

        return handle


def endpoint(route: Route) -> Callable[..., Any]:
    async def answer(body: Any, request: _QueuedRequest) -> Response:
        return Exchange(lambda: route.answer(request.service, body, request.ticket), request.ticket)

    source = Form(media_type="multipart/form-data") if route.is_form else Body()
    answer.__annotations__["body"] = Annotated[route.kind, source]
    return answer
