"""How a chat's reply is decoded: which marks stay in its text, and where constraints hold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from snugllm.engine.request import Decoding
from snugllm.sampling_params import SamplingParams, StructuredOutputsParams
from snugllm.server.api.openai.tool_choice import calls_constraint
from snugllm.server.service import Service
from snugllm.text.grammar import Constraint
from snugllm.text.replies.preamble import Preamble
from snugllm.text.replies.reader import ReplyShape
from snugllm.text.replies.reasoning import Start


def reply_decoding(
    service: Service, params: SamplingParams, shape: ReplyShape, strict: bool
) -> tuple[Decoding, ReplyShape]:
    """`strict` holds even calls that the model chose to make to their tools' schemas."""
    preparer, tokenizer = service.engine.preparer, service.tokenizer
    special = tokenizer.special_tokens_in(shape.marks)
    shape = replace(shape, hidden=tuple(special) if params.skip_special_tokens else ())
    answer, calls = _constraints(params.structured_outputs, shape, special, strict)
    thinks = None if shape.start is Start.IN_ANSWER else shape.reasoning
    budget = params.thinking_token_budget if thinks else None
    if budget is not None and budget >= (params.max_tokens or service.engine.plan.max_model_len):
        budget = None
    own = replace(params, structured_outputs=answer, thinking_token_budget=None)
    decoding = replace(preparer.decoding(own), kept_token_ids=frozenset(special.values()))
    grammar = decoding.grammar if isinstance(decoding.grammar, Constraint) else None
    if grammar is None and budget is None:
        return decoding, shape
    answers = [(thinks.answer_header if thinks and grammar else "", grammar)]
    if grammar is not None and calls is not None and shape.calls is not None:
        answers.append((shape.calls.header, grammar.grammars.constraint(calls)))
        shape = replace(shape, calls_anywhere=False)
    if thinks or calls:
        sizes = preparer.vocab_size, preparer.eos_token_ids
        preamble = Preamble(tokenizer, *sizes, thinks, shape.start, answers, budget)
        decoding = replace(decoding, grammar=preamble)
    return decoding, shape


def _constraints(
    asked: StructuredOutputsParams | None,
    shape: ReplyShape,
    special: Mapping[str, int],
    strict: bool,
) -> tuple[StructuredOutputsParams | None, StructuredOutputsParams | None]:
    """That of the answer, and that of calls which the model may make in its place."""
    form = shape.calls
    if form is not None and asked is not None and (asked.json is not None or asked.json_object):
        return asked, calls_constraint(form, shape, special)
    if form is None or asked is not None or not strict:
        return asked, None
    if form.header:
        return StructuredOutputsParams(regex="(?s:.*)"), calls_constraint(form, shape, special)
    return calls_constraint(form, shape, special, or_text=True), None
