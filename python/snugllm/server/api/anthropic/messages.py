"""POST /v1/messages and /v1/messages/count_tokens."""

from __future__ import annotations

import uuid
from contextlib import aclosing, suppress
from typing import Any

from pydantic_core import from_json

from snugllm.server.admission import Ticket
from snugllm.server.api.anthropic.protocol import CountRequest, MessagesRequest
from snugllm.server.api.openai.tokens import count_chat
from snugllm.server.api.route import Events, NamedEvents, Reply
from snugllm.server.api.translation.turn import Block, Change, Turn
from snugllm.server.failures import ApiError
from snugllm.server.service import Service

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def create(service: Service, request: MessagesRequest, ticket: Ticket) -> Reply:
    # The field is required, so clients fill it with a number that suits Anthropic's models.
    limits = {
        "max_tokens": min(request.max_tokens, service.engine.plan.max_model_len),
        "stop": request.stop_sequences,
    }
    chat = await service.prepare(lambda: request.chat_request(**limits), ticket)
    turn = await Turn.prepare(service, chat, ticket)
    head = {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": request.model or service.names[0],
    }
    if request.stream:
        return NamedEvents(_events(turn, head), error_body)
    async with aclosing(turn.run()) as changes:
        async for _ in changes:
            pass
    content = [_content(block, block.text) for block in turn.blocks]
    return head | {"content": content, **_ending(turn), "usage": _usage(turn)}


async def count_tokens(service: Service, request: CountRequest, ticket: Ticket) -> Reply:
    chat = await service.prepare(request.chat_request, ticket)
    return {"input_tokens": await count_chat(service, chat, ticket)}


def error_body(failure: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(failure.status, "invalid_request_error")
    return {"type": "error", "error": failure.body()["error"] | {"type": kind}}


async def _events(turn: Turn, head: dict[str, Any]) -> Events:
    started = False
    async with aclosing(turn.run()) as batches:
        async for changes in batches:
            if not started:
                started = True
                empty: dict[str, object] = {
                    "content": [],
                    "stop_reason": None,
                    "stop_sequence": None,
                }
                yield {"type": "message_start", "message": head | empty | {"usage": _usage(turn)}}
            for change in changes:
                yield _event(change) | {"index": change.block.index}
    yield {"type": "message_delta", "delta": _ending(turn), "usage": _usage(turn)}
    yield {"type": "message_stop"}


def _event(change: Change) -> dict[str, Any]:
    if change.what == "open":
        return {"type": "content_block_start", "content_block": _content(change.block, "")}
    if change.what == "close":
        return {"type": "content_block_stop"}
    kind, key = _DELTAS[change.block.kind]
    return {"type": "content_block_delta", "delta": {"type": kind, key: change.text}}


def _content(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        # Clients send back only the thinking that has a signature. Ours is never checked.
        return {"type": "thinking", "thinking": text, "signature": "unsigned"}
    arguments = None
    with suppress(ValueError):
        arguments = from_json(text, allow_inf_nan=False, allow_partial=True)
    arguments = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _ending(turn: Turn) -> dict[str, Any]:
    reason, sequence = "end_turn", None
    if turn.finish_reason == "length":
        # Only a context that was fitted to memory gives such an ending a reason.
        reason = "model_context_window_exceeded" if turn.stop_reason else "max_tokens"
    elif any(block.kind == "call" for block in turn.blocks):
        reason = "tool_use"
    elif isinstance(turn.stop_reason, str):
        reason, sequence = "stop_sequence", turn.stop_reason
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(turn: Turn) -> dict[str, int]:
    """Here the three kinds of input add up to the prompt."""
    return {
        "input_tokens": turn.num_prompt_tokens - turn.num_cached_tokens,
        "cache_read_input_tokens": turn.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": turn.num_tokens,
    }
