"""Checks and tokenizes what a pooling model is to read. Safe on any thread."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from snugllm.arrays import Floats
from snugllm.config import ModelConfig
from snugllm.config.pooling import ABLE, Pooling
from snugllm.engine.pooling.request import Input, Wanted
from snugllm.errors import ModelError, RequestError
from snugllm.pooling_params import PoolingParams
from snugllm.text.messages import Message, check_messages, normal_message
from snugllm.text.prompts import Prompt, check_keys, prompt_fields
from snugllm.text.unicode import well_formed

if TYPE_CHECKING:
    from snugllm.engine.preparer import Preparer
    from snugllm.text.tokenizer import Tokenizer

_PAIR_LIMITS = ("max_tokens_per_query", "max_tokens_per_doc")
OPTIONS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side", *_PAIR_LIMITS)
_RENDERING = ("add_generation_prompt", "continue_final_message")
# A cut in the middle of a word changes no more tokens than this.
_CUT_TOKENS = 128
# A text is read only as far as its tokens may matter, and this is as far as that can be.
_MOST_CHARS, _MOST_CHARS_PER_TOKEN = 1 << 14, 12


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
    pair_limits: tuple[int, ...] = (0, 0)
    """The tokens to keep of a query and of a document, with 0 for all."""
    template: str | None = None
    """In place of the model's own."""
    variables: Mapping[str, Any] | None = None


class InputReader:
    def __init__(
        self, config: ModelConfig, pooling: Pooling, preparer: Preparer, max_len: int, width: int
    ) -> None:
        """`width` is that of the hidden state."""
        self.pooling, self._config, self._preparer = pooling, config, preparer
        self._max_len = max_len
        pooled = pooling.dense[-1].shape[0] if pooling.dense else width * len(pooling.modes)
        self._widths = {"embed": pooled, "token_embed": width}
        self._answers = tuple(map(self._answer_id, pooling.answers))

    def _answer_id(self, token: str | int) -> int:
        found: int | None = token if isinstance(token, int) else None
        if isinstance(token, str):
            found = self._preparer.require_tokenizer("classifier_from_token").token_to_id(token)
        if found is None or found >= self._preparer.vocab_size:
            raise ModelError(
                f"{self._config.name} is to score by the token {token!r:.80}, which its vocabulary "
                "lacks. Check classifier_from_token, or the config of its LogitScore."
            )
        return found

    def wanted(self, params: PoolingParams | None, task: str | None = None) -> Wanted:
        pooling, params = self.pooling, PoolingParams() if params is None else params
        if not isinstance(params, PoolingParams):
            raise RequestError(
                f"pooling_params must be PoolingParams, not {type(params).__name__}."
            )
        if task and params.task not in (None, task):
            raise RequestError(f"This call does {task!r}, not {params.task!r}. Unset task.", "task")
        task = task or params.task or pooling.usual_task or pooling.task
        if task not in ABLE[pooling.task]:
            cure = " Start it with convert='embed'." if "embed" in task else ""
            raise RequestError(
                f"{self._config.name} can do {' and '.join(ABLE[pooling.task])}, but not "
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
        return Wanted(task.startswith("token"), bool(active), int(kept or width), self._answers)

    def tokenizing(
        self,
        options: Mapping[str, Any] | None,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Tokenizing:
        options = options or {}
        check_keys(options, OPTIONS, "tokenization_kwargs")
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
        limits = tuple(options.get(name) or 0 for name in _PAIR_LIMITS)
        for name, most in zip(_PAIR_LIMITS, limits, strict=True):
            if not (isinstance(most, int) and 0 <= most < self._max_len):
                raise RequestError(
                    f"{name} must be below max_model_len ({self._max_len}), or 0 for no limit.",
                    name,
                )
        cuts = keep is not None, side == "left"
        return Tokenizing(special, limit, *cuts, limits, template, variables)

    def chat(self, messages: Sequence[Message], wanted: Wanted, how: Tokenizing) -> Input:
        frame = self._frames[0] if how.add_special_tokens else _Frame(([], []))
        return self._joined([self._rendered(messages, how)], frame, wanted, how)

    def single(self, prompt: Prompt, wanted: Wanted, how: Tokenizing) -> Input:
        if any(how.pair_limits):
            raise RequestError(f"{' and '.join(_PAIR_LIMITS)} are only for scores. Leave them out.")
        fields = prompt_fields(prompt)
        check_keys(fields, ("prompt", "prompt_token_ids", "cache_salt"), "A pooling model's prompt")
        if (given := fields.get("prompt_token_ids")) is not None:
            ids = self._preparer.as_token_ids(given).tolist()
            return self._joined([ids], _Frame(([], [])), wanted, how)
        if self.pooling.chats:
            return self._templated({"user": fields["prompt"]}, wanted, how)
        _refuse_template(how)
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
        limits, how = how.pair_limits, replace(how, pair_limits=(0, 0))
        queries = [self._start_of(each, limits[0], how) for each in queries]
        texts = (self._start_of(each, limits[1], how) for each in documents)
        if self.pooling.task == "embed":
            yield from (self.single(each, wanted, how) for each in chain(queries, texts))
            return
        if wanted.per_token or wanted.width != 1:
            raise RequestError(
                "A score needs an embedder, or a classifier of whole texts that has one label. "
                f"{self._config.name} would give {wanted.width} numbers. Use classify or encode."
            )
        if not all(isinstance(each, str) for each in (*queries, *documents)):
            raise RequestError("A reranker's queries and documents must be strings.", "documents")
        if how.template or self.pooling.has_score_template or self.pooling.chats:
            for first, second in zip(cycle(queries), texts):
                yield self._templated({"query": first, "document": second}, wanted, how)
            return
        _refuse_template(how)
        frame = self._frames[1] if how.add_special_tokens else _Frame(([], [], []))
        for index, document in enumerate(texts):
            if index < len(queries):
                query = self._read(queries[index], how, self.pooling.prompt)
            yield self._joined([query, self._read(document, how)], frame, wanted, how)

    def scores(self, num_queries: int, results: Sequence[Floats]) -> list[float]:
        """A reranker's own, or the likeness of an embedder's vectors."""
        if self.pooling.task != "embed":
            return [float(each[0]) for each in results]
        likeness = _cosine if results[0].ndim == 1 else _best_matches
        return list(map(likeness, cycle(results[:num_queries]), results[num_queries:]))

    def _start_of(self, text: Any, count: int, how: Tokenizing) -> Any:
        """The text as far as its first `count` tokens reach, or all of it for 0."""
        if not count:
            return text
        if not isinstance(text, str):
            raise RequestError("Only texts can be cut to a number of tokens.", "documents")
        if len(self._read(text, replace(how, limit=count, keeps_end=False))) <= count:
            return text
        size, backend = 4 * (count + _CUT_TOKENS), self._tokenizer.backend
        while True:
            start = well_formed(text[:size])
            (encoding,) = backend.encode_batch([start], add_special_tokens=False)
            if len(encoding.ids) > count + _CUT_TOKENS or size >= len(text):
                # Several tokens may share one character, which is then left out.
                spans = encoding.offsets[count - 1 : count + 1]
                return start[: min(spans[0][1], spans[1][0])] if len(spans) > 1 else start
            size += size // 2

    def _rendered(self, messages: Sequence[Message], how: Tokenizing) -> list[int]:
        check_messages(messages)
        for message in map(normal_message, messages):
            if any(part["type"] != "text" for part in message["content"]):
                raise RequestError("A pooling model reads only text. Send no media.", "messages")
        variables = {**self.pooling.chat_options, **(how.variables or {})}
        options: dict[str, Any] = {name: bool(variables.pop(name, False)) for name in _RENDERING}
        render = self._tokenizer.template.render
        return self._read(
            render(messages, source=how.template, variables=variables, **options), how
        )

    def _templated(self, texts: dict[str, str], wanted: Wanted, how: Tokenizing) -> Input:
        """`texts` are by role. Only they are cut, since the template's end asks the question."""
        is_framed = how.add_special_tokens and not self.pooling.chats
        frame = self._frames[0] if is_framed else _Frame(([], []))
        system = {"system": self.pooling.prompt} if self.pooling.prompt else {}
        read = {role: self._read(text, how) for role, text in texts.items()}
        excess = sum(map(len, read.values())) - how.limit
        while True:
            if excess > 0:
                lengths = [len(each) for each in read.values()]
                if not how.truncates:
                    raise _too_long(how)
                if (room := sum(lengths) - excess) < len(lengths):
                    raise RequestError(
                        f"The template leaves no room for the texts within {how.limit} tokens. "
                        "Raise truncate_prompt_tokens or max_model_len, or shorten the template.",
                        "truncate_prompt_tokens",
                    )
                for role, length, n in zip(texts, lengths, _shares(lengths, room), strict=True):
                    if n < length:
                        read[role] = read[role][-n:] if how.keeps_end else read[role][:n]
                        texts[role] = self._tokenizer.decode(read[role])
            messages = [{"role": role, "content": it} for role, it in (system | texts).items()]
            ids = self._rendered(messages, how)
            if ids[: len(frame.parts[0])] == frame.parts[0]:
                del ids[: len(frame.parts[0])]
            if (excess := len(ids) + sum(map(len, frame.parts)) - how.limit) <= 0:
                return self._joined([ids], frame, wanted, how)

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._preparer.require_tokenizer("A text", "input")

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text.lower() if self.pooling.lower_case else text, False)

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
                raise _too_long(how)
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
        backend, frames = self._tokenizer.backend, []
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


def _too_long(how: Tokenizing) -> RequestError:
    return RequestError(
        f"The input has more than the {how.limit} tokens that this model reads (max_model_len). "
        "Split it, or set truncate_prompt_tokens to -1 to read only its start.",
        "input",
    )


def _refuse_template(how: Tokenizing) -> None:
    if how.template or how.variables:
        raise RequestError(
            "No template applies to this input, so chat_template, chat_template_kwargs and "
            "instruction would have no effect. Leave them out, or give a reranker its template "
            "with --chat-template.",
            "chat_template" if how.template else "chat_template_kwargs",
        )


def _shares(lengths: list[int], room: int) -> list[int]:
    """Of two texts the longer gives way first, and keeps the odd token."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _cosine(first: Floats, second: Floats) -> float:
    a, b = first.astype(np.float64), second.astype(np.float64)
    return float((a * b).sum() / max(np.sqrt((a * a).sum() * (b * b).sum()), 1e-24))


def _best_matches(query: Floats, document: Floats) -> float:
    """Late interaction: each of the query's tokens adds its best product with the document's."""
    return float(sum(np.einsum("th,h->t", document, token).max() for token in query))
