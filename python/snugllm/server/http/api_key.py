"""The guard that asks every request for the API key."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from snugllm.scope import caller
from snugllm.server.api import error_body
from snugllm.server.failures import ApiError


class ApiKeyGuard:
    """Whatever is not one of `open_paths` is guarded, so a new route is safe by default."""

    def __init__(self, app: ASGIApp, keys: Collection[str], open_paths: Collection[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = None if scope["type"] == "lifespan" else self._known_key(scope)
        if key or scope["type"] == "lifespan" or scope["path"] in self._open_paths:
            before = caller.set(key or "")
            try:
                await self._app(scope, receive, send)
            finally:
                caller.reset(before)
            return
        failure = ApiError(
            401, "The API key is missing or wrong. Send 'Authorization: Bearer KEY'."
        )
        body = error_body(scope["path"], failure)
        await JSONResponse(body, 401, failure.headers())(scope, receive, send)

    def _known_key(self, scope: Scope) -> str | None:
        """The digest of the request's key, if that is one of ours."""
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Anthropic's clients have a header of their own, and some fill in both.
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            # Digests have one length and all are compared, so the time taken says nothing of a key.
            given = _digest(key.encode("latin-1").strip())
            if sum(hmac.compare_digest(given, digest) for digest in self._digests):
                return given.hex()
        return None


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
