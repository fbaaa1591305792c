"""`--enable-request-id-headers`: each response names its request, for a proxy's or client's log."""

from __future__ import annotations

import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = Headers(scope=scope).get("x-request-id")
                MutableHeaders(scope=message)["x-request-id"] = given or uuid.uuid4().hex
            await send(message)

        await self._app(scope, receive, send_with_id)
