"""Wraps a route's choices in OpenAI's envelope, as a stream or as one document."""

from __future__ import annotations

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from snugllm.engine.request import Delta, Request
from snugllm.server.admission import Ticket
from snugllm.server.api.openai.beams import search_beams
from snugllm.server.api.openai.protocol import GenerationRequest, StreamOptions
from snugllm.server.api.route import Events
from snugllm.server.documents import merge
from snugllm.server.service import Service

Choice = dict[str, Any]

# One logprob as Python objects, once in the engine's form and once in the reply's.
_LOGPROB_BYTES = 600


@dataclass
class Generation:
    """Prepared prompts, and how a route words their deltas."""

    service: Service
    request: GenerationRequest
    prompts: Sequence[Request]
    ticket: Ticket
    id_prefix: str
    word: Callable[[int, Request, Delta], Iterable[Choice]]
    """From a choice's index, its prompt and a delta to the `choices` of some chunks."""

    def __post_init__(self) -> None:
        self._num_tokens = 0
        self._cached: dict[int, int] = {}
        self._num_prompt_tokens = sum(len(each.prompt_token_ids) for each in self.prompts)
        if (num_top := self.prompts[0].params.prompt_logprobs) is not None:
            # They arrive all at once, a prompt at a time.
            longest = max(len(each.prompt_token_ids) for each in self.prompts)
            self.ticket.require_room(longest * (num_top + 1) * _LOGPROB_BYTES)

    async def stream(self, kind: str, first: dict[str, Any] | None = None) -> Events:
        """`first` has the fields that only the first chunk carries."""
        options = self.request.stream_options or StreamOptions()
        if self.service.settings.enable_force_include_usage:
            options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        head = self._head(kind)
        async with aclosing(self._deltas()) as deltas:
            async for position, delta in deltas:
                for choice in self._choices(position, delta):
                    event, first = head | {"choices": [choice]} | (first or {}), None
                    if options.include_usage:
                        # The chunk that names the role comes before its delta's tokens.
                        num_ahead = len(delta.token_ids) * ("role" in choice.get("delta", ()))
                        is_due = options.continuous_usage_stats
                        event["usage"] = self._usage(num_ahead) if is_due else None
                    yield event
        if options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    async def whole(self, kind: str) -> dict[str, Any]:
        head = self._head(kind)
        choices: list[Choice] = [{} for _ in range(len(self.prompts) * self.request.n)]
        async with aclosing(self._deltas()) as deltas:
            async for position, delta in deltas:
                for choice in self._choices(position, delta):
                    self.ticket.hold_result(merge(choices[choice["index"]], choice))
        nulls = dict.fromkeys(("service_tier", "kv_transfer_params"))
        return head | {"choices": choices, "usage": self._usage()} | nulls

    def _deltas(self) -> AsyncGenerator[tuple[int, Delta], None]:
        if self.request.use_beam_search:
            return search_beams(self.service, self.request, self.prompts, self.ticket)
        return self.service.generate(self.prompts, self.ticket)

    def _choices(self, position: int, delta: Delta) -> Iterable[Choice]:
        if self.request.max_tokens == 0 and self.request.max_completion_tokens is None:
            # Only the prompt is wanted, but the engine samples a token all the same.
            delta.text, delta.token_ids, delta.logprobs = "", (), ()
            delta.finish_reason, delta.stop_reason = "length", None
        self._num_tokens += len(delta.token_ids)
        self._cached[position] = delta.num_cached_tokens
        return self.word(position * self.request.n + delta.index, self.prompts[position], delta)

    def _head(self, kind: str) -> dict[str, Any]:
        return {
            "id": f"{self.id_prefix}-{self.request.request_id or uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": adapter.request.name
            if (adapter := self.ticket.adapter)
            else self.service.names[0],
            "system_fingerprint": self.service.fingerprint,
        }

    def _usage(self, num_unsent: int = 0) -> dict[str, Any]:
        num_tokens = self._num_tokens - num_unsent
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": num_tokens,
            "total_tokens": self._num_prompt_tokens + num_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }
