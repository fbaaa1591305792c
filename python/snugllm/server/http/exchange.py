"""An answer's way out: whole or streamed, a little at a time, and stopped if the client leaves."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from snugllm.server.admission import Ticket
from snugllm.server.api.route import Events, NamedEvents, Reply
from snugllm.server.documents import encode
from snugllm.server.failures import ApiError

_Piece = bytes | bytearray | memoryview

TICKET = "snugllm.ticket"
"""Its key in a request's scope."""
# The transport buffers whatever it is given, unseen by the queue, so it gets little at a time.
_WRITE_BYTES = 16 << 10
_DONE = b"data: [DONE]\n\n"
_KEEP_ALIVE = b": keep-alive\n\n"
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Exchange(Response):
    """Works out the answer only as it is sent, and closes the ticket after its last byte."""

    def __init__(
        self,
        answer: Callable[[], Awaitable[Reply | memoryview]],
        ticket: Ticket,
        quiet_seconds: float = 0,
    ) -> None:
        """A view of bytes is JSON. A stream that is silent for `quiet_seconds` gets a comment,
        unless that is 0."""
        super().__init__()
        self._quiet_seconds = quiet_seconds or None
        self._answer, self._ticket = answer, ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._ticket as scope[TICKET]:
            try:
                await _first_of(self._reply(send), _hang_up(receive))
            except Exception as error:
                raise ApiError.of(error) from None

    async def _reply(self, send: Send) -> None:
        reply = await self._answer()
        pieces: list[_Piece]
        if isinstance(reply, dict):
            kind, pieces = "application/json", list(encode(reply))
        elif isinstance(reply, memoryview):
            kind, pieces = "application/json", [reply]
        elif isinstance(reply, str):
            kind, pieces = "text/plain; charset=utf-8", [reply.encode()]
        else:
            events = reply.events if isinstance(reply, NamedEvents) else reply
            async with contextlib.aclosing(events):
                return await _stream(reply, self._ticket, send, self._quiet_seconds)
        await _start(send, {"content-type": kind, "content-length": str(sum(map(len, pieces)))})
        await _write(send, pieces)
        await _end(send, self._ticket)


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


async def _stream(
    reply: Events | NamedEvents, ticket: Ticket, send: Send, quiet_seconds: float | None
) -> None:
    """Takes events as fast as the engine makes them, so that all that is unsent is counted here."""
    backlog: deque[bytes] = deque()
    backlog_bytes, has_started = 0, False
    more = asyncio.Event()
    if isinstance(reply, NamedEvents):
        events, frame, failure, end = reply.events, _named_frame, reply.failure, b""
    else:
        events, frame, failure, end = reply, _frame, ApiError.body, _DONE

    def add(event: dict[str, Any]) -> None:
        nonlocal backlog_bytes
        if backlog_bytes > ticket.queue.max_bytes // 8:
            raise ApiError(408, "The stream was read too slowly, so its generation was stopped.")
        data = frame(event)
        ticket.hold_result(len(data))
        backlog.append(data)
        backlog_bytes += len(data)
        more.set()

    async def produce() -> None:
        try:
            async for event in events:
                add(event)
        except Exception as error:
            # Nothing is sent before the first event, so that an early failure has its own status.
            if not (has_started or backlog):
                raise
            await events.aclose()
            backlog.append(frame(failure(ApiError.of(error))))
        backlog.append(end)
        more.set()
        await asyncio.Future()  # The exchange ends when the sender does.

    async def deliver() -> None:
        nonlocal backlog_bytes, has_started
        while True:
            try:
                await asyncio.wait_for(more.wait(), quiet_seconds)
            except asyncio.TimeoutError:
                backlog.appendleft(_KEEP_ALIVE)
            if not has_started:
                has_started = True
                await _start(send, _STREAM_HEADERS)
            more.clear()
            pieces = [backlog.popleft() for _ in range(len(backlog))]
            num_bytes, backlog_bytes = backlog_bytes, 0
            await _write(send, pieces)
            if pieces[-1] is end:
                return await _end(send, ticket)
            ticket.hold_result(-num_bytes)

    await _first_of(deliver(), produce())


def _frame(event: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % to_json(event)


def _named_frame(event: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (event["type"].encode(), _frame(event))


async def _start(send: Send, headers: Mapping[str, str]) -> None:
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


async def _write(send: Send, pieces: Iterable[_Piece]) -> None:
    buffer = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _WRITE_BYTES):
            if len(buffer) >= _WRITE_BYTES:
                await send({"type": "http.response.body", "body": bytes(buffer), "more_body": True})
                buffer.clear()
            buffer += piece[start : start + _WRITE_BYTES]
    await send({"type": "http.response.body", "body": bytes(buffer), "more_body": True})


async def _end(send: Send, ticket: Ticket) -> None:
    """The ticket lasts until the kernel has the rest, and is gone before the client asks again."""
    await send({"type": "http.response.body"})
    ticket.close()
