"""What the engine does differently for a speech model: its defaults, and its completions."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, cast

from snugllm.backends.interface import SamplerSettings, TokenLogprobs
from snugllm.engine.preparer import Preparer
from snugllm.engine.request import Decoding, Delta
from snugllm.engine.step.completion import Completion, OpenRequest
from snugllm.media.prompt import Pass
from snugllm.media.speech.transcript import Transcript
from snugllm.media.speech.transcription import Attempt, Heard, Recording, Transcription
from snugllm.sampling_params import SamplingParams, is_given

if TYPE_CHECKING:
    from snugllm.text.tokenizer import Tokenizer


class SpeechPreparer(Preparer):
    def decoding(self, params: SamplingParams) -> Decoding:
        """Each field that the caller left unset takes the speech model's default."""
        if isinstance(params, SamplingParams):
            defaults = self._media.sampling_defaults.items()
            unset = {name: each for name, each in defaults if not is_given(getattr(params, name))}
            params = dataclasses.replace(params, **unset)
        return super().decoding(params)


class Transcriber(Completion):
    """Takes several passes, and holds each window back until it is to be kept.

    A request's own grammar must see each token at once, so then nothing is held or retried.
    """

    def __init__(
        self, owner: OpenRequest, index: int, tokenizer: Tokenizer | None, eos_token_id: int | None
    ) -> None:
        super().__init__(owner, index, tokenizer, eos_token_id)
        params = self.params
        self._recording = recording = cast(Recording, owner.request.media)
        self._transcript = Transcript(0.0) if index else recording.transcript
        self._transcript.temperature = float(params.temperature)
        self._holds = self.grammar is None
        self._transcription = Transcription(
            recording,
            self._transcript,
            may_skip=self._holds and not (params.ignore_eos or params.min_tokens),
            may_retry=self._holds and not is_given(params.temperature),
        )
        self._windows = self._transcription.passes()
        self._stop_reason: int | None = None
        self._begin(next(self._windows))

    def sampler_settings(self) -> SamplerSettings:
        current, prompter = self.current, self._recording.prompter
        if not isinstance(current, Attempt):
            return SamplerSettings(
                current.token_ids, seed=0, allowed_token_ids=current.choices, num_logprobs=0
            )
        own = super().sampler_settings()
        changes: dict[str, Any] = {"num_logprobs": own.num_logprobs or 0}
        if current.temperature is not None:
            # The same file gives the same words, whatever the engine has served before.
            seed = (self.params.seed or 0) + round(10 * current.temperature)
            changes |= {"temperature": current.temperature, "seed": seed % 2**64}
        if current.rules is not None:
            changes["pooled_from"] = prompter.first_timestamp_id
        if self._holds and not own.min_tokens:
            changes |= {"min_tokens": 1, "stop_token_ids": prompter.never_first}
        return dataclasses.replace(own, **changes)

    def advance(self, token_id: int, logprobs: TokenLogprobs | None, ending: str | None) -> Delta:
        if token_id < 0 or logprobs is None:
            return super().advance(token_id, logprobs, ending)
        current, heard = self.current, self._heard
        heard.token_ids.append(token_id)
        heard.logprobs.append(logprobs)
        heard.stopped = ending == "stop"
        delta = Delta(self.owner.id, self.index)
        delta.num_cached_tokens = self.owner.num_cached_tokens
        delta.scheduled_time = self.owner.scheduled_time
        if isinstance(current, Attempt):
            if not self._holds and self._put(delta, token_id, logprobs, heard.stopped):
                return delta
            if current.rules is not None:
                current.rules.accept(token_id)
            self.scores_prompt &= ending is None
        return delta if ending is None else self._end_pass(delta)

    def _begin(self, current: Pass) -> None:
        self.current, self._heard = current, Heard()

    def _end_pass(self, delta: Delta) -> Delta:
        try:
            following = self._windows.send(self._heard)
        except StopIteration:
            following = None
        kept, prompter = self._transcription.kept, self._recording.prompter
        self.current = Pass(self.current.token_ids)
        if not self._holds:
            kept.clear()
        while kept:
            heard = kept.popleft()
            for place, token_id in enumerate(heard.token_ids):
                if heard.is_timed and token_id >= prompter.first_timestamp_id:
                    continue
                stops = heard.stopped and place == len(heard.token_ids) - 1
                if self._put(delta, token_id, heard.logprobs[place], stops):
                    return delta
        if following is not None:
            self._begin(following)
            return delta
        is_cut = self._transcript.is_cut
        delta.stop_reason = self.owner.request.cut_reason if is_cut else self._stop_reason
        return self._finish(delta, "length" if is_cut else "stop")

    def _put(self, delta: Delta, token_id: int, logprobs: TokenLogprobs, stops: bool) -> bool:
        """Adds a token to the output. True if that ends the completion, as a stop string does."""
        shown = None if self.params.logprobs is None else logprobs
        self._stop_reason = token_id if stops and token_id != self._eos_token_id else None
        one = super().advance(token_id, shown, "stop" if stops else None)
        delta.text += one.text
        delta.token_ids = (*delta.token_ids, *one.token_ids)
        if one.logprobs is not None:
            delta.logprobs = (*(delta.logprobs or ()), *one.logprobs)
        delta.prompt_logprobs = delta.prompt_logprobs or one.prompt_logprobs
        if stops or one.finish_reason is None:
            return False
        delta.finish_reason, delta.stop_reason = one.finish_reason, one.stop_reason
        delta.error, delta.finished = one.error, one.finished
        return True
