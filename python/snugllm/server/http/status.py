"""The routes that report. All but a stored response answer however full the queue is."""

from __future__ import annotations

import sys
import time
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import JSONResponse, Response

from snugllm import __version__
from snugllm.server.api.responses.background import cancel
from snugllm.server.api.responses.history import delete_response, stored_response
from snugllm.server.failures import ApiError
from snugllm.server.http.exchange import Exchange
from snugllm.server.service import Service


def add_status_routes(app: FastAPI, service: Service) -> None:
    plan, created = service.engine.plan, int(time.time())

    def card(name: str) -> dict[str, Any]:
        adapter = service.adapters.get(name)
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "snugllm",
            "root": adapter.path if adapter else service.engine.args.model,
            "parent": adapter.base_model_name or service.names[0] if adapter else None,
            "max_model_len": plan.max_model_len,
            "permission": [],
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse(
            {"object": "list", "data": [card(name) for name in (*service.names, *service.adapters)]}
        )

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.require_model(name)
        return JSONResponse(card(name))

    @app.get("/v1/responses/{response_id}")
    async def response(response_id: str) -> Response:
        """It may be as large as a request, so it has a place in the queue while it is sent."""
        ticket = service.queue.admit()

        async def read() -> memoryview:
            document = stored_response(service, response_id)
            ticket.reserve(sys.getsizeof(document.obj))  # The store may drop it meanwhile.
            return document

        return Exchange(read, ticket)

    @app.delete("/v1/responses/{response_id}")
    async def forget_response(response_id: str) -> Response:
        return JSONResponse(delete_response(service, response_id))

    @app.post("/v1/responses/{response_id}/cancel")
    async def cancel_response(response_id: str) -> Response:
        await cancel(service, response_id)
        return await response(response_id)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """With this, evaluation harnesses use /tokenize and need no tokenizer of their own."""
        names = ("bos_token", "eos_token", "pad_token", "chat_template")
        info = {name: getattr(service.tokenizer, name) for name in names}
        return JSONResponse(info | {"tokenizer_class": type(service.tokenizer).__name__})

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        if service.async_engine.failure is not None:
            # Anyone may ask, so the cause stays in the log.
            raise ApiError(503, "The engine has stopped. The server's log has the cause.")
        return Response()

    @app.get("/load")
    async def load() -> Response:
        return JSONResponse({"server_load": service.queue.num_requests})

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
        pools = {
            name: {
                key: getattr(pool, key) for key in ("capacity_bytes", "used_bytes", "peak_bytes")
            }
            for name, pool in service.engine.ledger.usage().items()
        }
        return JSONResponse({"plan": plan.to_dict(), "usage": usage | held, "pools": pools})
