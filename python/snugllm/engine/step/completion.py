"""The engine's record of an open request, and of each of its running completions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from snugllm.backends.interface import SamplerSettings, TokenLogprobs
from snugllm.engine.request import Delta, Logprobs, Request
from snugllm.engine.step.repetition import RepetitionDetector
from snugllm.errors import RequestError
from snugllm.media.prompt import Pass
from snugllm.outputs import Logprob
from snugllm.text.detokenizer import Detokenizer
from snugllm.text.matching import CUT_SHORT

if TYPE_CHECKING:
    from snugllm.text.tokenizer import Tokenizer

_NO_TOKEN = (
    "No token could be sampled: either the request's constraints (allowed_token_ids, bad_words, "
    "min_tokens, structured_outputs) rule out every token, or the model's logits are not finite. "
    "Loosen the constraints, or try dtype='float32'."
)


@dataclass(slots=True, eq=False)
class OpenRequest:
    id: str
    request: Request
    seed: int
    num_started: int = 0
    num_finished: int = 0
    num_cached_tokens: int = 0
    scheduled_time: float = 0.0
    sequences: list[int] = field(default_factory=list)
    """Those of its completions that are in the scheduler."""


class Completion:
    """Turns sampled tokens into deltas, and keeps none. Each of its passes is a sequence."""

    def __init__(
        self, owner: OpenRequest, index: int, tokenizer: Tokenizer | None, eos_token_id: int | None
    ) -> None:
        self.owner = owner
        self.index = index
        decoding = owner.request.decoding
        self.params = params = decoding.params
        self.grammar = None if decoding.grammar is None else decoding.grammar.fork()
        media = owner.request.media
        self._passes = None if media is None else media.passes()
        self.current = next(self._passes) if self._passes else Pass(owner.request.prompt_token_ids)
        self.scores_prompt = index == 0 and params.prompt_logprobs is not None
        self._prompt_logprobs: list[Logprobs | None] | None = [None] if self.scores_prompt else None
        self._tokenizer = tokenizer if params.detokenize else None
        self._detokenizer = None
        if self._tokenizer is not None:
            self._detokenizer = Detokenizer(self._tokenizer, params, decoding.kept_token_ids)
        self._eos_token_id = eos_token_id
        watch = params.repetition_detection
        self._repetition = None if watch is None else RepetitionDetector(watch)
        self._num_tokens = 0
        self._was_cut = False

    def sampler_settings(self) -> SamplerSettings:
        request, params = self.owner.request, self.params
        if choices := self.current.choices:
            return SamplerSettings(self.current.token_ids, seed=0, allowed_token_ids=choices)
        return SamplerSettings(
            self.current.token_ids,
            seed=(self.owner.seed + self.index) % 2**64,
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=max(params.top_k, 0),
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            min_tokens=params.min_tokens,
            stop_token_ids=request.decoding.masked_until_min_tokens,
            logit_bias=params.logit_bias or {},
            allowed_token_ids=params.allowed_token_ids,
            bad_words=request.decoding.bad_words,
            num_logprobs=params.logprobs,
            logprob_token_ids=params.logprob_token_ids or (),
        )

    def add_scores(self, scores: Sequence[TokenLogprobs]) -> None:
        if self._prompt_logprobs is not None:
            self._prompt_logprobs += map(self._describe, scores)

    def advance(self, token_id: int, logprobs: TokenLogprobs | None, ending: str | None) -> Delta:
        """The delta of one sampled token. `ending` is the scheduler's reason, if it has one."""
        owner, params = self.owner, self.params
        if token_id < 0:
            return Delta.failure(owner.id, RequestError(_NO_TOKEN))
        if self.current.choices:
            self._next_pass(token_id)
            return Delta(owner.id, self.index)
        self._num_tokens += 1
        delta = Delta(owner.id, self.index, "", (token_id,))
        delta.num_cached_tokens = owner.num_cached_tokens
        delta.scheduled_time = owner.scheduled_time
        if logprobs is not None:
            delta.logprobs = (self._describe(logprobs, len(params.logprob_token_ids or ())),)
        if self._prompt_logprobs is not None:
            delta.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
            self.scores_prompt = False
        if self.grammar is not None and ending != "stop":
            self.grammar.accept(token_id)
        detokenizer = self._detokenizer
        if detokenizer is not None and (ending != "stop" or params.include_stop_str_in_output):
            delta.text = detokenizer.push(token_id, self._num_tokens > params.min_tokens)
            if detokenizer.stop_string is not None:
                if self.grammar and self.grammar.is_json and not params.include_stop_str_in_output:
                    return Delta.failure(owner.id, RequestError(CUT_SHORT, "stop"))
                delta.finish_reason, delta.stop_reason = "stop", detokenizer.stop_string
                return delta
        if ending is None:
            is_looping = self._repetition is not None and self._repetition.is_looping(token_id)
            if is_looping and self._num_tokens >= params.min_tokens:
                delta.stop_reason = "repetition_detected"
                return self._finish(delta, "repetition")
            return delta
        if self._next_pass(token_id):
            self._was_cut |= ending == "length"
            return delta
        if ending == "stop" and token_id != self._eos_token_id:
            delta.stop_reason = token_id
        elif ending == "length":
            delta.stop_reason = owner.request.cut_reason
        return self._finish(delta, "length" if self._was_cut else ending)

    def check_grammar(self) -> None:
        if self.grammar is not None and self.grammar.error is not None:
            raise RequestError(self.grammar.error, "structured_outputs")

    def settle(self, delta: Delta) -> Delta:
        """What becomes of `advance`'s delta, now that the grammar is up to date."""
        try:
            self.check_grammar()
        except RequestError as error:
            return Delta.failure(self.owner.id, error.with_traceback(None))
        if self.grammar is not None and self.grammar.finished and delta.finish_reason != "stop":
            delta.stop_reason = None
            return self._finish(delta, "stop")
        return delta

    def _next_pass(self, token_id: int) -> bool:
        if self._passes is None:
            return False
        try:
            self.current = self._passes.send(token_id)
        except StopIteration:
            return False
        return True

    def _finish(self, delta: Delta, reason: str) -> Delta:
        delta.finish_reason = reason
        if self._detokenizer is not None:
            delta.text += self._detokenizer.flush()
        return delta

    def _describe(self, logprobs: TokenLogprobs, num_listed: int = 0) -> Logprobs:
        token_ids, values, first_rank = logprobs
        tokenizer, described = self._tokenizer, {}
        for rank, (token_id, value) in enumerate(
            zip(token_ids.tolist(), values.tolist(), strict=True)
        ):
            text = None
            if tokenizer is not None:
                text = tokenizer.token_bytes(token_id).decode(errors="replace")
            if rank < len(token_ids) - num_listed:
                described[token_id] = Logprob(value, rank or first_rank, text)
            else:
                described.setdefault(token_id, Logprob(value, None, text))
        return described
