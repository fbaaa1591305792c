"""The forms in which a prompt may be given."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from snugllm.config.spelling import did_you_mean
from snugllm.errors import RequestError

Prompt = str | Sequence[int] | Mapping[str, Any]


class _Options(TypedDict, total=False):
    cache_salt: str
    multi_modal_data: Mapping[str, Any]
    multi_modal_uuids: Mapping[str, Any]
    mm_processor_kwargs: Mapping[str, Any]
    media_io_kwargs: Mapping[str, Any]


class TextPrompt(_Options):
    prompt: str


class TokensPrompt(_Options):
    prompt_token_ids: Sequence[int]


_PROMPT_KEYS = sorted({*TextPrompt.__annotations__, *TokensPrompt.__annotations__})


def prompt_fields(prompt: Prompt) -> Mapping[str, Any]:
    """Any form of prompt as the dict form."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list | tuple | np.ndarray):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        raise RequestError(
            "A prompt must be a string, or a dict with 'prompt' or 'prompt_token_ids', "
            f"not {type(prompt).__name__}.",
            "prompt",
        )
    if "role" in prompt:
        raise RequestError("This prompt is a chat message. Send conversations to chat().", "prompt")
    if "encoder_prompt" in prompt:
        prompt = _join_encoder_and_decoder(prompt)
    check_keys(prompt, _PROMPT_KEYS, "A prompt")
    for name in ("prompt", "cache_salt"):
        if not isinstance(prompt.get(name), str | None):
            raise RequestError(f"{name!r} must be a string.", name)
    if all(prompt.get(key) is None for key in ("prompt", "prompt_token_ids", "multi_modal_data")):
        raise RequestError("A prompt dict needs 'prompt' or 'prompt_token_ids'.", "prompt")
    return prompt


def with_processor_kwargs(prompt: Prompt, call_wide: Mapping[str, Any]) -> dict[str, Any]:
    """The prompt's own `mm_processor_kwargs` win over those of its call."""
    fields = prompt_fields(prompt)
    merged = _merged(call_wide, fields.get("mm_processor_kwargs") or {})
    return {**fields, "mm_processor_kwargs": merged}


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}


def _join_encoder_and_decoder(prompt: Mapping[str, Any]) -> Mapping[str, Any]:
    """vLLM's explicit form for Whisper: the encoder's prompt has the audio, and no text."""
    rest = dict(prompt)
    media = dict(prompt_fields(rest.pop("encoder_prompt")))
    if media.pop("prompt", None) or "prompt_token_ids" in media:
        raise RequestError("The encoder reads only audio. Move text to decoder_prompt.", "prompt")
    return {**media, **prompt_fields(rest.pop("decoder_prompt", None) or ""), **rest}


def check_keys(given: Mapping[str, Any], known: Collection[str], what: str) -> None:
    for key in given:
        if key not in known:
            hint = did_you_mean(key, known) or f" It takes {', '.join(known)}."
            raise RequestError(f"{what} has no key {key!r:.80}.{hint}")
