"""vLLM's routes that load and unload adapters. They read the server's disk, so they are opt-in."""

from __future__ import annotations

import os

from pydantic import BaseModel, Field

from snugllm.lora.request import LoRARequest
from snugllm.server.admission import Ticket
from snugllm.server.api.route import Reply, Route
from snugllm.server.failures import ApiError
from snugllm.server.service import Service

_OPT_IN = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


class UnloadAdapterRequest(BaseModel):
    lora_name: str = Field(min_length=1, max_length=256)


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str = Field(min_length=1, max_length=1024, pattern=r"^[^\x00]*$")
    load_inplace: bool = False


async def load(service: Service, request: LoadAdapterRequest, ticket: Ticket) -> Reply:
    _require_opt_in()
    named = LoRARequest(request.lora_name, 1, request.lora_path)
    await service.prepare(lambda: service.engine.adapters.find(named), ticket)
    service.adapters.add(named, request.load_inplace)
    return f"Success: LoRA adapter '{request.lora_name}' added successfully."


async def unload(service: Service, request: UnloadAdapterRequest, ticket: Ticket) -> Reply:
    """Requests that have begun go on to their end."""
    _require_opt_in()
    if service.adapters.pop(request.lora_name, None) is None:
        problem = f"No adapter is named {request.lora_name!r}. /v1/models lists them."
        raise ApiError(404, problem, "lora_name")
    return f"Success: LoRA adapter '{request.lora_name}' removed successfully."


def _require_opt_in() -> None:
    if os.environ.get(_OPT_IN, "").strip().lower() not in ("1", "true"):
        raise ApiError(404, f"This route is off. Start the server with {_OPT_IN}=1 to allow it.")


ROUTES = {
    "/v1/load_lora_adapter": Route(LoadAdapterRequest, load),
    "/v1/unload_lora_adapter": Route(UnloadAdapterRequest, unload),
}
