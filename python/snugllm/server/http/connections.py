"""Bounds on what connections may hold before, between and after their requests."""

from __future__ import annotations

import asyncio

from pydantic_core import to_json
from uvicorn.protocols.http.h11_impl import H11Protocol

from snugllm.server.failures import RETRY_AFTER_SECONDS, ApiError
from snugllm.server.http.intake import STALL_SECONDS

_SPARE_CONNECTIONS = 512
_READ_BYTES = 16 << 10
_LINGER_SECONDS = 5


def bounded_protocol(max_requests: int) -> type[asyncio.Protocol]:
    """uvicorn's HTTP/1.1, with a cap on connections and a deadline for clients that stall."""

    class Connection(H11Protocol):
        _write_deadline: asyncio.TimerHandle | None = None
        _header_deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            if len(self.connections) >= max_requests + _SPARE_CONNECTIONS:
                transport.set_protocol(_Refusal(transport))
                return
            # asyncio reads 256 KiB from every ready socket before any request can be refused.
            if hasattr(transport, "max_size"):
                transport.max_size = _READ_BYTES
            # Any byte that the kernel will not take starts the deadline in `pause_writing`.
            transport.set_write_buffer_limits(high=1, low=0)
            super().connection_made(transport)
            self._await_headers()

        def connection_lost(self, exc: Exception | None) -> None:
            for deadline in (self._write_deadline, self._header_deadline):
                if deadline is not None:
                    deadline.cancel()
            super().connection_lost(exc)

        def on_response_complete(self) -> None:
            self._await_headers()
            super().on_response_complete()

        def pause_writing(self) -> None:
            self._write_deadline = self.loop.call_later(STALL_SECONDS, self.transport.abort)
            super().pause_writing()

        def resume_writing(self) -> None:
            if self._write_deadline is not None:
                self._write_deadline.cancel()
            super().resume_writing()

        def _await_headers(self) -> None:
            if self._header_deadline is not None:
                self._header_deadline.cancel()
            if not self.transport.is_closing():
                self._header_deadline = self.loop.call_later(STALL_SECONDS, self._close_if_idle)

        def _close_if_idle(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

    return Connection


class _Refusal(asyncio.Protocol):
    """Answers 429 unasked and discards the request. Closing at once would reset the connection,
    and the client would never see the answer."""

    def __init__(self, transport: asyncio.Transport) -> None:
        body = to_json(ApiError(429, "The server has too many connections.").body())
        transport.write(
            b"HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/json\r\n"
            b"retry-after: %d\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b"
            % (RETRY_AFTER_SECONDS, len(body), body)
        )
        self._deadline = asyncio.get_running_loop().call_later(_LINGER_SECONDS, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
