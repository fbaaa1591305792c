"""A file or folder for each protocol. Each translates its requests for the one service."""

from typing import Any

from snugllm.server.api import adapters, anthropic, openai, pooling, responses
from snugllm.server.api.relays import relays
from snugllm.server.failures import ApiError

ROUTES = {
    **openai.ROUTES,
    **pooling.ROUTES,
    **adapters.ROUTES,
    **responses.ROUTES,
    **anthropic.ROUTES,
}
ROUTES |= relays(ROUTES)


def error_body(path: str, failure: ApiError) -> dict[str, Any]:
    """In the shape that the clients of this path's protocol read."""
    return ROUTES[path].error_body(failure) if path in ROUTES else failure.body()
