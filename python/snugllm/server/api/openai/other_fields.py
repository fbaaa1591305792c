"""What becomes of a field that a request has and the API does not."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Collection, Mapping
from typing import Any

from snugllm.errors import RequestError

logger = logging.getLogger(__name__)

_MAX_UNKNOWN_FIELDS = 64

# Bookkeeping and hints, which cannot change a result.
_HARMLESS = frozenset(
    {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "keep_alive"),
        *("guided_decoding_backend", "stream_options", "stream_interval", "session_id"),
        *("stream_include_usage", "stream_continuous_usage_stats"),
    }
)

# Fields of OpenAI's, vLLM's and other servers' that change the result, and the values that do not.
_NOT_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "function_call": ("none",),
    "reasoning_effort": ("none",),
    "include_reasoning": (True,),
    "verbosity": ("medium",),
    "chunking_strategy": ("auto",),
    "typical_p": (1,),
    "tfs_z": (1,),
    "repeat_penalty": (1,),
    "num_beams": (1,),
    "truncation_side": ("left",),
    **dict.fromkeys(
        (
            *("suffix", "functions", "audio", "web_search_options", "reasoning", "thinking"),
            *("use_beam_search", "early_stopping", "logits_processors", "prompt_embeds"),
            *("logprob_token_ids", "vllm_xargs", "kv_transfer_params", "structural_tag"),
            *("guided_whitespace_pattern", "repetition_detection", "thinking_token_budget"),
            *("lora_request", "lora", "media_io_kwargs", "grammar", "json_schema", "regex"),
            *("n_predict", "max_new_tokens", "mirostat", "dynatemp_range", "dry_multiplier"),
            *("xtc_probability", "top_a", "top_n_sigma", "no_repeat_ngram_size", "samplers"),
            *("timestamp_granularities", "timestamp_granularities[]", "include", "include[]"),
            *("to_language", "hotwords", "options", "format", "stop_sequences", "system"),
            # Fields of one route that were sent to another.
            *("messages", "prompt", "tools", "tool_choice", "top_logprobs", "chat_template"),
        ),
        (),
    ),
}

_reported: set[str] = set()


def check_other_fields(body: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuses a field that would change the result, or looks like a slip for one that would."""
    others = [name for name in body if name not in known and name not in _HARMLESS]
    if len(others) > _MAX_UNKNOWN_FIELDS:
        raise RequestError(f"The request has {len(others)} fields that this route does not know.")
    for name in others:
        if name in _NOT_IMPLEMENTED:
            if body[name] and body[name] not in _NOT_IMPLEMENTED[name]:
                raise RequestError(
                    f"This route does not implement {name}, and the result would not be what you "
                    "asked for. Leave it out.",
                    name,
                )
        elif close := difflib.get_close_matches(name[:64].lower(), known, n=1, cutoff=0.85):
            raise RequestError(f"Unknown field {name[:64]!r}. Did you mean {close[0]!r}?", name)
        elif name[:64] not in _reported and len(_reported) < _MAX_UNKNOWN_FIELDS:
            _reported.add(name[:64])
            logger.warning("Requests carry the unknown field %r, which has no effect.", name[:64])
