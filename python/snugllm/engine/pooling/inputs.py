"""Checks and tokenizes what a pooling model is to read. Safe on any thread."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from snugllm.arrays import Floats
from snugllm.config import ModelConfig
from snugllm.config.pooling import Pooling
from snugllm.engine.pooling.request import Input, Wanted
from snugllm.errors import RequestError
from snugllm.pooling_params import PoolingParams
from snugllm.text.prompts import Prompt, check_keys, prompt_fields

if TYPE_CHECKING:
    from snugllm.engine.preparer import Preparer

_OPTIONS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
# A cut in the middle of a word changes no more tokens than this.
_CUT_TOKENS = 128
# A text is read only as far as its tokens may matter, and this is as far as that can be.
_MOST_CHARS, _MOST_CHARS_PER_TOKEN = 1 << 14, 12
_CAN = {
    "embed": ("embed", "token_embed"),
    "classify": ("classify",),
    "token_classify": ("token_classify",),
}


@dataclass(frozen=True)
class _Frame:
    """The special tokens before, between and after the texts."""

    parts: tuple[list[int], ...]
    second_type: int | None = None
    """How far into those between them the second type of token starts."""


@dataclass(frozen=True)
class Tokenizing:
    add_special_tokens: bool
    limit: int
    truncates: bool
    keeps_end: bool


class InputReader:
    def __init__(
        self, config: ModelConfig, pooling: Pooling, preparer: Preparer, max_len: int, width: int
    ) -> None:
        """`width` is that of the hidden state."""
        self.pooling, self._config, self._preparer = pooling, config, preparer
        self._max_len = max_len
        pooled = pooling.dense[-1].shape[0] if pooling.dense else width * len(pooling.modes)
        self._widths = {"embed": pooled, "token_embed": width}

    def wanted(self, params: PoolingParams | None, task: str | None = None) -> Wanted:
        pooling, params = self.pooling, PoolingParams() if params is None else params
        if not isinstance(params, PoolingParams):
            raise RequestError(
                f"pooling_params must be PoolingParams, not {type(params).__name__}."
            )
        if task and params.task not in (None, task):
            raise RequestError(f"This call does {task!r}, not {params.task!r}. Unset task.", "task")
        task = task or params.task or pooling.task
        if task not in _CAN[pooling.task]:
            cure = " Start it with convert='embed'." if "embed" in task else ""
            raise RequestError(
                f"{self._config.name} can do {' and '.join(_CAN[pooling.task])}, but not "
                f"{task!r:.40}.{cure}",
                "task",
            )
        width = self._widths.get(task, len(pooling.labels))
        if (kept := params.dimensions or pooling.dimensions) is not None:
            trained = self._config.hf.get("matryoshka_dimensions")
            if task not in self._widths:
                raise RequestError("Only embeddings have dimensions. Leave it out.", "dimensions")
            if kept > width or (isinstance(trained, list) and kept not in [*trained, width]):
                allowed = f"one of {trained}" if trained else f"at most {width}"
                raise RequestError(f"dimensions must be {allowed} for this model.", "dimensions")
        active = pooling.use_activation if params.use_activation is None else params.use_activation
        return Wanted(task.startswith("token"), bool(active), int(kept or width))

    def tokenizing(self, options: Mapping[str, Any] | None) -> Tokenizing:
        options = options or {}
        check_keys(options, _OPTIONS, "tokenization_kwargs")
        keep, side = options.get("truncate_prompt_tokens"), options.get("truncation_side")
        if keep is not None and not (isinstance(keep, int) and (keep == -1 or keep >= 1)):
            raise RequestError(
                "truncate_prompt_tokens must be at least 1, or -1 for all that fit.",
                "truncate_prompt_tokens",
            )
        if side not in (None, "left", "right"):
            raise RequestError("truncation_side must be 'left' or 'right'.", "truncation_side")
        limit = self._max_len if keep in (None, -1) else min(keep, self._max_len)
        special = bool(options.get("add_special_tokens", True))
        return Tokenizing(special, limit, keep is not None, side == "left")

    def single(self, prompt: Prompt, wanted: Wanted, how: Tokenizing) -> Input:
        fields = prompt_fields(prompt)
        check_keys(fields, ("prompt", "prompt_token_ids", "cache_salt"), "A pooling model's prompt")
        if (given := fields.get("prompt_token_ids")) is not None:
            ids = self._preparer.as_token_ids(given).tolist()
            return self._joined([ids], _Frame(([], [])), wanted, how)
        frame = self._frames[0] if how.add_special_tokens else _Frame(([], []))
        skipped = 0
        if self.pooling.prompt and not self.pooling.pools_prompt:
            skipped = len(frame.parts[0]) + len(self._encode(self.pooling.prompt))
        ids = self._read(fields["prompt"], how, self.pooling.prompt)
        return self._joined([ids], frame, wanted, how, skipped)

    def pairs(
        self,
        queries: Sequence[Any],
        documents: Sequence[Any],
        params: PoolingParams | None,
        how: Tokenizing,
    ) -> Iterator[Input]:
        """The inputs from whose results `scores` follow. One query may serve all the documents."""
        if not (queries and documents) or len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. Give at least "
                "one document, and either one query or one for each.",
                "documents",
            )
        wanted = self.wanted(params)
        if self.pooling.task == "embed" and not wanted.per_token:
            yield from (self.single(each, wanted, how) for each in (*queries, *documents))
            return
        if wanted.per_token or wanted.width != 1:
            raise RequestError(
                "A score needs an embedder, or a classifier of whole texts that has one label. "
                f"{self._config.name} would give {wanted.width} numbers. Use classify or encode."
            )
        if not all(isinstance(each, str) for each in (*queries, *documents)):
            raise RequestError("A reranker's queries and documents must be strings.", "documents")
        frame = self._frames[1] if how.add_special_tokens else _Frame(([], [], []))
        for index, document in enumerate(documents):
            if index < len(queries):
                query = self._read(queries[index], how, self.pooling.prompt)
            yield self._joined([query, self._read(document, how)], frame, wanted, how)

    def scores(self, num_queries: int, results: Sequence[Floats]) -> list[float]:
        """A reranker's own, or the cosines of an embedder's vectors."""
        if self.pooling.task != "embed":
            return [float(each[0]) for each in results]
        pairs = enumerate(results[num_queries:])
        return [_cosine(results[index % num_queries], document) for index, document in pairs]

    def _encode(self, text: str) -> list[int]:
        tokenizer = self._preparer.require_tokenizer("A text", "input")
        return tokenizer.encode(text.lower() if self.pooling.lower_case else text, False)

    def _read(self, text: str, how: Tokenizing, prompt: str = "") -> list[int]:
        """All its tokens, or more than the limit from the end that is kept."""
        enough = how.limit + _CUT_TOKENS
        size, most = 4 * enough, max(_MOST_CHARS, _MOST_CHARS_PER_TOKEN * enough)
        while len(text) > size:
            ids = self._encode(text[-size:] if how.keeps_end else prompt + text[:size])
            if len(ids) > enough:
                return ids
            if size == most:
                raise RequestError(
                    f"The text has {len(text):,} characters, and {most:,} of them make only "
                    f"{len(ids)} tokens. Take out its runs of blanks, or send less of it.",
                    "input",
                )
            size = min(most, size * enough // max(len(ids), 1) + size // 2)
        return self._encode(prompt + text)

    def _joined(
        self, texts: list[list[int]], frame: _Frame, wanted: Wanted, how: Tokenizing, skip: int = 0
    ) -> Input:
        room = how.limit - sum(map(len, frame.parts))
        if room < 0 or sum(map(len, texts)) > room:
            if not how.truncates:
                raise RequestError(
                    f"The input has more than the {how.limit} tokens that this model reads "
                    "(max_model_len). Split it, or set truncate_prompt_tokens to -1 to read only "
                    "its start.",
                    "input",
                )
            if room < len(texts):
                raise RequestError(
                    f"truncate_prompt_tokens must be at least {how.limit - room + len(texts)}, to "
                    "leave room beside the special tokens.",
                    "truncate_prompt_tokens",
                )
            kept = zip(texts, _shares([len(each) for each in texts], room), strict=True)
            texts = [ids[len(ids) - n :] if how.keeps_end else ids[:n] for ids, n in kept]
        ids = list(frame.parts[0])
        for text, special in zip(texts, frame.parts[1:], strict=True):
            ids += text + special
        if not ids:
            raise RequestError("The input is empty. Give it at least one token.", "input")
        second = frame.second_type
        second = None if second is None else len(frame.parts[0]) + len(texts[0]) + second
        return Input(self._preparer.as_token_ids(ids), wanted, min(skip, len(ids) - 1), second)

    @cached_property
    def _frames(self) -> list[_Frame]:
        """For one text and for two, as the tokenizer shows them around a letter."""
        backend, frames = self._preparer.require_tokenizer("A text", "input").backend, []
        for texts in (["a"], ["a", "a"]):
            encoding = backend.encode("a", "a" if len(texts) > 1 else None)
            parts: list[list[int]] = [[] for _ in range(len(texts) + 1)]
            place, second = 0, None
            for token, text, kind in zip(
                encoding.ids, encoding.sequence_ids, encoding.type_ids, strict=True
            ):
                if kind and second is None and self._config.hf.get("type_vocab_size", 2) > 1:
                    second = len(parts[1])
                if text is None:
                    parts[place].append(token)
                else:
                    place = text + 1
            frames.append(_Frame(tuple(parts), second if len(texts) == 2 else None))
        return frames


def _shares(lengths: list[int], room: int) -> list[int]:
    """Of two texts the longer gives way first, and keeps the odd token."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _cosine(first: Floats, second: Floats) -> float:
    a, b = first.astype(np.float64), second.astype(np.float64)
    return float((a * b).sum() / max(np.sqrt((a * a).sum() * (b * b).sum()), 1e-24))
