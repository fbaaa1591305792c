"""`use_beam_search`: the `n` best beams of each prompt, as the deltas that `n` samples would be."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from snugllm.engine.beam_search import BeamSearch, beam_decoding
from snugllm.engine.request import Delta, Logprobs, Request
from snugllm.errors import RequestError
from snugllm.sampling_params import BeamSearchParams
from snugllm.server.admission import Ticket
from snugllm.server.api.openai.protocol import GenerationRequest
from snugllm.server.service import Service

_SHAPING = (
    *("stop", "stop_token_ids", "min_tokens", "logit_bias", "allowed_token_ids", "bad_words"),
    *("presence_penalty", "frequency_penalty", "prompt_logprobs", "structured_outputs"),
    *("logprob_token_ids", "repetition_detection", "thinking_token_budget"),
)
_LOGPROB_BYTES = 200


async def search_beams(
    service: Service, request: GenerationRequest, prompts: Sequence[Request], ticket: Ticket
) -> AsyncGenerator[tuple[int, Delta], None]:
    asked, preparer = prompts[0].params, service.engine.preparer
    shaping = [name for name in _SHAPING if getattr(asked, name)]
    if prompts[0].decoding.grammar is not None:
        shaping.append("a constraint")
    if request.repetition_penalty not in (None, 1):
        shaping.append("repetition_penalty")
    if shaping:
        raise RequestError(
            f"Beam search follows the model's own probabilities, so {shaping[0]} cannot apply.",
            "use_beam_search",
        )
    params = BeamSearchParams(asked.n, 1, asked.ignore_eos, length_penalty=request.length_penalty)
    decoding = beam_decoding(preparer, params)
    for position, prompt in enumerate(prompts):
        search = BeamSearch(replace(prompt, decoding=decoding), params, preparer.eos_token_ids)
        while requests := search.requests():
            ticket.hold_result(2 * asked.n * len(requests) * _LOGPROB_BYTES)
            steps: list[Logprobs] = [{} for _ in requests]
            async with aclosing(service.generate(requests, ticket)) as deltas:
                async for index, delta in deltas:
                    (steps[index],) = delta.logprobs or ()
            search.advance(steps)
        for index, beam in enumerate(search.best()):
            token_ids = beam.tokens[len(prompt.prompt_token_ids) :]
            hides_end = beam.finish_reason == "stop" and not asked.include_stop_str_in_output
            tokenizer = service.engine.tokenizer
            text = (
                ""
                if tokenizer is None
                else tokenizer.decode(
                    token_ids[:-1] if hides_end else token_ids, asked.skip_special_tokens
                )
            )
            delta = Delta("", index, text, token_ids, finish_reason=beam.finish_reason)
            if (num_top := asked.logprobs) is not None:
                delta.logprobs = [
                    {
                        key: each
                        for key, each in step.items()
                        if key == own or (each.rank or 0) <= num_top
                    }
                    for own, step in zip(token_ids, beam.logprobs, strict=True)
                ]
            yield position, delta
