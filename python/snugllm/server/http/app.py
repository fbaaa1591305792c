"""The routes."""

from __future__ import annotations

import time
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from snugllm import __version__
from snugllm.errors import SnugError
from snugllm.server.api import ROUTES
from snugllm.server.failures import ApiError, invalid_request
from snugllm.server.http.api_key import ApiKeyGuard
from snugllm.server.http.intake import QueuedRoute, endpoint
from snugllm.server.http.origins import OriginGuard
from snugllm.server.service import Service
from snugllm.server.settings import HttpSettings


def build_app(service: Service, settings: HttpSettings) -> FastAPI:
    app = FastAPI(
        title="snugllm",
        version=__version__,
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
    _add_status_routes(app, service)
    for failure in (HTTPException, RequestValidationError, SnugError, Exception):
        app.add_exception_handler(failure, _report)
    if settings.api_key:
        open_paths = {"/health", "/metrics"} if settings.public_metrics else {"/health"}
        app.add_middleware(ApiKeyGuard, keys=settings.api_key, open_paths=open_paths)
    # Added last, so that it runs first: a browser sends no key when it asks what is allowed.
    app.add_middleware(OriginGuard, settings=settings)
    return app


def _add_status_routes(app: FastAPI, service: Service) -> None:
    """These take no place in the queue, so they answer however full it is."""
    plan, created = service.engine.plan, int(time.time())

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "snugllm",
            "root": service.engine.args.model,
            "parent": None,
            "max_model_len": plan.max_model_len,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card(name) for name in service.names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.require_model(name)
        return JSONResponse(card(name))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """With this, evaluation harnesses use /tokenize and need no tokenizer of their own."""
        names = ("bos_token", "eos_token", "pad_token", "chat_template")
        return JSONResponse({name: getattr(service.tokenizer, name) for name in names})

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        if service.async_engine.failure is not None:
            # Anyone may ask, so the cause stays in the log.
            raise ApiError(503, "The engine has stopped. The server's log has the cause.")
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        service.metrics.memory = await service.memory_usage()
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/memory")
    async def memory() -> Response:
        usage = await service.memory_usage()
        held = {
            "queued_requests": service.queue.num_requests,
            "used_kv_blocks": service.async_engine.stats.used_blocks,
        }
        return JSONResponse({"plan": plan.to_dict(), "usage": usage | held})


async def _report(request: Request, error: BaseException) -> Response:
    if isinstance(error, RequestValidationError):
        error = invalid_request([each | {"loc": each["loc"][1:]} for each in error.errors()])
    elif isinstance(error, HTTPException) and error.__cause__:
        error = error.__cause__  # FastAPI wraps whatever reading the body raises.
    elif isinstance(error, HTTPException):
        problem = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}."
        failure = ApiError(error.status_code, f"{problem} /openapi.json lists the routes.")
        return JSONResponse(failure.body(), failure.status, error.headers)
    failure = ApiError.of(error)
    return JSONResponse(failure.body(), failure.status, failure.headers())
