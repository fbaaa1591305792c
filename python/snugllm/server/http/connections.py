"""Bounds on how many connections there are, and on what they hold between their requests."""

from __future__ import annotations

import asyncio
import asyncio.sslproto
import contextlib
import heapq
import itertools
import socket
import sys
import time
from collections import deque
from typing import Any

import h11
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.h11_impl import H11Protocol

from snugllm.heap import trim_heap
from snugllm.server.admission import RequestQueue, Ticket
from snugllm.server.http.exchange import TICKET
from snugllm.server.http.intake import PATIENCE_SECONDS, STALL_SECONDS

# One with TLS takes ten times the memory.
_SPARE_CONNECTIONS = {False: 512, True: 64}
# For the model's files, workers and downloads.
_OTHER_DESCRIPTORS = 96
# A read takes an eighth of what its request has sent so far, which the queue has counted.
_LEAST_READ_BYTES, _MOST_READ_BYTES, _TLS_READ_BYTES = 4 << 10, 64 << 10, 16 << 10
_REQUESTS_IN_A_TURN = 8
_CROWD = 64
# A connection this young may have a request in that has not been read yet.
_GRACE_SECONDS = 0.25
_CLOSED_AT_ONCE = 32
_USUAL_HEAD_BYTES = 4 << 10
_FEW = 16
_MAX_HEADERS = 128
_TOO_MANY_HEADERS = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n\r\n"
    b"A request may have at most %d headers.\n" % _MAX_HEADERS
)


class Connections:
    """When there are too many, those that have kept the server waiting longest are closed.

    So a new client is never turned away for others that do nothing, and `accept` never fails for
    want of descriptors. Until there is room, clients wait in the kernel's queue.
    """

    def __init__(self, queue: RequestQueue, is_tls: bool) -> None:
        wanted = queue.max_requests + _SPARE_CONNECTIONS[is_tls]
        self.limit = max(2, _allow_descriptors(wanted + _OTHER_DESCRIPTORS) - _OTHER_DESCRIPTORS)
        # Some are always left for /health and for refusals.
        queue.max_requests = min(queue.max_requests, max(self.limit * 3 // 4, self.limit - 32))
        if is_tls:
            # asyncio gives each a buffer of 256 KiB, before its handshake.
            asyncio.sslproto.SSLProtocol.max_size = _TLS_READ_BYTES
        self._accepted: dict[int, tuple[socket.socket, float]] = {}
        self._protocols: dict[int, _Connection] = {}
        self._answers = itertools.count(1)
        self._turnstile = _Turnstile()
        self._unparsed = _Few()
        """Those with more than a usual head in: an unfinished one, or requests sent ahead."""
        self._unread = _Few()
        """Those whose client leaves an answer unread that has no place in the queue."""
        self.protocol: type[asyncio.Protocol] = type("Connection", (_Connection,), {"_all": self})

    def guard(self, listener: socket.socket) -> Any:
        """What to give asyncio in the listener's place."""
        return _Listener(listener, self)

    def _accept(self, listener: socket.socket) -> tuple[socket.socket, Any]:
        if len(self._accepted) >= self.limit:
            self._accepted = {
                n: each for n, each in self._accepted.items() if each[0].fileno() >= 0
            }
        if len(self._accepted) >= self.limit:
            self._make_room()
            raise BlockingIOError
        connection, address = listener.accept()
        self._accepted[connection.fileno()] = (connection, time.monotonic())
        return connection, address

    def _count_answer(self) -> None:
        """What many connections keep lies scattered over the pages that answers have freed."""
        if len(self._protocols) > _CROWD and not next(self._answers) % _CROWD:
            trim_heap()

    def _make_room(self) -> None:
        settled = time.monotonic() - _GRACE_SECONDS
        dues = []
        for number, (_, accepted) in self._accepted.items():
            due = self._protocols[number].due() if number in self._protocols else accepted
            if due is not None:
                dues.append((due, number))
        count = min(_CLOSED_AT_ONCE, 1 + self.limit // 16)
        chosen = [number for _, number in heapq.nsmallest(count, dues)]
        ripe = [number for number in chosen if self._accepted[number][1] < settled]
        for number in ripe:
            if number in self._protocols:
                self._protocols[number].transport.abort()
            with contextlib.suppress(OSError):
                self._accepted[number][0].shutdown(socket.SHUT_RDWR)
        if not ripe:
            time.sleep(0.001)  # The listener stays readable, so the loop would spin.


class _Few(dict["_Connection", None]):
    """Connections that hold memory which nothing counts. One too many ends the oldest."""

    def mark(self, connection: _Connection, holds: bool) -> None:
        if not holds:
            self.pop(connection, None)
            return
        self[connection] = None
        if len(self) > _FEW:
            oldest = next(iter(self))
            del self[oldest]
            oldest.transport.abort()


class _Turnstile:
    """Lets a few requests begin in each turn of the event loop.

    Otherwise every connection could have one under way before the first is answered or refused.
    """

    def __init__(self) -> None:
        self._waiting: deque[_Connection] = deque()
        self._num_passed = 0

    def pass_or_wait(self, connection: _Connection) -> bool:
        """One that waits has its `take_turn` called later."""
        if self._num_passed == _REQUESTS_IN_A_TURN:
            self._waiting.append(connection)
            return False
        if not self._num_passed:
            connection.loop.call_soon(self._next_turn)
        self._num_passed += 1
        return True

    def _next_turn(self) -> None:
        self._num_passed = 0
        while self._waiting and self._num_passed < _REQUESTS_IN_A_TURN:
            self._waiting.popleft().take_turn()


class _Flow(FlowControl):
    """uvicorn reads on for every request that it takes, however many have been sent ahead."""

    awaits_turn = False

    def __init__(self, transport: asyncio.Transport, parser: h11.Connection) -> None:
        super().__init__(transport)
        self._parser = parser

    def resume_reading(self) -> None:
        is_ahead = self._parser.their_state is h11.DONE and _holds_much(self._parser)
        if not (is_ahead or self.awaits_turn):
            super().resume_reading()


def _holds_much(parser: h11.Connection) -> bool:
    return len(parser.trailing_data[0]) > _USUAL_HEAD_BYTES


class _Listener:
    def __init__(self, listener: socket.socket, connections: Connections) -> None:
        self._listener, self._connections = listener, connections

    def accept(self) -> tuple[socket.socket, Any]:
        return self._connections._accept(self._listener)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listener, name)


class _Connection(H11Protocol):
    """uvicorn's HTTP/1.1, with a deadline for clients that stall."""

    _all: Connections
    _write_deadline: asyncio.TimerHandle | None = None
    _header_deadline: asyncio.TimerHandle | None = None
    _idle_since = 0.0
    _received_bytes = 0
    flow: _Flow

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.conn)
        self._number: int = transport.get_extra_info("socket").fileno()
        self._all._protocols[self._number] = self
        self._await_headers()
        # Any byte that the kernel will not take starts the deadline in `pause_writing`.
        transport.set_write_buffer_limits(high=1, low=0)

    def shutdown(self) -> None:
        """Under TLS, closing would wait for an answer that an idle client does not send."""
        raw = self.transport.get_extra_info("socket")
        is_done = self._is_idle() and not self.flow.write_paused
        super().shutdown()
        if is_done and raw:
            with contextlib.suppress(OSError):
                raw.shutdown(socket.SHUT_RD)  # What is yet to be sent still goes.

    def connection_lost(self, exc: Exception | None) -> None:
        for deadline in (self._write_deadline, self._header_deadline):
            if deadline is not None:
                deadline.cancel()
        if self._all._protocols.get(self._number) is self:
            del self._all._protocols[self._number]
        self._all._unparsed.mark(self, False)
        self._all._unread.mark(self, False)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._count_received(self._received_bytes + len(data))
        super().data_received(data)

    def take_turn(self) -> None:
        self.flow.awaits_turn = False
        if not self.transport.is_closing():
            self.flow.resume_reading()
            self.handle_events()

    def handle_events(self) -> None:
        may_begin = self._is_idle() and self.conn.trailing_data[0]
        if self.flow.awaits_turn or (may_begin and not self._all._turnstile.pass_or_wait(self)):
            self.flow.awaits_turn = True
            self.flow.pause_reading()
            return
        super().handle_events()
        if self.cycle is not None and self.cycle.body and self.cycle.more_body:
            self.flow.pause_reading()  # Until the route has taken this piece, and counted it.
        if self.headers and len(self.headers) > _MAX_HEADERS:
            # Parsed, they take forty times their size, and nothing has counted them yet.
            self.transport.write(_TOO_MANY_HEADERS)
            self.transport.close()
            self.headers.clear()
            self.cycle.disconnected = True
        else:
            self._all._unparsed.mark(self, _holds_much(self.conn))

    def send_400_response(self, msg: str) -> None:
        """Bytes that are no HTTP may come while an answer is being made, or after it has begun."""
        if self.cycle is not None:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        self.transport.close()

    def on_response_complete(self) -> None:
        # An idle connection must not keep its last request.
        self.cycle.scope = self.scope = {}  # type: ignore[typeddict-item]
        self.cycle.body, self.headers = bytearray(), []
        self._await_headers()
        self._all._unread.mark(self, self.flow.write_paused)
        self._all._count_answer()
        super().on_response_complete()
        self.flow.resume_reading()

    def pause_writing(self) -> None:
        loop, abort = self.loop, self.transport.abort
        self._write_deadline = loop.call_later(STALL_SECONDS, abort)
        if ticket := self._ticket():
            ticket.wait_for_client(PATIENCE_SECONDS, lambda: loop.call_soon_threadsafe(abort))
        else:
            self._all._unread.mark(self, True)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._write_deadline is not None:
            self._write_deadline.cancel()
        if ticket := self._ticket():
            ticket.stop_waiting()
        self._all._unread.mark(self, False)
        super().resume_writing()

    def due(self) -> float | None:
        """Since when its client has kept the server waiting. None if the server is at work."""
        if self._is_idle() or self.flow.write_paused:
            return self._idle_since + PATIENCE_SECONDS * self.flow.write_paused
        ticket = self._ticket()
        return ticket.due if ticket else None

    def _ticket(self) -> Ticket | None:
        return (self.scope or {}).get(TICKET)  # type: ignore[return-value]

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _count_received(self, num_bytes: int) -> None:
        """Left alone, asyncio reads 256 KiB from every ready socket."""
        self._received_bytes = num_bytes
        if hasattr(self.transport, "max_size"):
            self.transport.max_size = min(max(_LEAST_READ_BYTES, num_bytes // 8), _MOST_READ_BYTES)

    def _await_headers(self) -> None:
        self._count_received(0)
        self._idle_since = time.monotonic()
        if self._header_deadline is not None:
            self._header_deadline.cancel()
        if not self.transport.is_closing():
            self._header_deadline = self.loop.call_later(STALL_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self._is_idle():
            self.transport.close()


def _allow_descriptors(wanted: int) -> int:
    """Raises this process's own limit where that is allowed. Gives how many of them it may have."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed
