"""A turn as a response, and as the events that build one."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from snugllm.server.api.responses.inputs import Functions
from snugllm.server.api.responses.protocol import ResponsesRequest
from snugllm.server.api.translation.turn import Block, Change, Turn
from snugllm.server.failures import ApiError
from snugllm.server.service import Service

Document = dict[str, Any]

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}
_ECHOED = (
    *("instructions", "previous_response_id", "store", "max_output_tokens", "max_tool_calls"),
    *("tool_choice", "reasoning", "truncation", "top_logprobs", "metadata", "background"),
)
_KEY_LENGTH = 32


def response_of_item(item_id: str) -> str:
    """An output item's id holds its response's, so that a reference needs no index."""
    return f"resp_{item_id.partition('_')[2][:_KEY_LENGTH]}"


class ResponseWriter:
    def __init__(
        self, service: Service, request: ResponsesRequest, functions: Functions, turn: Turn
    ) -> None:
        self._turn, self._functions = turn, functions
        self._key = uuid.uuid4().hex
        self._numbers = itertools.count()
        given = service.engine.defaults.values | (request.model_extra or {})
        form = request.text.format
        self._head = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model or service.names[0],
            **request.model_dump(include=set(_ECHOED), exclude_defaults=False),
            "tools": [each.model_dump(exclude_unset=True) for each in functions.served],
            "text": {"format": form.model_dump() if form else {"type": "text"}},
            "temperature": given.get("temperature", 1.0),
            "top_p": given.get("top_p", 1.0),
            "parallel_tool_calls": given.get("parallel_tool_calls", True),
            **dict.fromkeys(("error", "incomplete_details", "usage", "completed_at")),
        }

    def finished(self) -> Document:
        turn = self._turn
        is_cut = turn.finish_reason == "length"
        details = {"reason": "max_output_tokens"}
        if is_cut and turn.stop_reason:
            # `reason` has no value for a context that was fitted to memory.
            details["stop_reason"] = str(turn.stop_reason)
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": details if is_cut else None,
            "output": [self._item(block) for block in turn.blocks],
            "usage": {
                "input_tokens": turn.num_prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": turn.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": turn.num_tokens,
                "output_tokens_details": {"reasoning_tokens": turn.num_reasoning_tokens},
                "total_tokens": turn.num_prompt_tokens + turn.num_tokens,
            },
        }

    def opening(self) -> Iterator[Document]:
        response = self._head | {"status": "in_progress", "output": []}
        for kind in ("response.created", "response.in_progress"):
            yield self.event(kind, response=response)

    def failure(self, failure: ApiError) -> Document:
        code = "rate_limit_exceeded" if failure.status == 429 else "server_error"
        error = {"code": code, "message": failure.body()["error"]["message"]}
        response = self._head | {"status": "failed", "output": [], "error": error}
        return self.event("response.failed", response=response)

    def events(self, change: Change) -> Iterator[Document]:
        block, stream = change.block, _STREAMS[change.block.kind]
        index = {"output_index": block.index}
        place: Document = index | {"item_id": self._item_id(block)}
        if has_parts := block.kind != "call":
            place["content_index"] = 0
        if change.what == "open":
            empty: Document = {"content": []} if has_parts else {"arguments": ""}
            item = self._item(block) | empty | {"status": "in_progress"}
            yield self.event("response.output_item.added", **index, item=item)
            if has_parts:
                part = _part(Block(block.kind, block.index))
                yield self.event("response.content_part.added", **place, part=part)
        elif change.what == "grow":
            scores = {"logprobs": list(change.logprobs)} if block.kind == "text" else {}
            yield self.event(f"{stream}.delta", **place, **scores, delta=change.text)
        else:
            if has_parts:
                scores = {"logprobs": block.logprobs} if block.kind == "text" else {}
                yield self.event(f"{stream}.done", **place, **scores, text=block.text)
                yield self.event("response.content_part.done", **place, part=_part(block))
            else:
                naming = self._functions.naming(block.name)
                yield self.event(f"{stream}.done", **place, **naming, arguments=block.text)
            yield self.event("response.output_item.done", **index, item=self._item(block))

    def event(self, kind: str, **fields: Any) -> Document:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}{block.index:04x}"

    def _item(self, block: Block) -> Document:
        is_cut = self._turn.finish_reason == "length" and block is self._turn.blocks[-1]
        item = {"id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        call = {"type": "function_call", "call_id": block.call_id, "arguments": block.text}
        return item | call | self._functions.naming(block.name)


def _part(block: Block) -> Document:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {
        "type": "output_text",
        "text": block.text,
        "annotations": [],
        "logprobs": block.logprobs,
    }
