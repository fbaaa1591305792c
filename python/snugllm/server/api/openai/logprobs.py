"""Logprobs in the forms that the two routes give them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from snugllm.engine.request import Logprobs, Request
from snugllm.outputs import Logprob
from snugllm.server.api.openai.protocol import GenerationRequest
from snugllm.server.service import Service

# JSON has no infinity, and this is what OpenAI sends instead.
_LEAST_LOGPROB = -9999.0


class LogprobWriter:
    def __init__(self, service: Service, request: GenerationRequest, prompt: Request) -> None:
        self._tokenizer = service.engine.tokenizer
        self._num_top = None if prompt.params.logprob_token_ids else prompt.params.logprobs or 0
        asked = request.return_tokens_as_token_ids
        self._as_ids = service.settings.return_tokens_as_token_ids if asked is None else asked

    def chat(self, token_ids: Sequence[int], steps: Sequence[Logprobs]) -> dict[str, Any]:
        content = []
        for token_id, step in zip(token_ids, steps, strict=True):
            ranked = sorted(step, key=lambda each: _order(step[each]))[: self._num_top]
            top = [self._chat_entry(each, step[each]) for each in ranked]
            content.append(self._chat_entry(token_id, step[token_id]) | {"top_logprobs": top})
        return {"content": content}

    def completion(
        self, token_ids: Sequence[int], steps: Sequence[Logprobs | None], offset: int
    ) -> tuple[dict[str, Any], int]:
        """Also gives the offset of the text that follows."""
        tokens, values, tops, offsets = [], [], [], []
        for token_id, step in zip(token_ids, steps, strict=True):
            tokens.append(self._name(token_id))
            values.append(None if step is None else _finite(step[token_id]))
            tops.append(None if step is None else self._by_name(step, tokens[-1]))
            offsets.append(offset)
            # Each character has one byte that is no continuation byte, even if tokens split it.
            offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes(token_id))
        columns = {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops}
        return columns | {"text_offset": offsets}, offset

    def _by_name(self, step: Logprobs, own: str) -> dict[str, float]:
        """The actual token's `own` name is first, as in vLLM.

        Parts of characters all read as U+FFFD. The likeliest keeps the name.
        """
        named: dict[str, float] = {}
        for each, logprob in sorted(step.items(), key=lambda item: _order(item[1])):
            named.setdefault(self._name(each), _finite(logprob))
        return {own: named[own]} | named

    def _chat_entry(self, token_id: int, logprob: Logprob) -> dict[str, Any]:
        data = list(self._bytes(token_id))
        return {"token": self._name(token_id), "logprob": _finite(logprob), "bytes": data}

    def _name(self, token_id: int) -> str:
        if self._as_ids or self._tokenizer is None:
            return f"token_id:{token_id}"
        return self._bytes(token_id).decode(errors="replace")

    def _bytes(self, token_id: int) -> bytes:
        return b"" if self._tokenizer is None else self._tokenizer.token_bytes(token_id)


def prompt_logprobs(steps: Sequence[Logprobs | None]) -> list[dict[str, Any] | None]:
    """vLLM's own form."""
    return [
        None if step is None else {str(key): _described(each) for key, each in step.items()}
        for step in steps
    ]


def _described(logprob: Logprob) -> dict[str, Any]:
    return {
        "logprob": _finite(logprob),
        "rank": logprob.rank,
        "decoded_token": logprob.decoded_token,
    }


def _order(logprob: Logprob) -> tuple[float, int]:
    return -logprob.logprob, logprob.rank or 0


def _finite(logprob: Logprob) -> float:
    return max(_LEAST_LOGPROB, logprob.logprob)
