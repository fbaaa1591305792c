"""POST /v1/completions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from snugllm.engine.request import Delta, Logprobs, Request
from snugllm.errors import RequestError
from snugllm.scope import scope_of
from snugllm.server.admission import Ticket
from snugllm.server.api.openai.logprobs import LogprobWriter, prompt_logprobs
from snugllm.server.api.openai.protocol import CompletionRequest
from snugllm.server.api.openai.replies import Choice, Generation
from snugllm.server.api.openai.sampling import sampling_params
from snugllm.server.api.route import Reply
from snugllm.server.service import Service, reserve_request


async def complete(service: Service, request: CompletionRequest, ticket: Ticket) -> Reply:
    prompts = await service.prepare(lambda: _prepare(service, request, ticket), ticket)
    choices = _Choices(service, request, prompts[0])
    generation = Generation(service, request, prompts, ticket, "cmpl", choices.word)
    if request.stream:
        return generation.stream("text_completion")
    return await generation.whole("text_completion")


def _prepare(service: Service, request: CompletionRequest, ticket: Ticket) -> list[Request]:
    engine = service.engine
    values: dict[str, Any] = {"max_tokens": 16, "logprobs": request.logprobs}
    if request.echo and request.logprobs is not None and request.prompt_logprobs is None:
        values["prompt_logprobs"] = request.logprobs
    only_scores = request.echo and request.max_tokens == 0
    if only_scores and (request.logprob_token_ids or request.use_beam_search):
        raise RequestError("This asks about tokens, but max_tokens=0 gives none.", "max_tokens")
    sampled = request.model_copy(update={"max_tokens": 1}) if only_scores else request
    params = sampling_params(sampled, engine.defaults, engine.plan.max_model_len, **values)
    decoding = engine.preparer.decoding(params)
    given = request.prompt
    if given == []:
        raise RequestError("The prompt is empty. Give it at least one token.", "prompt")
    several = isinstance(given, list) and not isinstance(given[0], int)
    tokenization = {
        "add_special_tokens": request.add_special_tokens,
        "truncate_prompt_tokens": request.truncate_prompt_tokens,
        "truncation_side": request.truncation_side,
    }
    prompts: list[Request] = []
    scope = scope_of(request.cache_salt)
    for each in given if several else [given]:
        key = "prompt" if isinstance(each, str) else "prompt_token_ids"
        prompt = {key: each, "cache_salt": scope}
        prepared = engine.preparer.prepare(prompt, decoding, request.priority, tokenization)
        prompts.append(reserve_request(ticket, prepared, first=not prompts))
    return prompts


class _Choices:
    def __init__(self, service: Service, request: CompletionRequest, first: Request) -> None:
        self._request = request
        self._tokenizer = service.engine.tokenizer
        self._writer = LogprobWriter(service, request, first)
        self._offsets: dict[int, int] = {}
        # Only a prompt's first completion brings its scores, and it need not be the first to run.
        self._scores: dict[int, tuple[list[Logprobs | None], int]] = {}
        self._waiting: dict[int, list[tuple[int, Delta]]] = {}

    def word(self, index: int, prompt: Request, delta: Delta) -> Iterator[Choice]:
        position = index // self._request.n
        if delta.prompt_logprobs is not None:
            self._scores[position] = (delta.prompt_logprobs, self._request.n)
        self._waiting.setdefault(position, []).append((index, delta))
        scored = index in self._offsets or position in self._scores
        if scored or prompt.params.prompt_logprobs is None:
            for ready_index, ready in self._waiting.pop(position):
                yield self._choice(ready_index, prompt, ready)

    def _choice(self, index: int, prompt: Request, delta: Delta) -> Choice:
        request = self._request
        choice: Choice = {
            "index": index,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            **dict.fromkeys(("token_ids", "prompt_token_ids", "prompt_logprobs")),
        }
        token_ids = list(delta.token_ids)
        steps: list[Logprobs | None] = list(delta.logprobs or ())
        if request.return_token_ids:
            choice["token_ids"] = token_ids
        if index not in self._offsets:
            self._offsets[index] = 0
            scores = self._prompt_scores(index // request.n, prompt)
            if request.prompt_logprobs is not None:
                choice["prompt_logprobs"] = prompt_logprobs(scores)
            if request.return_token_ids:
                choice["prompt_token_ids"] = prompt.prompt_token_ids.tolist()
            if request.echo:
                choice["text"] = self._prompt_text(prompt) + delta.text
                token_ids, steps = prompt.prompt_token_ids.tolist() + token_ids, scores + steps
        if request.logprobs is not None:
            choice["logprobs"], self._offsets[index] = self._writer.completion(
                token_ids, steps, self._offsets[index]
            )
        return choice

    def _prompt_scores(self, position: int, prompt: Request) -> list[Logprobs | None]:
        if prompt.params.prompt_logprobs is None:
            return []
        scores, num_readers = self._scores.pop(position)
        if num_readers > 1:
            self._scores[position] = (scores, num_readers - 1)
        return scores

    def _prompt_text(self, prompt: Request) -> str:
        if prompt.prompt is not None and self._request.truncate_prompt_tokens is None:
            return prompt.prompt
        return "" if self._tokenizer is None else self._tokenizer.decode(prompt.prompt_token_ids)
