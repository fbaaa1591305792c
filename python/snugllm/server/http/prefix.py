"""`--root-path`: serves behind a proxy, whether or not that strips the prefix from each path."""

from __future__ import annotations

from collections.abc import Sequence

from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send


class PrefixStripper:
    """The guards and the router come after it, so they all judge the same path."""

    def __init__(self, app: ASGIApp, prefix: str, routes: Sequence[BaseRoute]) -> None:
        self._app, self._prefix, self._routes = app, prefix, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if f"{path}/".startswith(f"{self._prefix}/") and not self._is_route(scope):
            scope = {**scope, "path": path.removeprefix(self._prefix) or "/"}
        await self._app(scope, receive, send)

    def _is_route(self, scope: Scope) -> bool:
        """With a prefix such as /v1, a stripped path can still begin with it."""
        return any(route.matches(scope)[0] is not Match.NONE for route in self._routes)
