"""How the tokens of one request are chosen, and when they stop."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from snugllm.config import kinds
from snugllm.config.kinds import Count, Number, Several, boolean
from snugllm.errors import RequestError

MAX_COMPLETIONS = 16384
_MAX_LOGPROB_TOKEN_IDS = 128
_MAX_PATTERN_SIZE = 1024
_MIN_TEMPERATURE = 0.01
_HUGE = 1e30


class UnsetFloat(float):
    """A default, which a speech model replaces. It stays marked through copies."""


class UnsetInt(int):
    """The same, for a whole number."""


def is_given(value: object) -> bool:
    return not isinstance(value, UnsetFloat | UnsetInt)


class RequestOutputKind(Enum):
    """What each output of a stream holds: everything so far, only what is new, or only the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class StructuredOutputsParams:
    """A constraint on the output. Exactly one of the first five fields, or the last, is set."""

    json: str | dict[str, Any] | None = None
    """A JSON schema."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None
    """The JSON of `structures` and `triggers`."""

    def __post_init__(self) -> None:
        constraints = (self.json, self.regex, self.choice, self.grammar, self.json_object or None)
        if sum(each is not None for each in (*constraints, self.structural_tag)) != 1:
            raise RequestError(
                "structured_outputs takes exactly one of json, regex, choice, grammar, json_object "
                "and structural_tag.",
                "structured_outputs",
            )


@dataclass
class RepetitionDetectionParams:
    """Ends an output that closes with `min_count` copies of one run of tokens."""

    max_pattern_size: int = 0
    """0 turns it off."""
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        _check(self, "max_pattern_size", Count(0, _MAX_PATTERN_SIZE))
        _check(self, "min_pattern_size", Count(0, self.max_pattern_size))
        _check(self, "min_count", Count(2 if self.max_pattern_size else 0, 2**31))


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    """Beams are ranked by their raw logprobs at any temperature, as in vLLM."""
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        own: dict[str, kinds.Kind] = {"beam_width": _KINDS["n"], "length_penalty": Number(-10, 10)}
        for field in dataclasses.fields(self):
            _check(self, field.name, (_KINDS | own)[field.name])


@dataclass
class SamplingParams:
    """vLLM's sampling parameters. docs/python-api.md describes each.

    They are checked when the object is made, and again when a request uses it.
    """

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = UnsetFloat(1)
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = UnsetInt(16)
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    logprob_token_ids: Sequence[int] | None = None
    thinking_token_budget: int | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    skip_reading_prefix_cache: bool = False
    stream_interval: int = 1
    # These are for vLLM's own speed and plugins, and change nothing here.
    flat_logprobs: bool = False
    skip_clone: bool = False
    extra_args: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None:
                setattr(self, name, _when_none(name, field.default))
            elif is_given(value):
                _check(self, name, _KINDS[name])
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        if self.seed == -1:
            self.seed = None
        if self.temperature == 0:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0
        else:
            self.temperature = max(self.temperature, _MIN_TEMPERATURE)
        self._check_combinations()

    def clone(self) -> SamplingParams:
        return copy.deepcopy(self)

    def _check_combinations(self) -> None:
        if self.temperature == 0 and self.n > 1:
            raise RequestError(
                f"n={self.n} with temperature=0 would give the same text {self.n} times. "
                "Set n=1, or a temperature above 0.",
                "n",
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}). "
                "Raise max_tokens.",
                "min_tokens",
            )
        if len(self.logprob_token_ids or ()) > _MAX_LOGPROB_TOKEN_IDS:
            raise RequestError(
                f"logprob_token_ids takes at most {_MAX_LOGPROB_TOKEN_IDS} tokens.",
                "logprob_token_ids",
            )
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True. Use stop_token_ids.", "stop")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError(
                "allowed_token_ids is empty, which allows nothing. Use None to allow every token.",
                "allowed_token_ids",
            )


def _check(params: object, name: str, kind: kinds.Kind) -> None:
    value = getattr(params, name)
    try:
        setattr(params, name, kind(value))
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(kinds.explain(name, value, error), name) from None


def _when_none(name: str, default: object) -> object:
    if name in ("stop", "stop_token_ids", "bad_words"):
        return []
    return None if name == "max_tokens" else default


def _phrases(value: object) -> list[str]:
    phrases = Several(lambda each: each)(value)
    if not all(isinstance(each, str) and each for each in phrases):
        raise ValueError("must be a string or a list of strings, none of them empty")
    return list(phrases)


def _token_ids(value: object) -> list[int]:
    try:
        return list(Several(Count(0))(value))
    except ValueError:
        raise ValueError("must be a list of token ids") from None


def _bias(value: object) -> float:
    """Infinities become the largest bias that still leaves the logits finite."""
    if isinstance(value, float) and abs(value) > _HUGE:
        return math.copysign(_HUGE, value)
    return Number(-_HUGE, _HUGE)(value)


def _logit_bias(value: object) -> dict[int, float]:
    try:
        if isinstance(value, Mapping):
            return {Count(0)(key): _bias(bias) for key, bias in value.items()}
    except ValueError:
        pass
    raise ValueError("must map token ids to numbers")


def _num_logprobs(value: object) -> int:
    return Count(0, minus_one="all")(1 if value is True else value)


def _record(kind: type[Any]) -> kinds.Kind:
    """A private copy of a dataclass, which may come as a dict."""
    names = [field.name for field in dataclasses.fields(kind)]

    def read(value: Any) -> Any:
        if isinstance(value, kind):
            return dataclasses.replace(value)
        if isinstance(value, Mapping) and set(value) <= set(names):
            return kind(**value)
        raise ValueError(f"must be a {kind.__name__} or a dict of {', '.join(names)}")

    return read


_KINDS: dict[str, kinds.Kind] = {
    "n": Count(1, MAX_COMPLETIONS),
    "presence_penalty": Number(-2, 2),
    "frequency_penalty": Number(-2, 2),
    "repetition_penalty": Number(0, _HUGE, exclusive=True),
    "temperature": Number(0, 2),
    "top_p": Number(0, 1, exclusive=True),
    "top_k": Count(-1),
    "min_p": Number(0, 1),
    "seed": Count(-(2**63), 2**64 - 1),
    "stop": _phrases,
    "stop_token_ids": _token_ids,
    "ignore_eos": boolean,
    "max_tokens": Count(1, 2**63 - 1),
    "min_tokens": Count(0),
    "logprobs": _num_logprobs,
    "prompt_logprobs": _num_logprobs,
    "detokenize": boolean,
    "skip_special_tokens": boolean,
    "spaces_between_special_tokens": boolean,
    "include_stop_str_in_output": boolean,
    "output_kind": RequestOutputKind,
    "structured_outputs": _record(StructuredOutputsParams),
    "logit_bias": _logit_bias,
    "allowed_token_ids": _token_ids,
    "bad_words": _phrases,
    "logprob_token_ids": _token_ids,
    "thinking_token_budget": Count(0, minus_one="no limit"),
    "repetition_detection": _record(RepetitionDetectionParams),
    "skip_reading_prefix_cache": boolean,
    "stream_interval": Count(1),
    "flat_logprobs": boolean,
    "skip_clone": boolean,
    "extra_args": kinds.mapping,
}
