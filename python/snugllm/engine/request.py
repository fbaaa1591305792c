"""What goes into the engine, and what each step gives back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from snugllm.arrays import Floats, Ints
from snugllm.outputs import Logprob
from snugllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from snugllm.media.prompt import MediaPrompt
    from snugllm.text.grammar import Constraint
    from snugllm.text.replies.preamble import Preamble
    from snugllm.weights.adapter import Adapter

Logprobs = dict[int, Logprob]

FITTED_CONTEXT = "fitted context"
"""How the `stop_reason` of an answer begins that a larger budget would have let go on."""


@dataclass(frozen=True, slots=True)
class Decoding:
    """Sampling parameters, checked against one model. Many requests may share one."""

    params: SamplingParams
    """A private copy, in which -1 logprobs has become the size of the vocabulary."""
    stop_token_ids: Sequence[int]
    masked_until_min_tokens: Sequence[int]
    bad_words: Sequence[Sequence[int]]
    grammar: Constraint | Preamble | None
    copied_bytes: int
    """What each sequence's copy of the lists takes in the sampler and the scheduler."""
    kept_token_ids: frozenset[int] = frozenset()
    """Special tokens that stay in the text whatever `params` say, for a parser to read."""


@dataclass(frozen=True, slots=True)
class Request:
    """A prompt that the engine is sure to accept."""

    prompt: str | None
    prompt_token_ids: Ints
    decoding: Decoding
    max_tokens: int
    """Cut to what the context leaves."""
    priority: int = 0
    cache_salt: str | None = None
    """The scope of the caller's key and salt."""
    media: MediaPrompt | None = None
    adapter: Adapter | None = None
    adapter_slot: int = 0
    """Given by the engine, once the adapter is in memory."""
    cut_reason: str | None = None
    """The stop reason at `max_tokens`, if a context that was fitted to memory is what set that."""
    spare_seed: int | None = None
    """Used if `params` have none. Without either, the engine draws one."""

    @property
    def params(self) -> SamplingParams:
        return self.decoding.params


@dataclass(slots=True)
class Delta:
    """What one step added to one of a request's completions."""

    request_id: str
    index: int = 0
    text: str = ""
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Logprobs] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    finished: bool = False
    """Whether this is the request's last delta."""
    error: Exception | None = None
    """Why the request failed. It ends every completion that was still open."""
    prompt_logprobs: list[Logprobs | None] | None = None
    """Given once."""
    num_cached_tokens: int = 0
    scheduled_time: float = 0.0
    """When the request first ran, on `time.monotonic()`."""
    pooled: Sequence[Floats] = ()
    """For a pooling request: the results of its next inputs."""

    @classmethod
    def failure(cls, request_id: str, error: Exception) -> Delta:
        return cls(
            request_id, finish_reason="error", stop_reason=str(error), finished=True, error=error
        )
