"""A request's fields as `SamplingParams`."""

from __future__ import annotations

import dataclasses
from typing import Any

from snugllm.engine.defaults import SamplingDefaults
from snugllm.errors import RequestError
from snugllm.sampling_params import SamplingParams, StructuredOutputsParams
from snugllm.server.api.openai.protocol import GenerationRequest, Sampled
from snugllm.server.api.openai.response_format import format_constraint, unwrapped

# The other fields of `SamplingParams` have another form, or another name, in a request.
_SAME_NAME = {field.name for field in dataclasses.fields(SamplingParams)} - {
    *("logprobs", "max_tokens", "logit_bias", "structured_outputs")
}


def sampling_params(
    request: Sampled, defaults: SamplingDefaults, max_model_len: int, **route_values: Any
) -> SamplingParams:
    """The request's fields over the model's defaults. `route_values` win over both, except for
    `max_tokens`, which is the route's last resort."""
    given = {name: getattr(request, name) for name in request.model_fields_set & _SAME_NAME}
    values = {"max_tokens": route_values.pop("max_tokens", None)} | defaults.values | given
    asked = request.max_completion_tokens
    if isinstance(request, GenerationRequest):
        asked = request.max_tokens if asked is None else asked
        values["structured_outputs"] = _constraint(request)
        if request.use_beam_search:
            values["temperature"] = 1  # No beam is sampled, and `n` of them may differ even at 0.
        elif request.length_penalty != 1:
            raise RequestError("length_penalty needs use_beam_search.", "length_penalty")
        if request.logprob_token_ids and route_values.get("logprobs") is None:
            raise RequestError("logprob_token_ids needs logprobs to be set.", "logprob_token_ids")
        if request.logit_bias:
            values["logit_bias"] = {
                token_id: max(-100.0, min(bias, 100.0))
                for token_id, bias in request.logit_bias.items()
            }
    if asked is not None:
        if asked > max_model_len:
            raise RequestError(
                f"max_tokens is {asked}, but the maximum context length (max_model_len) is "
                f"{max_model_len} tokens. Lower it, or leave it out.",
                "max_tokens",
            )
        values["max_tokens"] = asked
    if (cap := defaults.max_tokens_cap) is not None:
        values["max_tokens"] = min(values["max_tokens"], cap)
    return SamplingParams(**values | route_values)


def _constraint(request: GenerationRequest) -> StructuredOutputsParams | None:
    found: dict[str, dict[str, Any]] = {}
    if request.response_format and (asked := format_constraint(request.response_format)):
        found["response_format"] = asked
    for kind in ("json", "regex", "choice", "grammar"):
        if (value := getattr(request, f"guided_{kind}")) is not None:
            found[f"guided_{kind}"] = {kind: value}
    if request.structured_outputs is not None:
        found["structured_outputs"] = request.structured_outputs.model_dump(by_alias=True)
    if len(found) > 1:
        raise RequestError(
            f"{' and '.join(found)} each constrain the output. Give only one.", next(iter(found))
        )
    if not found:
        return None
    (fields,) = found.values()
    return StructuredOutputsParams(**fields | {"json": unwrapped(fields.get("json"))})
