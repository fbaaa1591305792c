"""Logprobs in the forms that the two routes give them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from snugllm.engine.request import Logprobs
from snugllm.outputs import Logprob
from snugllm.text.tokenizer import Tokenizer

# JSON has no infinity, and this is what OpenAI sends instead.
_LEAST_LOGPROB = -9999.0


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None, num_top: int, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._num_top = num_top
        self._as_ids = as_ids

    def chat(self, token_ids: Sequence[int], steps: Sequence[Logprobs]) -> dict[str, Any]:
        content = []
        for token_id, step in zip(token_ids, steps, strict=True):
            ranked = sorted(step, key=lambda each: step[each].rank or 0)[: self._num_top]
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
            tops.append(None if step is None else self._by_name(step))
            offsets.append(offset)
            # Each character has one byte that is no continuation byte, even if tokens split it.
            offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes(token_id))
        columns = {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops}
        return columns | {"text_offset": offsets}, offset

    def _by_name(self, step: Logprobs) -> dict[str, float]:
        """Parts of characters all read as U+FFFD. The likeliest keeps the name."""
        named: dict[str, float] = {}
        for each, logprob in sorted(step.items(), key=lambda item: item[1].rank or 0):
            named.setdefault(self._name(each), _finite(logprob))
        return named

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


def _finite(logprob: Logprob) -> float:
    return max(_LEAST_LOGPROB, logprob.logprob)
