"""Checks and tokenizes requests. Keeps no state, so that any thread may call it."""

from __future__ import annotations

import dataclasses
import numbers
import uuid
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from snugllm.arrays import Ints
from snugllm.config import EngineArgs, ModelConfig
from snugllm.engine.chat import chat_prompt
from snugllm.engine.request import FITTED_CONTEXT, Decoding, Request
from snugllm.errors import RequestError
from snugllm.memory.pricing.runtime import grammar_shares, settings_bytes
from snugllm.sampling_params import SamplingParams
from snugllm.scope import scope_of
from snugllm.text.control_tokens import unguarded
from snugllm.text.messages import Message
from snugllm.text.prompts import Prompt, check_keys, prompt_fields
from snugllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from snugllm.media.pipeline import Media
    from snugllm.memory import MemoryPlan

_TOKENIZATION_KEYS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
_CUT_TOKENS = 64
_MAX_STOP_STRINGS, _MAX_STOP_CHARS = 64, 1024
_MAX_BAD_WORDS, _MAX_BAD_WORD_CHARS = 1024, 65536


class Preparer:
    def __init__(
        self,
        args: EngineArgs,
        config: ModelConfig,
        plan: MemoryPlan,
        tokenizer: Tokenizer | None,
        media: Media,
    ) -> None:
        self._serving = plan.max_queued_bytes > 0
        self._args = args
        self._config = config
        self._plan = plan
        self._tokenizer = tokenizer
        self._media = media
        self._max_model_len = plan.max_model_len
        self.vocab_size = plan.model().vocab_size
        own = () if tokenizer is None else (tokenizer.eos_token_id,)
        ids = dict.fromkeys((*own, *config.eos_token_ids))
        self.eos_token_ids = [i for i in ids if i is not None and 0 <= i < self.vocab_size]
        """The first is the tokenizer's own."""
        self.grammars = None
        if tokenizer is not None:
            from snugllm.text.grammar import Grammars

            sizes = grammar_shares(self.vocab_size, plan.structured_outputs_bytes)
            self.grammars = Grammars(tokenizer, self.vocab_size, self.eos_token_ids, *sizes)

    def release(self) -> None:
        """Ends the workers that nothing is using."""
        if self.grammars is not None:
            self.grammars.release()

    def require_generation(self) -> None:
        if self._config.pooling:
            raise RequestError(
                f"{self._config.name} runs as a pooling model, which writes no text. Use embed, "
                "score or classify, or in the server /v1/embeddings, /rerank or /classify."
            )

    def require_tokenizer(self, purpose: str, param: str | None = None) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                f"{purpose} needs the tokenizer, which skip_tokenizer_init=True left out. "
                "Work with token ids, or start the engine without that argument.",
                param,
            )
        return self._tokenizer

    def chat(self, messages: Sequence[Message], **options: Any) -> tuple[dict[str, Any], bool]:
        """As `chat_prompt`."""
        self.require_generation()
        template = self.require_tokenizer("Chat", "messages").template
        return chat_prompt(template, self._media, messages, **options)

    def decoding(self, params: SamplingParams) -> Decoding:
        self.require_generation()
        if not isinstance(params, SamplingParams):
            raise RequestError(
                f"sampling_params must be a SamplingParams, not {type(params).__name__}."
            )
        params = dataclasses.replace(params)
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias", "logprob_token_ids"):
            self._check_vocabulary(getattr(params, name) or (), name)
        if params.logprob_token_ids:
            params.logprobs = 0  # They take the place of the likeliest.
        params.logprobs = self._num_logprobs(params.logprobs, "logprobs")
        params.prompt_logprobs = self._num_logprobs(params.prompt_logprobs, "prompt_logprobs")
        for name in ("stop", "bad_words", "structured_outputs"):
            if getattr(params, name):
                self.require_tokenizer(name, name)
        if self._serving:
            _check_phrases(params)
        if params.allowed_token_ids:
            params.allowed_token_ids = list(dict.fromkeys(params.allowed_token_ids))
        own = list(dict.fromkeys(params.stop_token_ids or ()))
        grammar = None
        if params.structured_outputs is not None and self.grammars is not None:
            self._plan.require_structured_outputs()
            grammar = self.grammars.constraint(params.structured_outputs)
            # A call checks all its prompts first. A server's threads must not wait for the worker.
            if not self._serving:
                self.grammars.check(grammar)
        bad_words = self._bad_words(params.bad_words or ())
        num_ids = 2 * len(own) + len(params.allowed_token_ids or ()) + sum(map(len, bad_words))
        num_ids += len(params.logprob_token_ids or ())
        if params.repetition_detection is not None:
            num_ids += 4 * params.repetition_detection.max_pattern_size
        return Decoding(
            params,
            stop_token_ids=own if params.ignore_eos else own + self.eos_token_ids,
            masked_until_min_tokens=own + self.eos_token_ids,
            bad_words=bad_words,
            grammar=grammar,
            copied_bytes=settings_bytes(num_ids, len(params.logit_bias or ()), len(bad_words)),
        )

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | Decoding,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Request:
        decoding = params if isinstance(params, Decoding) else self.decoding(params)
        fields = prompt_fields(prompt)
        scope = scope_of(fields.get("cache_salt"))
        fields = {**fields, "cache_salt": scope}
        add_special_tokens, keep, keeps_start = self._tokenization(tokenization_kwargs or {})
        self.check_priority(priority)
        text, given = fields.get("prompt"), fields.get("prompt_token_ids")
        ids = None if given is None else self.as_token_ids(given)
        if ids is None:
            self.require_tokenizer("A text prompt", "prompt")
        content = (text or "") if ids is None else ids.tolist()
        media = self._media.prepare(content, fields, add_special_tokens)
        if media is not None:
            ids = np.asarray(media.token_ids, np.int32)
            if keep is not None and len(ids) > keep:
                raise RequestError(
                    "A prompt with media cannot be truncated. Send less text or smaller media.",
                    "truncate_prompt_tokens",
                )
        elif ids is None:
            ids = self._encode(text or "", add_special_tokens, keep, keeps_start)
        elif keep is not None:
            ids = (ids[:keep] if keeps_start else ids[-keep:]).copy()
        room = self._room(len(ids), decoding.params)
        max_tokens = min(decoding.params.max_tokens or room, room)
        is_cut = self._plan.context_is_fitted and max_tokens != decoding.params.max_tokens
        cut = f"{FITTED_CONTEXT}: max_model_len={self._max_model_len}" if is_cut else None
        text = text and unguarded(text)
        if decoding.params.thinking_token_budget is not None:
            decoding = self._with_thinking_budget(decoding, ids)
        if decoding.params.skip_reading_prefix_cache:
            scope = scope_of(uuid.uuid4().hex)
        return Request(text, ids, decoding, max_tokens, int(priority), scope, media, cut_reason=cut)

    def _with_thinking_budget(self, decoding: Decoding, prompt_ids: Ints) -> Decoding:
        from snugllm.text.replies.preamble import Preamble
        from snugllm.text.replies.reasoning import reasoning_format

        name = "thinking_token_budget"
        tokenizer = self.require_tokenizer(name, name)
        form = reasoning_format(None, tokenizer.chat_template or "")
        if form is None or isinstance(decoding.grammar, Preamble):
            raise RequestError(f"{name} needs a model whose chat template marks reasoning.", name)
        start = form.start(tokenizer.decode(prompt_ids[-16:]), None)
        answers = [(form.answer_header if decoding.grammar else "", decoding.grammar)]
        sizes, budget = (self.vocab_size, self.eos_token_ids), decoding.params.thinking_token_budget
        return dataclasses.replace(
            decoding, grammar=Preamble(tokenizer, *sizes, form, start, answers, budget)
        )

    def _encode(
        self, text: str, add_special_tokens: bool, keep: int | None, keeps_start: bool
    ) -> Ints:
        tokenizer = self.require_tokenizer("A text prompt", "prompt")
        if keep is not None and keeps_start:
            return self.as_token_ids(_first_tokens(tokenizer, text, keep, add_special_tokens))
        if keep is not None:
            return self.as_token_ids(tokenizer.encode_end(text, keep, add_special_tokens))
        ids = tokenizer.encode_within(text, self._max_model_len, add_special_tokens)
        if ids is None:
            raise self._too_long(f"{len(text):,} characters, more than {self._max_model_len}")
        return self.as_token_ids(ids)

    def as_token_ids(self, given: Any) -> Ints:
        try:
            ids = np.asarray(given)
        except (ValueError, TypeError):
            ids = np.asarray(None)
        if ids.ndim == 1 and ids.dtype.kind in "Of" and all(type(i) is int for i in given):
            self._check_vocabulary(given, "prompt")
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise RequestError("prompt_token_ids must be a flat list of integers.", "prompt")
        if ids.size:
            self._check_vocabulary((int(ids.min()), int(ids.max())), "prompt")
        return ids.astype(np.int32)

    def _check_vocabulary(self, token_ids: Iterable[int], param: str) -> None:
        for token_id in token_ids:
            if not 0 <= token_id < self.vocab_size:
                raise RequestError(
                    f"Token id {token_id} in {param} is outside the vocabulary, whose "
                    f"{self.vocab_size} ids start at 0. Use ids from this model's tokenizer.",
                    param,
                )

    def _room(self, num_prompt_tokens: int, params: SamplingParams) -> int:
        """How many tokens may follow the prompt."""
        if num_prompt_tokens == 0:
            raise RequestError("The prompt is empty. Give it at least one token.", "prompt")
        room = self._max_model_len - num_prompt_tokens
        if room <= 0:
            raise self._too_long(str(num_prompt_tokens))
        if params.min_tokens > room:
            raise RequestError(
                f"min_tokens is {params.min_tokens}, but max_model_len ({self._max_model_len}) "
                f"leaves only {room} tokens after the prompt. Lower min_tokens.",
                "min_tokens",
            )
        return room

    def _too_long(self, size: str) -> RequestError:
        own = self._config.max_position
        cure = f", or raise max_model_len (the model allows {own})"
        if self._plan.context_is_fitted:
            cure = f", or raise memory_budget: max_model_len was fitted to memory, from {own}"
        return RequestError(
            # Clients know this error by vLLM's or Anthropic's words, and then shorten the history.
            f"The prompt is too long: it has {size} tokens, but this model's maximum context "
            f"length is {self._max_model_len} tokens (max_model_len), output included. "
            f"Shorten the prompt{cure if self._max_model_len < own else ''}.",
            "prompt",
        )

    def _tokenization(self, options: Mapping[str, Any]) -> tuple[bool, int | None, bool]:
        """Whether to add special tokens, how many tokens to keep, and whether the first ones."""
        check_keys(options, _TOKENIZATION_KEYS, "tokenization_kwargs")
        keep, most = options.get("truncate_prompt_tokens"), self._max_model_len - 1
        if keep is not None and not (isinstance(keep, int) and (keep == -1 or keep >= 1)):
            raise RequestError(
                f"truncate_prompt_tokens must be at least 1, or -1 for all that fit, not {keep!r}.",
                "truncate_prompt_tokens",
            )
        add_special_tokens = bool(options.get("add_special_tokens", True))
        if (side := options.get("truncation_side")) not in (None, "left", "right"):
            raise RequestError("truncation_side must be 'left' or 'right'.", "truncation_side")
        keep = None if keep is None else most if keep < 0 else min(keep, most)
        return add_special_tokens, keep, side == "right"

    def check_priority(self, priority: object) -> None:
        if not isinstance(priority, numbers.Integral) or not -(2**31) <= int(priority) < 2**31:
            raise RequestError(f"priority must be a 32-bit integer, not {priority!r}.", "priority")
        if priority and self._args.scheduling_policy == "fcfs":
            raise RequestError(
                "This request has a priority, but scheduling_policy is 'fcfs'. "
                "Drop the priority, or start the engine with scheduling_policy='priority'.",
                "priority",
            )

    def _num_logprobs(self, asked: int | None, param: str) -> int | None:
        if asked is None:
            return None
        count = self.vocab_size if asked == -1 else asked
        if 0 <= self._args.max_logprobs < count:
            raise RequestError(
                f"{param} asks for {count} tokens, but max_logprobs is {self._args.max_logprobs}. "
                "Ask for fewer, or start the engine with a higher max_logprobs.",
                param,
            )
        return min(count, self.vocab_size)

    def _bad_words(self, words: Sequence[str]) -> list[Sequence[int]]:
        """Each word as it starts a text and as it follows a space, and the model's own bans."""
        suppressed = self._config.generation.get("suppress_tokens") or ()
        known = (i for i in suppressed if isinstance(i, int) and 0 <= i < self.vocab_size)
        banned: list[Sequence[int]] = [[i] for i in known]
        for word in words:
            tokenizer = self.require_tokenizer("bad_words", "bad_words")
            stem = word.lstrip()
            for form in (stem, f" {stem}") if stem else (word,):
                ids = tokenizer.encode_within(form, self._max_model_len, add_special_tokens=False)
                if ids:
                    self._check_vocabulary(ids, "bad_words")
                    banned.append(array("I", ids))
        return banned


def _first_tokens(tokenizer: Tokenizer, text: str, count: int, special: bool) -> list[int]:
    """Reads only as much of the text as it must. The tokens near a cut are not the text's own."""
    num_chars = 8 * (count + _CUT_TOKENS)
    while len(ids := tokenizer.encode(text[:num_chars], special)) < count + _CUT_TOKENS:
        if num_chars >= len(text):
            break
        num_chars *= 2
    return ids[:count]


def _check_phrases(params: SamplingParams) -> None:
    """These lists are searched at every token, on the thread that all requests share."""
    stops, words = params.stop or (), params.bad_words or ()
    if len(stops) > _MAX_STOP_STRINGS or any(len(each) > _MAX_STOP_CHARS for each in stops):
        raise RequestError(
            f"stop takes at most {_MAX_STOP_STRINGS} strings of {_MAX_STOP_CHARS} characters.",
            "stop",
        )
    if len(words) > _MAX_BAD_WORDS or sum(map(len, words)) > _MAX_BAD_WORD_CHARS:
        raise RequestError(
            f"bad_words takes at most {_MAX_BAD_WORDS} words, of {_MAX_BAD_WORD_CHARS} characters "
            "in all.",
            "bad_words",
        )
