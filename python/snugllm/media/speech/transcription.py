"""Transcribes a recording window by window: finds its language, skips silence, retries loops."""

from __future__ import annotations

import math
import zlib
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from snugllm.arrays import Ints
from snugllm.media.prompt import MediaPrompt, Pass, PromptItem
from snugllm.media.speech.prompter import Prompt, Prompter
from snugllm.media.speech.timestamps import TimestampRules, split_segments
from snugllm.media.speech.transcript import Segment, Transcript
from snugllm.record import record

if TYPE_CHECKING:
    from snugllm.backends.interface import TokenLogprobs

_Result = TypeVar("_Result")

# These four are those of Whisper's own decoder.
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_LOOP_RATIO = 2.4
_UNSURE_LOGPROB = -1.0
_NO_SPEECH = 0.6
_SHORTEST_SPEECH_SECONDS = 0.25
# Speech has about four tokens a second. Far fewer, from enough sound, may be a window left early.
_SPARSE_TOKENS_PER_SECOND, _SPARSE_SECONDS = 1.5, 3.0
# Where nothing stands out from the background, whisper-tiny and -base put "no speech" above this
# for noise, and below it for speech at half the noise's level.
_NO_SPEECH_IN_NOISE = 0.3
# A language holds for the rest of the recording once it is this likely, from this much sound.
_SURE_OF_LANGUAGE, _LANGUAGE_SECONDS = 0.5, 5.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Recording(MediaPrompt):
    prompter: Prompter
    prompt: Prompt
    timestamps: bool
    sample_rate: int
    transcript: Transcript
    """The first completion fills it as it goes."""


@dataclass(frozen=True, eq=False)
class Attempt(Pass):
    """A pass that writes a window's words."""

    rules: TimestampRules | None = None
    temperature: float | None = None
    """None is the request's own."""


@dataclass
class Heard:
    """What a pass gave."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    stopped: bool = False
    """Whether its last token ended it, and not the limit on its length."""
    is_timed: bool = False

    @property
    def mean_logprob(self) -> float:
        return sum(float(each[1][0]) for each in self.logprobs) / len(self.logprobs)


@record
class _Draft:
    heard: Heard
    temperature: float | None
    text: str
    compression_ratio: float
    num_words: int
    """In tokens."""

    @property
    def loops(self) -> bool:
        return self.compression_ratio > _LOOP_RATIO

    @property
    def is_unsure(self) -> bool:
        return self.heard.mean_logprob < _UNSURE_LOGPROB


Passes = Generator[Pass, Heard, _Result]


class Transcription:
    """One completion's way through a recording. `passes` is sent what each pass gave."""

    def __init__(
        self, recording: Recording, transcript: Transcript, may_skip: bool, may_retry: bool
    ) -> None:
        self.kept: deque[Heard] = deque()
        """The windows that belong in the output, and that the caller has yet to take."""
        self._recording = recording
        self._prompter = recording.prompter
        self._transcript = transcript
        self._may_skip, self._may_retry = may_skip, may_retry
        self._is_sure_of_language = recording.prompt.language_position is None

    def passes(self) -> Passes[None]:
        recording, transcript = self._recording, self._transcript
        num_samples, has_run = 0, False
        for piece in recording.pieces:
            if not (self._may_skip and piece.header.sound.is_silent):
                has_run = True
                yield from self._window(piece, num_samples / recording.sample_rate)
            num_samples += piece.header.num_samples
            transcript.seconds_done = num_samples / recording.sample_rate
        if not has_run:
            # A completion ends with a step, so even silence takes one.
            yield Pass(recording.token_ids[:1], recording.pieces[0], [0])

    def _window(self, piece: PromptItem, offset: float) -> Passes[None]:
        recording, sound = self._recording, piece.header.sound
        token_ids, language, likelihood = recording.token_ids, None, 0.0
        no_speech = None
        if not sound.seconds:
            no_speech = yield from self._no_speech(piece)
            if no_speech > _NO_SPEECH_IN_NOISE:
                return
        if not self._is_sure_of_language:
            codes = {token_id: code for code, token_id in self._prompter.languages.items()}
            token_id, likelihood = yield from self._ask(piece, sorted(codes))
            token_ids, language = token_ids.copy(), codes[token_id]
            token_ids[recording.prompt.language_position] = token_id
        draft = yield from self._draft(piece, token_ids, recording.timestamps)
        is_doubtful = draft.is_unsure or sound.seconds < _SHORTEST_SPEECH_SECONDS
        if no_speech is None and (is_doubtful or recording.timestamps):
            no_speech = yield from self._no_speech(piece)
            if is_doubtful and no_speech > _NO_SPEECH:
                return
        if self._may_retry:
            draft = yield from self._mend(piece, token_ids, draft)
        if language is not None:
            recording.token_ids[:], self._transcript.language = token_ids, language
            is_enough = sound.seconds >= _LANGUAGE_SECONDS
            self._is_sure_of_language = is_enough and likelihood >= _SURE_OF_LANGUAGE
        self._transcript.is_cut |= not draft.heard.stopped
        if recording.timestamps:
            self._add_segments(piece, offset, draft, no_speech or 0.0)
        self.kept.append(draft.heard)

    def _no_speech(self, piece: PromptItem) -> Passes[float]:
        if self._prompter.no_speech_id is None or not self._may_skip:
            return 0.0
        _, likelihood = yield from self._ask(piece, [self._prompter.no_speech_id])
        return likelihood

    def _ask(self, piece: PromptItem, choices: list[int]) -> Passes[tuple[int, float]]:
        """The first token after the start token names the language, or says that nobody speaks."""
        heard = yield Pass(np.array([self._prompter.start_id], np.int32), piece, choices)
        return heard.token_ids[0], math.exp(heard.mean_logprob)

    def _draft(
        self, piece: PromptItem, token_ids: Ints, is_timed: bool, temperature: float | None = None
    ) -> Passes[_Draft]:
        prompter = self._prompter
        rules = TimestampRules(prompter, piece.header.sound) if is_timed else None
        mask = rules.mask if rules else None
        heard = yield Attempt(token_ids, piece, None, mask, rules, temperature)
        heard.is_timed = is_timed
        words = [each for each in heard.token_ids if each < prompter.first_timestamp_id]
        text = prompter.tokenizer.decode(words, skip_special_tokens=True).strip()
        return _Draft(heard, temperature, text, _compression_ratio(text), len(words))

    def _mend(self, piece: PromptItem, token_ids: Ints, draft: _Draft) -> Passes[_Draft]:
        prompt = self._recording.prompt
        if prompt.num_context_tokens:
            said = self._prompter.tokenizer.decode(token_ids[1 : prompt.num_context_tokens])
            # The model may only go on with a context that repeats itself, or find no room after it.
            is_echo = draft.text in said and _compression_ratio(said) > _LOOP_RATIO
            if is_echo or draft.loops or not (draft.text and draft.heard.stopped):
                token_ids = token_ids[prompt.num_context_tokens :]
                draft = yield from self._draft(piece, token_ids, draft.heard.is_timed)
        if draft.loops:
            return (yield from self._retry(piece, token_ids, draft))
        if prompt.may_be_timed:
            return (yield from self._complete(piece, token_ids, draft))
        return draft

    def _complete(self, piece: PromptItem, token_ids: Ints, first: _Draft) -> Passes[_Draft]:
        """Without timestamps Whisper sometimes stops at a pause. With them it keeps its place."""
        seconds = piece.header.sound.seconds
        is_sparse = (
            seconds >= _SPARSE_SECONDS and first.num_words < _SPARSE_TOKENS_PER_SECOND * seconds
        )
        if not (is_sparse and first.heard.stopped):
            return first
        timed = yield from self._draft(piece, token_ids[:-1], True)
        is_sound = timed.heard.stopped and not (timed.loops or timed.is_unsure)
        return timed if is_sound and timed.num_words > first.num_words else first

    def _retry(self, piece: PromptItem, token_ids: Ints, first: _Draft) -> Passes[_Draft]:
        """The first sound draft, or else the likeliest, if possible among those with no loop."""
        drafts = [first]
        for temperature in _TEMPERATURES:
            draft = yield from self._draft(piece, token_ids, first.heard.is_timed, temperature)
            if not (draft.loops or draft.is_unsure):
                return draft
            drafts.append(draft)
        return max(drafts, key=lambda each: (not each.loops, each.heard.mean_logprob))

    def _add_segments(
        self, piece: PromptItem, offset: float, draft: _Draft, no_speech: float
    ) -> None:
        prompter, heard, sound = self._prompter, draft.heard, piece.header.sound
        segments, length = self._transcript.segments, piece.header.num_samples
        seconds = length / self._recording.sample_rate
        token_ids = heard.token_ids[:-1] if heard.stopped else heard.token_ids
        for start, end, words in split_segments(prompter, token_ids, sound.end or seconds):
            text = prompter.tokenizer.decode(words, skip_special_tokens=True)
            if not text.strip():
                continue
            # The model starts at 0 however long the silence before the first word.
            start = max(start, sound.start) if sound.start < end else start
            segments.append(
                Segment(
                    id=len(segments),
                    seek=round(100 * offset),
                    start=round(offset + min(start, seconds), 2),
                    end=round(offset + min(end, seconds), 2),
                    text=text,
                    tokens=words,
                    temperature=draft.temperature or self._transcript.temperature,
                    avg_logprob=heard.mean_logprob,
                    compression_ratio=draft.compression_ratio,
                    no_speech_prob=no_speech,
                )
            )


def _compression_ratio(text: str) -> float:
    data = text.encode()
    return len(data) / len(zlib.compress(data))
