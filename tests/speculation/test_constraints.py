"""Requests under a grammar or a thinking budget take several tokens a step, and keep every bit."""

import dataclasses

import pytest

from snugllm import SamplingParams
from snugllm.engine.step import constrained
from snugllm.sampling_params import StructuredOutputsParams
from snugllm.text import grammar
from snugllm.text.replies.preamble import Preamble
from snugllm.text.replies.reasoning import Start, reasoning_format
from snugllm.worker import Worker
from tests.engine.test_equivalence import answers
from tests.speculation.test_same_output import NGRAM, SETTINGS, TORCH, accepted_share

pytestmark = pytest.mark.usefixtures("eager", "patient")

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
CONSTRAINTS = [
    {"json": SCHEMA},
    {"regex": "[a-f ]{40}"},
    {"regex": r"(\d\d-[xyz]+;){3,}"},
    {"choice": ["the first of several answers", "the first and last"]},
    {"grammar": 'root ::= "(" root ")" | [a-z]+ "!"'},
]
THINKS = {"chat_template": "{{ messages[0].content }}<think>"}


@pytest.fixture
def patient(monkeypatch):
    """Masks are waited for, however slow this machine is."""
    monkeypatch.setattr(constrained, "_PATIENCE_SECONDS", 30)
    monkeypatch.setattr(grammar, "_FORESEEN_MASK_SECONDS", 30)


def under(constraint, **params):
    held = constraint and StructuredOutputsParams(**constraint)
    return SamplingParams(structured_outputs=held, max_tokens=40, logprobs=2, **params)


def apart(params):
    return [[5, 6, 20 + index] for index in range(len(params))], params


def varied():
    samplings = {"temperature": 0}, {"seed": 3, "top_k": 5}, {"seed": 4, "top_p": 0.8, "n": 2}
    return apart([under(each, **how) for each in [*CONSTRAINTS, None] for how in samplings])


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_drafts_that_are_mostly_right(start, tiny, metric, foresee, family):
    expected = answers(foresee(start(tiny(family)).generate(*varied())))
    for name, arguments in SETTINGS.items():
        llm = start(tiny(family), speculative_config=NGRAM, **arguments)
        assert answers(llm.generate(*varied())) == expected, name
        assert metric(llm, "kv_cache_usage_perc") == 0


@pytest.mark.parametrize("backend", [{}, TORCH], ids=["native", "torch"])
def test_constrained_drafts_are_accepted(start, metric, foresee, backend):
    work = apart([under(each, temperature=0) for each in CONSTRAINTS])
    expected = foresee(start(**backend).generate(*work))
    llm = start(speculative_config=NGRAM, **backend)
    for ours, theirs in zip(llm.generate(*work), expected, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    assert accepted_share(llm, metric) > 0.3


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_drafters_that_know_nothing_of_the_grammar(start, tiny, metric, method):
    folder = tiny("qwen3_5_text", mtp_num_hidden_layers=1) if method == "mtp" else tiny("llama")
    config = {"method": "mtp"} if method == "mtp" else {"model": folder}
    work = apart([under({"regex": "[^q]{90}"}, temperature=2, seed=seed) for seed in range(6)])
    llm = start(folder, speculative_config=config)
    assert answers(llm.generate(*work)) == answers(start(folder).generate(*work))
    assert metric(llm, "spec_decode_num_accepted_tokens") > 10


def test_every_way_to_end_within_a_step(start, metric, foresee):
    plain, llm = start(), start(speculative_config=NGRAM)
    base = under({"regex": "[a-z ]{60}"}, seed=1)
    whole = foresee(plain.generate([5, 6], base))[0].outputs[0]
    changes = [
        *({"max_tokens": count} for count in range(1, 9)),
        *({"stop_token_ids": [each]} for each in whole.token_ids[2:12]),
        *({"stop": [whole.text[at : at + 3]]} for at in range(2, 30, 2)),
    ]
    work = [[5, 6]] * len(changes), [dataclasses.replace(base, **each) for each in changes]
    assert answers(llm.generate(*work)) == answers(plain.generate(*work))
    assert accepted_share(llm, metric) > 0.3


@pytest.mark.parametrize("constraint", [None, {"json": SCHEMA}])
def test_reasoning_within_a_budget(start, metric, foresee, constraint):
    plain, llm = start(**THINKS), start(speculative_config=NGRAM, **THINKS)
    prompts = [f"Hi {budget}<think>" for budget in range(12)]
    work = prompts, [under(constraint, seed=it, thinking_token_budget=it) for it in range(12)]
    expected = answers(foresee(plain.generate(*work)))
    assert answers(llm.generate(*work)) == expected
    assert metric(llm, "spec_decode_num_accepted_tokens") > 100


def test_foresight_stops_where_the_model_closes_its_own_reasoning(start):
    tokenizer, form = start().get_tokenizer(), reasoning_format(None, "<think>")
    preamble = Preamble(tokenizer, 512, [2], form, Start.IN_REASONING, [("", None)])
    path = tokenizer.encode("So </thin it is </think>\n\nYes, it is.", add_special_tokens=False)
    sequence, masks, foreseen = preamble.fork(), [], []
    for at, token_id in enumerate(path):
        sequence.ask(lambda: masks.append(sequence.mask.tolist()))
        sequence.foresee(path[at:-1], foreseen.append)
        sequence.accept(token_id)
    for at, ahead in enumerate(foreseen, 1):
        assert [each.tolist() for each in ahead] == masks[at : at + len(ahead)]
    assert 3 < len(foreseen[0]) < len(path) - 3
    assert len(foreseen[-2]) == 1


def test_a_worker_that_is_lost_on_a_draft_fails_no_request(start, metric, foresee, monkeypatch):
    work = apart([under(each, seed=2) for each in CONSTRAINTS[:2]])
    expected, call, lost = answers(foresee(start().generate(*work))), Worker.call, []

    def fail_on_drafts(worker, method, *arguments, **options):
        if method == "foresee":
            lost.append(worker.close())
            raise OSError("gone")
        return call(worker, method, *arguments, **options)

    monkeypatch.setattr(Worker, "call", fail_on_drafts)
    llm = start(speculative_config=NGRAM)
    assert answers(llm.generate(*work)) == expected
    assert len(lost) == 2
    assert metric(llm, "spec_decode_num_accepted_tokens") == 0
