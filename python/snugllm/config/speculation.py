"""vLLM's `speculative_config`, checked."""

from collections.abc import Mapping
from typing import Any

from snugllm.config import kinds
from snugllm.config.kinds import Choice, Count, boolean, text
from snugllm.config.spelling import did_you_mean
from snugllm.errors import ConfigError
from snugllm.record import record

SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
"""Engine arguments that each stand for one key."""

_METHODS = Choice(
    ("ngram", "draft_model", "mtp"),
    {"[ngram]": "ngram", "ngram_gpu": "ngram", "qwen3_5_mtp": "mtp", "qwen3_next_mtp": "mtp"},
)
_SHARED_KEYS: dict[str, kinds.Kind] = {
    "method": _METHODS,
    "model": text,
    "num_speculative_tokens": Count(1, 64),
}
_OWN_KEYS: dict[str, dict[str, kinds.Kind]] = {
    "ngram": {"prompt_lookup_min": Count(1, 256), "prompt_lookup_max": Count(1, 256)},
    "draft_model": {
        **dict.fromkeys(("revision", "quantization", "kv_cache_dtype"), text),
        "max_model_len": Count(2),
        "enforce_eager": boolean,
        "draft_tensor_parallel_size": Count(1, 1),
    },
    "mtp": {},
}
_DEFAULT_TOKENS = {"ngram": 15, "draft_model": 7, "mtp": 3}
_DEFAULT_LOOKUP = 1, 6


@record
class Speculation:
    method: str
    most_tokens: int
    lookup: range
    """For `ngram`: the lengths of the endings that are looked up."""
    draft: Mapping[str, Any]
    """For `draft_model`: the engine arguments in which it differs."""


def parse_speculation(config: Mapping[str, Any] | None) -> Speculation | None:
    if config is None:
        return None
    given = {key: value for key, value in config.items() if value is not None}
    if given.get("model") in ("ngram", "[ngram]"):
        given.setdefault("method", given.pop("model"))
    if "method" not in given and "model" not in given:
        raise ConfigError(
            "speculative_config names neither a method nor a draft model. Give one, as in "
            "{'method': 'ngram', 'num_speculative_tokens': 8}."
        )
    method = _checked("method", given.pop("method", "draft_model"), _METHODS)
    known = _SHARED_KEYS | _OWN_KEYS[method]
    if (method == "draft_model") != ("model" in given):
        cure = "Remove 'model'" if "model" in given else "Name it under 'model'"
        raise ConfigError(f"In speculative_config, only draft_model has a model. {cure}.")
    for key in given.keys() - known.keys():
        hint = did_you_mean(key, known) or f" It takes {', '.join(known)}."
        raise ConfigError(f"speculative_config has no key {key!r} for {method}.{hint}")
    values = {key: _checked(key, value, known[key]) for key, value in given.items()}
    most_tokens = values.pop("num_speculative_tokens", _DEFAULT_TOKENS[method])
    values.pop("draft_tensor_parallel_size", None)
    shortest, longest = values.pop("prompt_lookup_min", 0), values.pop("prompt_lookup_max", 0)
    longest = longest or max(shortest, _DEFAULT_LOOKUP[1])
    shortest = shortest or min(longest, _DEFAULT_LOOKUP[0])
    if shortest > longest:
        raise ConfigError(
            f"In speculative_config, prompt_lookup_min ({shortest}) is above prompt_lookup_max "
            f"({longest}). Swap them."
        )
    return Speculation(method, most_tokens, range(shortest, longest + 1), values)


def _checked(key: str, value: object, kind: kinds.Kind) -> Any:
    try:
        return kind(value)
    except ValueError as error:
        raise ConfigError(kinds.explain(f"speculative_config's {key}", value, error)) from None
