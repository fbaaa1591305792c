"""The application: its routes, the guards in front of them, and how a failure is reported."""

from __future__ import annotations

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from snugllm import __version__
from snugllm.errors import SnugError
from snugllm.server.api import ROUTES, error_body
from snugllm.server.failures import ApiError, invalid_request
from snugllm.server.http.api_key import ApiKeyGuard
from snugllm.server.http.intake import QueuedRoute, endpoint
from snugllm.server.http.operations import add_operations
from snugllm.server.http.origins import OriginGuard
from snugllm.server.http.page import add_page
from snugllm.server.http.prefix import PrefixStripper
from snugllm.server.http.request_ids import RequestIds
from snugllm.server.http.status import add_status_routes
from snugllm.server.service import Service
from snugllm.server.settings import HttpSettings


def build_app(service: Service, settings: HttpSettings) -> FastAPI:
    prefix = f"/{settings.root_path.strip('/')}".rstrip("/")
    app = FastAPI(
        title="snugllm",
        version=__version__,
        servers=[{"url": prefix}] if prefix else None,
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"description": "A refusal. Its message names the cause and the cure."}},
    )
    app.state.service = service
    for path, route in ROUTES.items():
        app.router.add_api_route(
            path, endpoint(route), methods=["POST"], name=path, route_class_override=QueuedRoute
        )
    add_status_routes(app, service)
    if settings.dev_mode:
        add_operations(app, service)
    pages = ("/",) if settings.disable_fastapi_docs else ("/", "/docs")
    add_page(app, pages)
    open_paths = {"/health", "/ping", *pages}
    if settings.public_metrics:
        open_paths.add("/metrics")
    for failure in (HTTPException, RequestValidationError, SnugError, Exception):
        app.add_exception_handler(failure, _report)
    # Each runs before those above it.
    if settings.api_key:
        app.add_middleware(ApiKeyGuard, keys=settings.api_key, open_paths=open_paths)
    # A browser sends no key when it asks what is allowed.
    app.add_middleware(OriginGuard, settings=settings)
    if settings.enable_request_id_headers:
        app.add_middleware(RequestIds)
    if prefix:
        app.add_middleware(PrefixStripper, prefix=prefix, routes=app.routes)
    return app


async def _report(request: Request, error: BaseException) -> Response:
    if isinstance(error, RequestValidationError):
        error = invalid_request([each | {"loc": each["loc"][1:]} for each in error.errors()])
    elif isinstance(error, HTTPException) and error.__cause__:
        error = error.__cause__  # FastAPI wraps whatever reading the body raises.
    elif isinstance(error, HTTPException):
        problem = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}."
        failure = ApiError(error.status_code, f"{problem} /docs lists the routes.")
        return JSONResponse(failure.body(), failure.status, error.headers)
    failure = ApiError.of(error)
    return JSONResponse(
        error_body(request.scope["path"], failure), failure.status, failure.headers()
    )
