"""The routes."""

from __future__ import annotations

import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response

from snugllm import __version__
from snugllm.errors import SnugError
from snugllm.server.admission import Ticket
from snugllm.server.api.openai import protocol
from snugllm.server.api.openai.chat import chat
from snugllm.server.api.openai.completions import complete
from snugllm.server.api.openai.tokens import detokenize, tokenize
from snugllm.server.api.openai.transcriptions import transcribe
from snugllm.server.failures import ApiError
from snugllm.server.http.api_key import ApiKeyGuard
from snugllm.server.http.exchange import Answer, Exchange, Reply
from snugllm.server.service import Service
from snugllm.server.settings import HttpSettings

Handler = Callable[[Service, Any, Ticket], Awaitable[Reply]]

_JSON_ROUTES: dict[str, tuple[type[protocol.ApiRequest], Handler]] = {
    "/v1/chat/completions": (protocol.ChatRequest, chat),
    "/v1/completions": (protocol.CompletionRequest, complete),
    "/tokenize": (protocol.TokenizeRequest, tokenize),
    "/detokenize": (protocol.DetokenizeRequest, detokenize),
}
_SCHEMAS = "#/components/schemas/"


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The routes read their own bodies, so FastAPI does not know these models."""
        kinds = [kind for kind, _ in _JSON_ROUTES.values()]
        kinds.append(protocol.TranscriptionRequest)
        _, schemas = models_json_schema(
            [(kind, "validation") for kind in kinds], ref_template=_SCHEMAS + "{model}"
        )
        form = schemas["$defs"]["TranscriptionRequest"]
        form["properties"]["file"] = {"type": "string", "format": "binary"}
        form["required"] = ["file"]
        document = super().openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document


def build_app(service: Service, settings: HttpSettings) -> FastAPI:
    app = _App(
        title="snugllm", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False
    )
    for path, (kind, handler) in _JSON_ROUTES.items():
        answer = functools.partial(_answer_json, service, kind, handler)
        _add_queued_route(app, service, path, answer, "application/json", kind)
    _add_queued_route(
        app,
        service,
        "/v1/audio/transcriptions",
        functools.partial(transcribe, service),
        "multipart/form-data",
        protocol.TranscriptionRequest,
    )
    _add_status_routes(app, service)
    for failure in (HTTPException, SnugError, Exception):
        app.add_exception_handler(failure, _report)
    if settings.api_key:
        open_paths = {"/health", "/metrics"} if settings.public_metrics else {"/health"}
        app.add_middleware(ApiKeyGuard, keys=settings.api_key, open_paths=open_paths)
    # Added last, so that it runs first: a browser sends no key when it asks what is allowed.
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["retry-after"],
    )
    return app


async def _answer_json(
    service: Service,
    kind: type[protocol.ApiRequest],
    handler: Handler,
    body: bytearray,
    headers: Headers,
    ticket: Ticket,
) -> Reply:
    return await handler(service, await service.read(kind, body, ticket), ticket)


def _add_queued_route(
    app: FastAPI, service: Service, path: str, answer: Answer, media_type: str, kind: type
) -> None:
    async def endpoint() -> Response:
        return Exchange(service.queue, answer)

    content = {media_type: {"schema": {"$ref": _SCHEMAS + kind.__name__}}}
    extra = {"requestBody": {"required": True, "content": content}}
    app.post(path, name=path, openapi_extra=extra)(endpoint)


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
        if service.core.failure is not None:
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
            "used_kv_blocks": service.core.stats.used_blocks,
        }
        return JSONResponse({"plan": plan.to_dict(), "usage": usage | held})


async def _report(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        problem = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}."
        failure = ApiError(error.status_code, f"{problem} /openapi.json lists the routes.")
        return JSONResponse(failure.body(), failure.status, error.headers)
    failure = ApiError.of(error)
    return JSONResponse(failure.body(), failure.status, failure.headers())
