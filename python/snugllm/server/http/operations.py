"""The routes that act on the whole engine. As in vLLM, they exist only in development mode."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Literal

from fastapi import FastAPI, Query
from pydantic_core import to_json
from starlette.responses import JSONResponse, Response

from snugllm.server.service import Service


def add_operations(app: FastAPI, service: Service) -> None:
    engine, between_steps = service.engine, service.async_engine.between_steps

    @app.post("/reset_prefix_cache")
    @app.post("/reset_encoder_cache")
    async def reset_prefix_cache() -> Response:
        """Forgets every cached prefix and encoder output, and gives their memory back."""
        await between_steps(engine.reset_prefix_cache)
        return JSONResponse({"success": True})

    @app.post("/reset_mm_cache")
    async def reset_mm_cache() -> Response:
        """Forgets the preprocessed media."""
        await between_steps(engine.reset_mm_cache)
        return Response()

    @app.post("/sleep")
    async def sleep(level: Annotated[int, Query(ge=1, le=2)] = 1) -> Response:
        """Gives back the weights and every cache. Open requests wait, and new ones get a 503."""
        await between_steps(lambda: engine.sleep(level))
        return JSONResponse({"status": "sleeping", "level": level})

    @app.post("/wake_up")
    async def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> Response:
        """Reads the weights again. Any tag wakes all, since the KV cache is committed on use."""
        await between_steps(engine.wake_up)
        return JSONResponse({"status": "awake", "tags": tags})

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return JSONResponse({"is_sleeping": engine.is_sleeping})

    @app.post("/pause")
    async def pause(
        mode: Literal["abort", "wait", "keep"] = "abort", clear_cache: bool = True
    ) -> Response:
        """Open requests get a 503, or finish, or are frozen. New ones wait for /resume."""
        await service.async_engine.pause(mode, clear_cache)
        return JSONResponse({"status": "paused"})

    @app.post("/resume")
    async def resume() -> Response:
        await service.async_engine.resume()
        return JSONResponse({"status": "resumed"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        return JSONResponse({"is_paused": service.async_engine.is_paused})

    @app.get("/server_info")
    async def server_info(config_format: Literal["text", "json"] = "text") -> Response:
        """The engine's arguments, without its token."""
        shown = (each.name for each in dataclasses.fields(engine.args) if each.repr)
        values = {name: getattr(engine.args, name) for name in shown}
        config = repr(engine.args) if config_format == "text" else values
        body = to_json({"vllm_config": config}, fallback=str)
        return Response(body, media_type="application/json")
