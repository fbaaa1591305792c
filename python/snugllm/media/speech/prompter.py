"""Whisper's prompt, from what the caller asks and what the checkpoint's generation config says."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from snugllm.config.section import Section
from snugllm.errors import ConfigError, RequestError
from snugllm.media.speech.languages import NAMES, language_code

if TYPE_CHECKING:
    from snugllm.config import ModelConfig
    from snugllm.text.tokenizer import Tokenizer

_START = "<|startoftranscript|>"
_TASKS = ("transcribe", "translate")
# The English-only models have one token fewer.
_MULTILINGUAL_VOCAB_SIZE = 51865
_CONTEXT_TOKENS = 224
_TIMESTAMP_SECONDS = 0.02


@dataclass(frozen=True)
class Task:
    """What is unset follows the generation config. A language that is still unset is detected."""

    kind: Literal["transcribe", "translate"] | None = None
    language: str | None = None
    timestamps: bool = False


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    language: str | None
    language_position: int | None = None
    """Of the token that stands in for a language yet to be detected."""
    may_be_timed: bool = False
    """Whether it is ours, and would ask for timestamps without its last token."""
    num_context_tokens: int = 0
    """Those before the start token, in a prompt that is ours."""


class Prompter:
    """Also holds the ids of the tokens that steer decoding. One that a model lacks is None."""

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, max_model_len: int) -> None:
        self.tokenizer = tokenizer
        self._name = config.name
        self._context_tokens = min(_CONTEXT_TOKENS, max_model_len // 2)
        # Older checkpoints keep these settings in config.json.
        settings = Section({**config.hf, **config.generation}, "generation_config.json")
        self.vocab_size = settings.count("vocab_size")
        large = self.vocab_size >= _MULTILINGUAL_VOCAB_SIZE
        self._multilingual = settings.flag("is_multilingual", large)
        listed = [token.strip("<|>") for token in settings.child("lang_to_id").values]
        found = {code: self._find(code) for code in listed or NAMES if self._multilingual}
        self.languages = {code: each for code, each in found.items() if each is not None}
        self.start_id, self.end_id = self._find("startoftranscript"), self._find("endoftext")
        self.no_speech_id = self._find("nospeech") or self._find("nocaptions")
        # They end the vocabulary, but older tokenizers leave them out.
        following = (self._find("notimestamps") or self.vocab_size) + 1
        has_timestamps = tokenizer.id_to_token(following) in ("<|0.00|>", None)
        self.first_timestamp_id = following if has_timestamps else self.vocab_size
        self.timestamp_seconds = _TIMESTAMP_SECONDS
        self.latest_first_timestamp = settings.count("max_initial_timestamp_index", 50, least=0)
        self.never_first = [
            each
            for each in settings.get("begin_suppress_tokens", None) or ()
            if isinstance(each, int) and 0 <= each < self.vocab_size
        ]
        self._kind, self._language = self._defaults(settings)

    def check(self, task: Task) -> str | None:
        """The task's language, unless that is to be detected."""
        if task.timestamps and self.first_timestamp_id >= self.vocab_size:
            raise RequestError(f"{self._name} has no timestamps. Ask for text.", "response_format")
        if task.kind == "translate" and not self.languages:
            raise RequestError(
                f"{self._name} knows only English. Translate with a multilingual Whisper.", "model"
            )
        if task.language:
            return language_code(task.language, self.languages or ["en"])
        return self._language if self.languages else "en"

    def kind_of(self, task: Task | None) -> str:
        return (task and task.kind) or self._kind

    def prompt(self, given: str | Sequence[int], task: Task | None) -> Prompt:
        """With no task, ids and text that holds the start token are taken as they are.

        Other text is what was said before.
        """
        if task is None and len(given) and (not isinstance(given, str) or _START in given):
            if isinstance(given, str):
                given = self.tokenizer.encode_end(given, self.vocab_size, False)
            named = (code for code, token_id in self.languages.items() if token_id in given)
            return Prompt(list(given), next(named, None))
        task = task or Task()
        language = self.check(task)
        # Every special token starts with "<|", and the context must stay text.
        said = given.strip().replace("<|", "< |") if isinstance(given, str) else ""
        ids = []
        if said:
            context = self.tokenizer.encode_end(f" {said}", self._context_tokens, False)
            ids += [self._require("startofprev"), *context]
        num_context_tokens = len(ids)
        ids.append(self._require("startoftranscript"))
        position = None if language else len(ids)
        if self.languages:
            assumed = language or ("en" if "en" in self.languages else min(self.languages))
            ids += [self.languages[assumed], self._require(self.kind_of(task))]
        if not task.timestamps:
            ids.append(self._require("notimestamps"))
        may_be_timed = self.first_timestamp_id < self.vocab_size and not task.timestamps
        return Prompt(ids, language, position, may_be_timed, num_context_tokens)

    def _defaults(self, settings: Section) -> tuple[str, str | None]:
        """`task` and `language` win over the older `forced_decoder_ids`, as in transformers."""
        kind: Any = settings.get("task", None)
        language: Any = settings.get("language", None)
        try:
            if kind is None and language is None:
                forced = [each for _, each in settings.get("forced_decoder_ids", None) or ()]
                kind = next((k for k in _TASKS if (self._find(k) or -1) in forced), None)
                language = next((c for c, each in self.languages.items() if each in forced), None)
            if kind not in (None, *_TASKS):
                raise settings.invalid("task", " or ".join(_TASKS))
            if language is not None and self.languages:
                language = language_code(str(language), self.languages)
        except RequestError as error:
            raise ConfigError(f"In the generation config of {self._name}: {error}") from None
        except ConfigError:
            raise
        except (TypeError, ValueError):
            raise settings.invalid("forced_decoder_ids", "pairs of a position and an id") from None
        return kind or "transcribe", language

    def _find(self, name: str) -> int | None:
        return self.tokenizer.token_to_id(f"<|{name}|>")

    def _require(self, name: str) -> int:
        if (token_id := self._find(name)) is None:
            raise RequestError(f"The tokenizer of {self._name} lacks Whisper's <|{name}|> token.")
        return token_id
