"""A chat's answer as a run of blocks: reasoning, text and calls, each opened, grown and closed."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

from snugllm.server.admission import Ticket
from snugllm.server.api.openai.chat import chat
from snugllm.server.api.openai.protocol import ChatRequest, StreamOptions
from snugllm.server.api.route import Events
from snugllm.server.service import Service

Kind = Literal["reasoning", "text", "call"]

_BLOCK_BYTES = 1 << 10
# A block's text is held here and in the reply, at up to four bytes a character.
_CHARACTER_BYTES = 8
_LOGPROB_BYTES = 600


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""
    """A call's text is its arguments."""
    logprobs: list[dict[str, Any]] = field(default_factory=list)


class Change(NamedTuple):
    what: Literal["open", "grow", "close"]
    block: Block
    text: str = ""
    logprobs: tuple[dict[str, Any], ...] = ()


class Turn:
    def __init__(self, chunks: Events, ticket: Ticket) -> None:
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.num_prompt_tokens = self.num_cached_tokens = 0
        self.num_tokens = self.num_reasoning_tokens = 0
        self._chunks, self._ticket = chunks, ticket
        self._logprobs: list[dict[str, Any]] = []

    @classmethod
    async def prepare(cls, service: Service, request: ChatRequest, ticket: Ticket) -> Turn:
        request.stream = True
        request.stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        return cls(cast(Events, await chat(service, request, ticket)), ticket)

    async def run(self) -> AsyncGenerator[list[Change], None]:
        """What each chunk changes. The prompt's counts are known from the first on."""
        async with aclosing(self._chunks):
            async for chunk in self._chunks:
                self._count(chunk["usage"])
                yield [change for choice in chunk["choices"] for change in self._read(choice)]
        if self.blocks:
            yield [Change("close", self.blocks[-1])]

    def _count(self, usage: dict[str, Any]) -> None:
        self.num_prompt_tokens, self.num_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        self.num_cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]

    def _read(self, choice: dict[str, Any]) -> Iterator[Change]:
        delta = choice["delta"]
        # A token may end inside a character, so its logprob waits for the text that it is part of.
        self._logprobs += (choice.get("logprobs") or {}).get("content", ())
        calls = delta.get("tool_calls") or ()
        for call in calls:
            if not call.get("id"):
                yield from self._grow("call", call["function"]["arguments"])
        if text := delta.get("reasoning"):
            self.num_reasoning_tokens = self.num_tokens
            yield from self._grow("reasoning", text)
        if text := delta.get("content"):
            yield from self._grow("text", text)
        for call in calls:
            if call.get("id"):
                yield from self._open("call", call["id"], call["function"]["name"])
                yield from self._grow("call", call["function"]["arguments"])
        if choice["finish_reason"] == "repetition":
            self.finish_reason = "length"  # The nearest that these protocols have.
        elif choice["finish_reason"] is not None:
            self.finish_reason, self.stop_reason = choice["finish_reason"], choice["stop_reason"]

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Change]:
        if self.blocks:
            yield Change("close", self.blocks[-1])
        self._ticket.hold_result(_BLOCK_BYTES)
        self.blocks.append(Block(kind, len(self.blocks), call_id, name))
        yield Change("open", self.blocks[-1])

    def _grow(self, kind: Kind, text: str) -> Iterator[Change]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)
        logprobs = tuple(self._logprobs) if kind == "text" else ()
        self._logprobs.clear()
        if text:
            num_logprobs = sum(1 + len(each["top_logprobs"]) for each in logprobs)
            self._ticket.hold_result(len(text) * _CHARACTER_BYTES + num_logprobs * _LOGPROB_BYTES)
            block = self.blocks[-1]
            block.text += text
            block.logprobs += logprobs
            yield Change("grow", block, text, logprobs)
