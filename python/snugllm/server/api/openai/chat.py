"""POST /v1/chat/completions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from snugllm.engine.request import Delta, Request
from snugllm.errors import RequestError
from snugllm.server.admission import Ticket
from snugllm.server.api.openai.logprobs import LogprobWriter, prompt_logprobs
from snugllm.server.api.openai.protocol import ChatRequest, Conversation, Message
from snugllm.server.api.openai.replies import Choice, Generation
from snugllm.server.api.openai.sampling import sampling_params
from snugllm.server.api.openai.tool_choice import ToolUse, plan_tool_use
from snugllm.server.api.route import Reply
from snugllm.server.documents import is_empty
from snugllm.server.service import Service, reserve_request
from snugllm.text.tool_calls import CallReader, NamedCallReader


async def chat(service: Service, request: ChatRequest, ticket: Ticket) -> Reply:
    prompt, tool_use = await service.prepare(
        lambda: _prepare(service, request, ticket), ticket, has_media(request.messages)
    )
    choices = _Choices(service, request, prompt, tool_use)
    generation = Generation(service, request, [prompt], ticket, "chatcmpl", choices.word)
    if request.stream:
        return generation.stream("chat.completion.chunk")
    document = await generation.whole("chat.completion")
    for choice in document["choices"]:
        message = choice["message"] = choice.pop("delta")
        if "tool_calls" in message and is_empty(message["content"]):
            message["content"] = None
        # These belong to the prompt, so a whole reply has them once, at the top.
        for name in ("prompt_token_ids", "prompt_logprobs"):
            if name in choice:
                document[name] = choice.pop(name)
    return document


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
    variables = dict(request.chat_template_kwargs or {})
    if request.chat_template is not None and not service.settings.trust_request_chat_template:
        raise RequestError(
            "A request may bring its own chat_template only if the server was started with "
            "--trust-request-chat-template.",
            "chat_template",
        )
    if request.documents is not None:
        variables["documents"] = request.documents
    tools = [
        {"type": tool.type, "function": tool.function.model_dump(exclude_unset=True)}
        for tool in request.tools or ()
    ]
    prompt, add_special_tokens = service.engine.preparer.chat(
        [message.model_dump() for message in messages],
        chat_template=request.chat_template,
        content_format=service.settings.chat_template_content_format,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        tools=tools or None,
        chat_template_kwargs=variables,
    )
    if request.mm_processor_kwargs:
        prompt["mm_processor_kwargs"] = request.mm_processor_kwargs
    return prompt, add_special_tokens


def _prepare(
    service: Service, request: ChatRequest, ticket: Ticket
) -> tuple[Request, ToolUse | None]:
    engine, tokenizer = service.engine, service.tokenizer
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    num_logprobs = request.top_logprobs or 0 if request.logprobs else None
    params = sampling_params(
        request, engine.defaults, engine.plan.max_model_len, logprobs=num_logprobs
    )
    template = request.chat_template or tokenizer.template.source(with_tools=True) or ""
    tool_use = plan_tool_use(request, template, service.settings.tool_call_parser)
    if tool_use is not None and tool_use.constraint is not None:
        if request.structured_outputs is not None:
            raise RequestError(
                "structured_outputs cannot apply when tool_choice demands a call. Give only one.",
                "structured_outputs",
            )
        params.structured_outputs = tool_use.constraint
    elif tool_use is not None and tokenizer.token_to_id("<tool_call>") in tokenizer.special_ids:
        params.skip_special_tokens = False
    prompt, add_special_tokens = render(service, request, request.messages)
    prepared = engine.preparer.prepare(
        prompt | {"cache_salt": request.cache_salt},
        params,
        request.priority,
        {
            "add_special_tokens": add_special_tokens or request.add_special_tokens,
            "truncate_prompt_tokens": request.truncate_prompt_tokens,
        },
    )
    return reserve_request(ticket, prepared), tool_use


class _Choices:
    def __init__(
        self, service: Service, request: ChatRequest, prompt: Request, tool_use: ToolUse | None
    ) -> None:
        self._request, self._tool_use = request, tool_use
        self._writer = LogprobWriter(
            service.tokenizer, prompt.params.logprobs or 0, request.return_tokens_as_token_ids
        )
        self._readers: dict[int, CallReader | NamedCallReader | None] = {}

    def word(self, index: int, prompt: Request, delta: Delta) -> Iterator[Choice]:
        request, reason = self._request, delta.finish_reason
        if index not in self._readers:
            self._readers[index] = self._tool_use.new_reader() if self._tool_use else None
            yield self._opening(index, prompt, delta)
        news: dict[str, Any] = {"content": delta.text}
        if (reader := self._readers[index]) is not None:
            news = reader.feed(delta.text, final=reason is not None)
            # As at OpenAI, a call that the request named ends with "stop".
            if reason == "stop" and isinstance(reader, CallReader) and reader.num_calls:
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

    def _opening(self, index: int, prompt: Request, delta: Delta) -> Choice:
        request, last = self._request, self._request.messages[-1]
        role = "assistant" if request.add_generation_prompt else last.role
        news = {"role": role, "content": _text(last) if request.echo and last.role == role else ""}
        choice: Choice = {"index": index, "delta": news, "logprobs": None, "finish_reason": None}
        if delta.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(delta.prompt_logprobs)
        if request.return_token_ids and index == 0:
            choice["prompt_token_ids"] = prompt.prompt_token_ids.tolist()
        return choice


def _text(message: Message) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    texts = (part.get("text") if isinstance(part, dict) else part for part in message.content)
    return "\n".join(text for text in texts if isinstance(text, str))
