"""The guard that keeps other people's web pages away from the server."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from snugllm.server.failures import ApiError
from snugllm.server.settings import HttpSettings

_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".home.arpa")


class OriginGuard:
    """CORS alone would only hide the answer: the request of a page that is not allowed still runs.

    A page can also point its own name at 127.0.0.1, and then is of the same origin as the server.
    Only its `Host` gives it away, which matters where no key stands in its way. A server that is
    open to the network may have any name, so there this is asked of pages alone.
    """

    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        self._app = CORSMiddleware(
            app,
            # Whatever gets this far is allowed.
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
        )
        self._origins = {each.lower().rstrip("/") for each in settings.allowed_origins}
        bound = (settings.host or "localhost").lower().strip("[]")
        self._hosts = {bound, *map(_host_of, self._origins)} - {""}
        self._is_open = not (settings.api_key or settings.uds)
        self._is_local = _is_loopback(bound)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (problem := self._problem(Headers(scope=scope))):
            await JSONResponse(ApiError(403, problem).body(), 403)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _problem(self, headers: Headers) -> str | None:
        if "*" in self._origins:
            return None
        authority = headers.get("host", "localhost").lower()
        host = _host_of(f"//{authority}")
        is_page = "origin" in headers or "sec-fetch-site" in headers
        may_be_ours = _is_loopback(host) if self._is_local else not is_page or _is_private(host)
        if self._is_open and not (may_be_ours or host in self._hosts):
            return (
                f"This server has no API key, and does not answer to the name {authority[:200]!r}. "
                "Use its IP address, or start it with --api-key, or list the address by which it "
                "is reached in --allowed-origins."
            )
        for origin in map(str.lower, headers.getlist("origin")):
            is_own = origin.partition("://")[2] == authority
            if not (is_own or origin in self._origins or _is_loopback(_host_of(origin))):
                return (
                    f"The page at {origin[:200]!r} may not use this server. "
                    "To let it, list it in --allowed-origins."
                )
        return None


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_private(host: str) -> bool:
    """Whether it is an address, or a name that no stranger can register."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_DOMAINS)
    return True


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return f".{host}".endswith(".localhost")
