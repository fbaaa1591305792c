"""Beam search, as rounds of one-token requests. The prefix cache holds the beams between them."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from snugllm.engine.request import Decoding, Logprobs, Request
from snugllm.errors import RequestError, StepError
from snugllm.progress import progress_bar
from snugllm.sampling_params import BeamSearchParams, SamplingParams

if TYPE_CHECKING:
    from snugllm.engine.preparer import Preparer
    from snugllm.outputs import RequestOutput
    from snugllm.text.tokenizer import Tokenizer


@dataclass
class BeamSearchSequence:
    tokens: list[int]
    """The prompt's, and then the beam's own. `text` spells them all too."""
    logprobs: list[Logprobs] = field(default_factory=list)
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str = "length"


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """The best first."""


def beam_decoding(preparer: Preparer, params: BeamSearchParams) -> Decoding:
    """Twice the width, so that there are enough to go on with however many of them end."""
    try:
        return preparer.decoding(
            SamplingParams(
                temperature=0, max_tokens=params.max_tokens, logprobs=2 * params.beam_width
            )
        )
    except RequestError as error:
        if error.param != "logprobs":
            raise
        raise RequestError(f"Each beam looks at two tokens, so {error}", "beam_width") from None


class BeamSearch:
    """For one prompt: run `requests()`, give their logprobs to `advance`, until there are none."""

    def __init__(
        self, request: Request, params: BeamSearchParams, eos_token_ids: Collection[int]
    ) -> None:
        if request.media is not None and request.media.pieces:
            raise RequestError("A transcription cannot be searched with beams.")
        self._request, self._params = request, params
        self._eos_token_ids = () if params.ignore_eos else eos_token_ids
        # These hold only their own tokens, until `best`.
        self._beams = [BeamSearchSequence([])]
        self._ended: list[BeamSearchSequence] = []

    def requests(self) -> list[Request]:
        if not self._beams or len(self._beams[0].tokens) == self._request.max_tokens:
            return []
        return [self._continued(beam.tokens) for beam in self._beams]

    def advance(self, steps: Sequence[Logprobs]) -> None:
        def grown(total: float, index: int, token_id: int) -> BeamSearchSequence:
            beam = self._beams[index]
            reason = "stop" if token_id in self._eos_token_ids else "length"
            logprobs = [*beam.logprobs, steps[index]]
            return BeamSearchSequence([*beam.tokens, token_id], logprobs, total, None, reason)

        choices = [
            (beam.cum_logprob + each.logprob, index, token_id)
            for index, (beam, step) in enumerate(zip(self._beams, steps, strict=True))
            for token_id, each in step.items()
        ]
        ending = [grown(*each) for each in choices if each[2] in self._eos_token_ids]
        going_on = (each for each in choices if each[2] not in self._eos_token_ids)
        self._ended = self._top([*self._ended, *ending])
        self._beams = [grown(*each) for each in heapq.nlargest(self._params.beam_width, going_on)]
        if len(self._ended) == self._params.beam_width and self._beams:
            # A beam's sum can only fall, so its best hope is its present one at the best length.
            lengths = (len(self._beams[0].tokens), self._request.max_tokens)
            hope = max(self._score(self._beams[0].cum_logprob, each) for each in lengths)
            if hope < self._score_of(self._ended[-1]):
                self._beams = []

    def best(self) -> list[BeamSearchSequence]:
        prompt = self._request.prompt_token_ids.tolist()
        found = self._top([*self._ended, *self._beams])
        return [replace(each, tokens=prompt + each.tokens) for each in found]

    def output(self, tokenizer: Tokenizer | None) -> BeamSearchOutput:
        beams = self.best()
        if tokenizer is not None:
            for beam in beams:
                beam.text = tokenizer.decode(beam.tokens, self._params.skip_special_tokens)
        return BeamSearchOutput(beams)

    def _top(self, beams: list[BeamSearchSequence]) -> list[BeamSearchSequence]:
        return heapq.nlargest(self._params.beam_width, beams, self._score_of)

    def _score_of(self, beam: BeamSearchSequence) -> float:
        return self._score(beam.cum_logprob, len(beam.tokens) - (beam.finish_reason == "stop"))

    def _score(self, total: float, num_tokens: int) -> float:
        """As in vLLM, the length includes the prompt."""
        length = len(self._request.prompt_token_ids) + num_tokens
        return float(total / length**self._params.length_penalty)

    def _continued(self, tokens: list[int]) -> Request:
        request = self._request
        token_ids = np.concatenate([request.prompt_token_ids, np.array(tokens, np.int32)])
        if (media := request.media) is not None:
            if (positions := media.rotary_positions) is not None:
                after = positions.max() + 1 + np.arange(len(tokens), dtype=positions.dtype)
                positions = np.vstack([positions, after[:, None].repeat(positions.shape[1], 1)])
            media = replace(media, token_ids=token_ids, rotary_positions=positions)
        return replace(request, prompt_token_ids=token_ids, max_tokens=1, media=media)


def search_all(
    searches: Sequence[BeamSearch],
    run: Callable[[list[Request]], list[RequestOutput]],
    at_once: int,
    use_tqdm: bool,
) -> None:
    """Takes each to its end. The beams of `at_once` of them share each round."""
    with progress_bar("Searching", len(searches), unit="prompt", disable=not use_tqdm) as bar:
        for start in range(0, len(searches), at_once):
            group = searches[start : start + at_once]
            while rounds := [(each, asked) for each in group if (asked := each.requests())]:
                outputs = iter(run([request for _, asked in rounds for request in asked]))
                for search, asked in rounds:
                    search.advance([_only_step(next(outputs)) for _ in asked])
            bar.update(len(group))


def _only_step(output: RequestOutput) -> Logprobs:
    (completion,) = output.outputs
    if not completion.logprobs:
        raise StepError(f"A beam has failed. {completion.stop_reason}")
    return completion.logprobs[0]
