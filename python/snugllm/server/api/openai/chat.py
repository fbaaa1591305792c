"""POST /v1/chat/completions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from snugllm.engine.request import Delta, Request
from snugllm.errors import RequestError
from snugllm.server.admission import Ticket
from snugllm.server.api.openai.conversation import render_conversation
from snugllm.server.api.openai.decoding import reply_decoding
from snugllm.server.api.openai.logprobs import LogprobWriter, prompt_logprobs
from snugllm.server.api.openai.protocol import ChatRequest, Conversation, Message
from snugllm.server.api.openai.replies import Choice, Generation
from snugllm.server.api.openai.sampling import sampling_params
from snugllm.server.api.openai.tool_choice import plan_tool_use
from snugllm.server.api.route import Reply
from snugllm.server.documents import is_empty
from snugllm.server.service import Service, reserve_request
from snugllm.text.replies.reader import ReplyReader, ReplyShape

_ABOUT_PROMPT = ("prompt_logprobs", "prompt_token_ids", "prompt_text")
_MESSAGE_NULLS = ("refusal", "annotations", "audio", "function_call", "reasoning")


async def chat(service: Service, request: ChatRequest, ticket: Ticket) -> Reply:
    prompt, shape = await service.prepare(
        lambda: _prepare(service, request, ticket), ticket, has_media(request.messages)
    )
    choices = _Choices(service, request, prompt, shape)
    generation = Generation(service, request, [prompt], ticket, "chatcmpl", choices.word)
    if request.stream:
        return generation.stream("chat.completion.chunk", first=_about(request, prompt))
    document = await generation.whole("chat.completion")
    document |= dict.fromkeys(_ABOUT_PROMPT) | _about(request, prompt)
    for choice in document["choices"]:
        message = choice.pop("delta")
        if ("tool_calls" in message or "reasoning" in message) and is_empty(message["content"]):
            message["content"] = None
        choice["message"] = message | {name: message.get(name) for name in _MESSAGE_NULLS}
        choice.setdefault("token_ids", None)
        if "prompt_logprobs" in choice:
            document["prompt_logprobs"] = choice.pop("prompt_logprobs")
    return document


def _about(request: ChatRequest, prompt: Request) -> dict[str, Any]:
    """What was asked of the prompt. A reply has it once, at the top."""
    about: dict[str, Any] = {}
    if request.return_token_ids:
        about["prompt_token_ids"] = prompt.prompt_token_ids.tolist()
    if request.return_prompt_text:
        about["prompt_text"] = prompt.prompt
    return about


def has_media(messages: Sequence[Message]) -> bool:
    return any(
        isinstance(part, dict) and "text" not in part
        for message in messages
        if isinstance(message.content, list)
        for part in message.content
    )


def render(
    service: Service, request: Conversation, messages: Sequence[Message]
) -> tuple[dict[str, Any], bool]:
    """The engine's prompt, and whether it lacks the tokenizer's special tokens."""
    rendered = render_conversation(service, request, messages)
    return rendered.prompt, rendered.add_special_tokens


def _prepare(service: Service, request: ChatRequest, ticket: Ticket) -> tuple[Request, ReplyShape]:
    engine = service.engine
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    num_logprobs = request.top_logprobs or 0 if request.logprobs else None
    params = sampling_params(
        request, engine.defaults, engine.plan.max_model_len, logprobs=num_logprobs
    )
    rendered = render_conversation(service, request, request.messages)
    shape, forced_call = plan_tool_use(request, rendered.calls)
    if forced_call is not None:
        if request.structured_outputs is not None:
            raise RequestError(
                "structured_outputs cannot apply when tool_choice demands a call. Give only one.",
                "structured_outputs",
            )
        params.structured_outputs = forced_call
    shape = replace(shape, reasoning=rendered.reasoning, start=rendered.start)
    strict = any(tool.function.strict for tool in request.tools or ())
    decoding, shape = reply_decoding(service, params, shape, strict)
    prepared = engine.preparer.prepare(
        rendered.prompt | {"cache_salt": request.cache_salt},
        decoding,
        request.priority,
        {
            "add_special_tokens": rendered.add_special_tokens or request.add_special_tokens,
            "truncate_prompt_tokens": request.truncate_prompt_tokens,
            "truncation_side": request.truncation_side,
        },
    )
    return reserve_request(ticket, prepared), shape


class _Choices:
    def __init__(
        self, service: Service, request: ChatRequest, prompt: Request, shape: ReplyShape
    ) -> None:
        self._request, self._shape = request, shape
        self._writer = LogprobWriter(service, request, prompt)
        self._role = service.settings.response_role
        self._readers: dict[int, ReplyReader | None] = {}

    def word(self, index: int, prompt: Request, delta: Delta) -> Iterator[Choice]:
        request, shape, reason = self._request, self._shape, delta.finish_reason
        if index not in self._readers:
            self._readers[index] = ReplyReader(shape) if shape.reasoning or shape.tools else None
            yield self._opening(index, delta)
        news: dict[str, Any] = {"content": delta.text}
        if (reader := self._readers[index]) is not None:
            news = reader.feed(delta.text, final=reason is not None)
            if not request.include_reasoning:
                news.pop("reasoning", None)
            # As at OpenAI, a call that the request named ends with "stop".
            if reason == "stop" and reader.num_calls and shape.named_tool is None:
                reason = "tool_calls"
        choice: Choice = {"index": index, "delta": news, "logprobs": None, "finish_reason": reason}
        if reason is not None:
            choice["stop_reason"] = delta.stop_reason
        if delta.logprobs is not None:
            choice["logprobs"] = self._writer.chat(delta.token_ids, delta.logprobs)
        if request.return_token_ids:
            choice["token_ids"] = list(delta.token_ids)
        if news or reason or request.logprobs or request.return_token_ids:
            yield choice

    def _opening(self, index: int, delta: Delta) -> Choice:
        request, last = self._request, self._request.messages[-1]
        role = self._role if request.add_generation_prompt else last.role
        news = {"role": role, "content": last.text if request.echo and last.role == role else ""}
        choice: Choice = {"index": index, "delta": news, "logprobs": None, "finish_reason": None}
        if delta.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(delta.prompt_logprobs)
        return choice
