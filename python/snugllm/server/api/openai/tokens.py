"""POST /tokenize and /detokenize."""

from __future__ import annotations

from typing import Any

from snugllm.errors import RequestError
from snugllm.sampling_params import SamplingParams
from snugllm.server.admission import Ticket
from snugllm.server.api.openai.chat import has_media, render
from snugllm.server.api.openai.protocol import ChatRequest, DetokenizeRequest, TokenizeRequest
from snugllm.server.api.route import Reply
from snugllm.server.documents import merge
from snugllm.server.service import Service

# Clients count texts that are longer than the context, so these routes have no limit of their own
# but memory: the tokenizer's working space for each byte of text, and for each token.
_ENCODING_BYTES = 120
_DECODING_BYTES = 160


async def tokenize(service: Service, request: TokenizeRequest, ticket: Ticket) -> Reply:
    if (request.prompt is None) == (request.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")

    def work() -> dict[str, Any]:
        token_ids = _encode(service, request, ticket)
        reply: dict[str, Any] = {}
        texts = service.tokenizer.convert_ids_to_tokens
        fields = {
            "count": len(token_ids),
            "max_model_len": service.engine.plan.max_model_len,
            "tokens": token_ids,
            "token_strs": texts(token_ids) if request.return_token_strs else None,
        }
        ticket.hold_result(merge(reply, fields))
        return reply

    return await service.prepare(work, ticket, has_media(request.messages or ()))


async def detokenize(service: Service, request: DetokenizeRequest, ticket: Ticket) -> Reply:
    def work() -> dict[str, Any]:
        size = max(len(service.tokenizer), service.engine.preparer.vocab_size)
        if (largest := max(request.tokens, default=0)) >= size:
            raise RequestError(
                f"Token id {largest} is outside the vocabulary, which ends at {size - 1}.", "tokens"
            )
        ticket.reserve(len(request.tokens) * _DECODING_BYTES)
        return {"prompt": service.tokenizer.decode(request.tokens)}

    return await service.prepare(work, ticket)


async def count_chat(service: Service, request: ChatRequest, ticket: Ticket) -> int:
    """The tokens of its prompt, which may be longer than the context."""

    def work() -> int:
        prompt, special = render(service, request, request.messages)
        return len(_token_ids(service, prompt, special or request.add_special_tokens, ticket))

    return await service.prepare(work, ticket, has_media(request.messages))


def _encode(service: Service, request: TokenizeRequest, ticket: Ticket) -> list[int]:
    prompt: dict[str, Any] = {"prompt": request.prompt}
    special = True
    if request.messages is not None:
        prompt, special = render(service, request, request.messages)
    if request.add_special_tokens is not None:
        special = request.add_special_tokens
    return _token_ids(service, prompt, special, ticket)


def _token_ids(
    service: Service, prompt: dict[str, Any], special: bool, ticket: Ticket
) -> list[int]:
    if "multi_modal_data" in prompt:
        options = {"add_special_tokens": special}
        prepared = service.engine.preparer.prepare(prompt, SamplingParams(), 0, options)
        return list(prepared.prompt_token_ids.tolist())
    ticket.reserve(len(prompt["prompt"].encode()) * _ENCODING_BYTES)
    return service.tokenizer.encode(prompt["prompt"], special)
