"""What a request gives back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

from snugllm.arrays import Floats
from snugllm.lora.request import LoRARequest


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    """1 is the likeliest token."""
    decoded_token: str | None = None


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` completions."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    """`stop`, `length`, `repetition`, `abort` or `error`."""
    stop_reason: int | str | None = None
    """The stop string or token that ended it, or the message of an error. None for the EOS."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """When things happened. `arrival_time` is on `time.time()`, the rest on `time.monotonic()`."""

    arrival_time: float = 0.0
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    num_generation_tokens: int = 0

    @property
    def first_token_latency(self) -> float:
        return self.first_token_ts - self.queued_ts


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    num_cached_tokens: int = 0
    lora_request: LoRARequest | None = None


@dataclass(slots=True, eq=False)
class PoolingOutput:
    data: Floats
    """A vector, or one for each token."""


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float


_Pooled = TypeVar("_Pooled")


@dataclass
class PoolingRequestOutput(Generic[_Pooled]):
    request_id: str
    outputs: _Pooled
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """What `LLM.embed` gives for each prompt."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """What `LLM.classify` gives for each prompt."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """What `LLM.score` gives for each pair."""
