"""One request's life on the wire: admission, its body, its answer, and the client leaving."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from snugllm.server.admission import RequestQueue, Ticket
from snugllm.server.bodies import reserve_body
from snugllm.server.documents import encode
from snugllm.server.failures import ApiError

Events = AsyncGenerator[dict[str, Any], None]
Reply = dict[str, Any] | str | Events
"""A JSON document, plain text, or the events of a stream."""
Answer = Callable[[bytearray, Headers, Ticket], Awaitable[Reply]]

STALL_SECONDS = 60
"""How long a client may neither send nor read before it loses its place."""
_UPLOAD_SECONDS = 600
# The transport buffers whatever it is given, unseen by the queue, so it gets little at a time.
_WRITE_BYTES = 16 << 10
_DONE = b"data: [DONE]\n\n"


class _ClientGoneError(Exception):
    pass


class Exchange(Response):
    """A response that reads its own request, so that it can refuse before the body arrives."""

    def __init__(self, queue: RequestQueue, answer: Answer) -> None:
        super().__init__()
        self._queue = queue
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = _Writer(send)
        with contextlib.suppress(_ClientGoneError):
            try:
                with self._queue.admit() as ticket:
                    headers = Headers(scope=scope)
                    body = await _read_body(headers, receive, ticket)
                    await _first_of(self._reply(body, headers, ticket, writer), _hang_up(receive))
            except _ClientGoneError:
                raise
            except Exception as error:
                failure = ApiError.of(error)
                await writer.whole(failure.status, [to_json(failure.body())], failure.headers())

    async def _reply(
        self, body: bytearray, headers: Headers, ticket: Ticket, writer: _Writer
    ) -> None:
        reply = await self._answer(body, headers, ticket)
        if isinstance(reply, dict):
            await writer.whole(200, list(encode(reply)), {})
        elif isinstance(reply, str):
            await writer.whole(200, [reply.encode()], {"content-type": "text/plain; charset=utf-8"})
        else:
            async with contextlib.aclosing(reply):
                await _stream(reply, ticket, writer)


async def _read_body(headers: Headers, receive: Receive, ticket: Ticket) -> bytearray:
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "Compressed requests are not supported. Send the body as it is.")
    reserved = int(headers.get("content-length", 0))
    reserve_body(ticket, reserved, reserved)
    body, loop = bytearray(), asyncio.get_running_loop()
    deadline = loop.time() + _UPLOAD_SECONDS
    while True:
        try:
            message = await asyncio.wait_for(receive(), min(STALL_SECONDS, deadline - loop.time()))
        except asyncio.TimeoutError:
            raise ApiError(408, "The request's body took too long to arrive.") from None
        if message["type"] == "http.disconnect":
            raise _ClientGoneError
        if (size := len(body) + len(message["body"])) > reserved:
            reserve_body(ticket, size - reserved, size)
            reserved = size
        body += message["body"]
        if not message.get("more_body"):
            return body


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _first_of(*work: Awaitable[None]) -> None:
    """Runs until one of them ends, then cancels the others and waits for their clean-up."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for error in [task.exception() for task in tasks if not task.cancelled()]:
        if error is not None:
            raise error


async def _stream(events: Events, ticket: Ticket, writer: _Writer) -> None:
    """Takes events as fast as the engine makes them, so that all that is unsent is counted here."""
    backlog: deque[bytes] = deque()
    backlog_bytes = 0
    more = asyncio.Event()

    def add(event: dict[str, Any]) -> None:
        nonlocal backlog_bytes
        if backlog_bytes > ticket.queue.max_bytes // 8:
            raise ApiError(408, "The stream was read too slowly, so its generation was stopped.")
        data = b"data: %b\n\n" % to_json(event)
        ticket.hold_result(len(data))
        backlog.append(data)
        backlog_bytes += len(data)
        more.set()

    async def produce() -> None:
        try:
            async for event in events:
                add(event)
        except Exception as error:
            await events.aclose()
            backlog.append(b"data: %b\n\n" % to_json(ApiError.of(error).body()))
        backlog.append(_DONE)
        more.set()
        await asyncio.Future()  # The exchange ends when the sender does.

    async def deliver() -> None:
        nonlocal backlog_bytes
        await writer.start(200, {"content-type": "text/event-stream; charset=utf-8"} | _NO_BUFFERS)
        while await more.wait():
            more.clear()
            pieces = [backlog.popleft() for _ in range(len(backlog))]
            num_bytes, backlog_bytes = backlog_bytes, 0
            await writer.write(pieces, last=pieces[-1] is _DONE)
            if pieces[-1] is _DONE:
                return
            ticket.hold_result(-num_bytes)

    # Nothing is sent before the first event, so that an early failure has its own status.
    add(await anext(events))
    await _first_of(deliver(), produce())


_NO_BUFFERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class _Writer:
    def __init__(self, send: Send) -> None:
        self._send = send

    async def whole(
        self, status: int, pieces: list[bytes | bytearray], headers: Mapping[str, str]
    ) -> None:
        length = str(sum(map(len, pieces)))
        await self.start(
            status, {"content-type": "application/json", "content-length": length, **headers}
        )
        await self.write(pieces, last=True)

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def write(self, pieces: Iterable[bytes | bytearray], last: bool) -> None:
        buffer = bytearray()
        for piece in pieces:
            for start in range(0, len(piece), _WRITE_BYTES):
                if len(buffer) >= _WRITE_BYTES:
                    await self._body(buffer, last=False)
                    buffer.clear()
                buffer += piece[start : start + _WRITE_BYTES]
        await self._body(buffer, last)

    async def _body(self, data: bytearray, last: bool) -> None:
        await self._send({"type": "http.response.body", "body": bytes(data), "more_body": not last})
