"""The routes of pooling models: OpenAI's embeddings, and vLLM's scores, ranks and classes."""

from __future__ import annotations

import base64
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, StrictInt, model_validator

from snugllm.arrays import Floats
from snugllm.engine.pooling.inputs import OPTIONS, InputReader, Tokenizing
from snugllm.engine.pooling.request import Input, PoolingRequest
from snugllm.errors import RequestError
from snugllm.pooling_params import PoolingParams
from snugllm.server.admission import Ticket
from snugllm.server.api.openai.protocol import ApiRequest, Message, Strings, TokenIds
from snugllm.server.api.route import Reply, Route
from snugllm.server.documents import merge
from snugllm.server.failures import ApiError
from snugllm.server.service import Service

# An input's objects, its result's, and its entry in the reply.
_INPUT_BYTES = 640
# A number in an array and in the reply, which is a little larger than its text while it grows.
_NUMBER_BYTES = {"float": 32, "base64": 11, "kept": 4}
# While one result is being written: Python's float, and two copies of its text.
_WRITING_BYTES = 80
_Chat = Annotated[list[Message], Field(min_length=1, fail_fast=True)]
_Chats = Annotated[list[_Chat], Field(fail_fast=True)]
_TokenLists = Annotated[list[TokenIds], Field(fail_fast=True)]
_OTHER_NAMES = {
    **dict.fromkeys(("text_1", "data_1"), "queries"),
    **dict.fromkeys(("text_2", "data_2", "items"), "documents"),
}


class _Pooled(ApiRequest):
    truncate_prompt_tokens: StrictInt | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool = True
    use_activation: bool | None = None
    priority: StrictInt = 0
    cache_salt: str | None = None
    """Nothing is cached, so there is nothing to keep apart."""
    request_id: str | None = Field(None, max_length=256)
    normalize: bool | None = None
    """vLLM's older name for `use_activation`."""
    padding: Literal["do_not_pad"] = "do_not_pad"
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @property
    def activates(self) -> bool | None:
        return self.normalize if self.use_activation is None else self.use_activation

    @property
    def variables(self) -> dict[str, Any]:
        """For the template."""
        named = {"add_generation_prompt", "continue_final_message", "instruction"}
        return self.model_dump(include=named, exclude_defaults=True) | self.chat_template_kwargs


class _Paired(_Pooled):
    max_tokens_per_query: StrictInt = 0
    max_tokens_per_doc: StrictInt = 0
    instruction: str | None = None


class ClassifyRequest(_Pooled):
    input: str | Strings | TokenIds | _TokenLists | _Chat | _Chats | None = Field(
        None, union_mode="left_to_right"
    )
    messages: _Chat | _Chats | None = Field(None, union_mode="left_to_right")
    add_generation_prompt: bool = False
    continue_final_message: bool = False


class EmbeddingRequest(ClassifyRequest):
    dimensions: StrictInt | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "little"


class AnyTaskRequest(EmbeddingRequest):
    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = None


class ScoreRequest(_Paired):
    queries: str | Strings
    documents: str | Strings

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, body: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in body.items() if value is not None}
        return {_OTHER_NAMES.get(name, name): value for name, value in given.items()}


class RerankRequest(_Paired):
    query: str
    documents: str | Strings
    top_n: StrictInt = Field(0, ge=0)
    return_documents: bool = True


async def embed(service: Service, request: EmbeddingRequest, ticket: Ticket) -> Reply:
    return await _vectors(service, request, ticket, "embed", "embedding", "embedding")


async def pool(service: Service, request: AnyTaskRequest, ticket: Ticket) -> Reply:
    return await _vectors(service, request, ticket, request.task, "pooling", "data")


async def classify(service: Service, request: ClassifyRequest, ticket: Ticket) -> Reply:
    labels = service.engine.require_pooling().pooling.labels

    def entry(probs: Floats) -> dict[str, Any]:
        return {"label": labels[probs.argmax()], "probs": probs.tolist(), "num_classes": len(probs)}

    params = PoolingParams(use_activation=request.activates, task="classify")
    inputs = await _read(service, request, ticket, "float", _singles(request, params))
    return await _listed(service, request, ticket, inputs, entry)


async def score(service: Service, request: ScoreRequest, ticket: Ticket) -> Reply:
    queries, documents = _several(request.queries), _several(request.documents)
    reply, scores = await _scores(service, request, ticket, queries, documents)
    for index, value in enumerate(scores):
        merge(reply, {"data": [{"index": index, "object": "score", "score": value}]})
    return reply


async def rerank(service: Service, request: RerankRequest, ticket: Ticket) -> Reply:
    documents = _several(request.documents)
    reply, scores = await _scores(service, request, ticket, [request.query], documents)
    for index in sorted(range(len(scores)), key=lambda it: -scores[it])[: request.top_n or None]:
        text = {"document": {"text": documents[index]}} if request.return_documents else {}
        result = {"index": index, **text, "relevance_score": scores[index]}
        ticket.hold_result(merge(reply, {"results": [result]}))
    return reply


_Source = Callable[[InputReader, Tokenizing], Iterable[Input]]


def _several(given: Any) -> list[Any]:
    is_one = isinstance(given, str) or (given and isinstance(given[0], int | Message))
    return [given] if is_one else given


def _singles(request: ClassifyRequest, params: PoolingParams) -> _Source:
    def inputs(reader: InputReader, how: Tokenizing) -> Iterable[Input]:
        if (request.input is None) == (request.messages is None):
            raise RequestError("Give either input or messages.", "input")
        given = request.input if request.messages is None else request.messages
        wanted, items = reader.wanted(params), _several(given)
        if not items:
            raise RequestError("input is empty. Give at least one text.", "input")
        # A chat template writes its own special tokens.
        is_framed = "add_special_tokens" in request.model_fields_set and how.add_special_tokens
        for index, item in enumerate(items):
            try:
                if isinstance(item, list) and item and isinstance(item[0], Message):
                    chat = [message.model_dump() for message in item]
                    yield reader.chat(chat, wanted, replace(how, add_special_tokens=is_framed))
                else:
                    yield reader.single(item, wanted, how)
            except RequestError as error:
                raise RequestError(f"input[{index}]: {error}", "input") from None

    return inputs


async def _read(
    service: Service, request: _Pooled, ticket: Ticket, form: str, source: _Source
) -> list[Input]:
    """Each input is counted with its result, so that one too many is refused before any runs."""
    reader = service.engine.require_pooling()
    if request.chat_template is not None and not service.settings.trust_request_chat_template:
        raise RequestError(
            "A request may bring its own chat_template only if the server was started with "
            "--trust-request-chat-template.",
            "chat_template",
        )
    options = request.model_dump(include=set(OPTIONS)), request.chat_template, request.variables

    def work() -> list[Input]:
        service.engine.preparer.check_priority(request.priority)
        inputs, largest = [], 0
        for each in source(reader, reader.tokenizing(*options)):
            growth, largest = max(0, each.num_floats - largest), max(largest, each.num_floats)
            held = _INPUT_BYTES + each.token_ids.nbytes + each.num_floats * _NUMBER_BYTES[form]
            ticket.reserve(held + growth * _WRITING_BYTES)
            inputs.append(each)
        return inputs

    return await service.prepare(work, ticket)


async def _results(
    service: Service, request: _Pooled, ticket: Ticket, inputs: list[Input]
) -> AsyncGenerator[Floats, None]:
    """In the inputs' order. Closing the generator stops the work."""
    metrics, reason, done = service.metrics, "abort", 0
    job = PoolingRequest(inputs, request.priority, ticket.adapter)
    try:
        with service.async_engine.submit([job]) as stream:
            async for arrived in stream:
                for _, delta in arrived:
                    if delta.error is not None:
                        reason = "error"
                        raise ApiError.of(delta.error)
                    for result in delta.pooled:
                        metrics.counters["prompt_tokens"].inc(len(inputs[done].token_ids))
                        done += 1
                        yield result
        reason, seconds = "stop", time.monotonic() - ticket.arrival_time
        metrics.histograms["e2e_request_latency_seconds"].observe(seconds)
    finally:
        metrics.finished[reason].inc()


def _reply(service: Service, request: _Pooled, inputs: list[Input]) -> dict[str, Any]:
    count = sum(len(each.token_ids) for each in inputs)
    return {
        "id": f"embd-{request.request_id or uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "model": request.model or service.names[0],
        "usage": {"prompt_tokens": count, "total_tokens": count, "completion_tokens": 0},
    }


async def _listed(
    service: Service,
    request: _Pooled,
    ticket: Ticket,
    inputs: list[Input],
    entry: Callable[[Floats], dict[str, Any]],
) -> dict[str, Any]:
    reply, index = _reply(service, request, inputs), 0
    async with aclosing(_results(service, request, ticket, inputs)) as results:
        async for result in results:
            merge(reply, {"data": [{"index": index, **entry(result)}]})
            index += 1
    return reply


async def _vectors(
    service: Service, request: EmbeddingRequest, ticket: Ticket, task: Any, kind: str, key: str
) -> Reply:
    order = {"native": "=", "little": "<", "big": ">"}[request.endianness]
    dtype = np.dtype(request.embed_dtype).newbyteorder(order)  # type: ignore[arg-type]

    def entry(vector: Floats) -> dict[str, Any]:
        if request.encoding_format == "float":
            return {"object": kind, key: vector.tolist()}
        return {"object": kind, key: base64.b64encode(vector.astype(dtype).tobytes()).decode()}

    params = PoolingParams(
        use_activation=request.activates, dimensions=request.dimensions, task=task
    )
    form = request.encoding_format
    inputs = await _read(service, request, ticket, form, _singles(request, params))
    return await _listed(service, request, ticket, inputs, entry)


async def _scores(
    service: Service, request: _Pooled, ticket: Ticket, queries: list[str], documents: list[str]
) -> tuple[dict[str, Any], list[float]]:
    params = PoolingParams(use_activation=request.activates)
    inputs = await _read(
        service, request, ticket, "kept", lambda it, how: it.pairs(queries, documents, params, how)
    )
    async with aclosing(_results(service, request, ticket, inputs)) as stream:
        results = [each async for each in stream]
    reader = service.engine.require_pooling()
    scores = await service.prepare(lambda: reader.scores(len(queries), results), ticket)
    return _reply(service, request, inputs), scores


_SCORE = Route(ScoreRequest, score, in_batches=True)
_RERANK = Route(RerankRequest, rerank, in_batches=True)
ROUTES = {
    "/v1/embeddings": Route(EmbeddingRequest, embed, in_batches=True),
    "/classify": Route(ClassifyRequest, classify, in_batches=True),
    "/pooling": Route(AnyTaskRequest, pool, in_batches=True),
    **dict.fromkeys(("/score", "/v1/score"), _SCORE),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _RERANK),
}
