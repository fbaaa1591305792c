"""The page at / and /docs: one static file, which asks the other routes for all that it shows."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable
from importlib.resources import files

from fastapi import FastAPI
from starlette.responses import HTMLResponse, Response


def add_page(app: FastAPI, paths: Iterable[str]) -> None:
    html = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    # The browser then runs our one script and talks only to this server, whatever a model writes.
    policy = (
        f"default-src 'none'; script-src {_source(html, 'script')}; "
        f"style-src {_source(html, 'style')}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )

    async def page() -> Response:
        return HTMLResponse(html, headers={"content-security-policy": policy})

    for path in paths:
        app.get(path, include_in_schema=False)(page)


def _source(html: str, tag: str) -> str:
    inside = html.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
    return f"'sha256-{base64.b64encode(hashlib.sha256(inside.encode()).digest()).decode()}'"
