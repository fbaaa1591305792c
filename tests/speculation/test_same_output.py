"""Whatever is drafted, and however the request is run, its answer keeps every bit."""

import dataclasses

import pytest

from snugllm import SamplingParams
from snugllm.engine.speculation.speculator import Speculator
from tests.engine.test_equivalence import COMMON, GREEDY, SAMPLED, SCORED, answers

pytestmark = pytest.mark.usefixtures("eager")

NGRAM = {"method": "ngram", "num_speculative_tokens": 5}
UNSEEDED = SamplingParams(temperature=0.7, top_k=30, n=2, **COMMON)
TORCH = {"backend": "torch", "dtype": "float32"}
SETTINGS = {
    "batched": {},
    "short steps": {"max_num_batched_tokens": 9, "max_num_seqs": 3},
    "preempted": {"num_gpu_blocks_override": 17, "max_num_seqs": 14},
    "alone": {"max_num_seqs": 1, "enable_chunked_prefill": False, "num_threads": 2},
}


def varied(prompts):
    return prompts * 4, [each for each in (GREEDY, SAMPLED, SCORED, UNSEEDED) for _ in prompts]


def accepted_share(llm, metric):
    drafted = metric(llm, "spec_decode_num_draft_tokens")
    assert drafted >= 20
    return metric(llm, "spec_decode_num_accepted_tokens") / drafted


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text", "lfm2", "granite_moe"])
def test_drafts_that_are_mostly_right(start, tiny, prompts, metric, foresee, family):
    expected = answers(foresee(start(tiny(family)).generate(*varied(prompts))))
    for name, arguments in SETTINGS.items():
        llm = start(tiny(family), speculative_config=NGRAM, **arguments)
        assert answers(llm.generate(*varied(prompts))) == expected, name
        assert 0.3 < accepted_share(llm, metric) < 0.9
        assert (metric(llm, "num_preemptions") > 0) == (name == "preempted")
        assert metric(llm, "kv_cache_usage_perc") == 0


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
def test_the_cache_holds_the_answer_and_no_rejected_draft(start, tiny, prompts, foresee, family):
    plain, llm = start(tiny(family)), start(tiny(family), speculative_config=NGRAM)
    (first,) = foresee(plain.generate(prompts[4], GREEDY))
    llm.generate(prompts[4], GREEDY)
    longer = {"prompt_token_ids": [*first.prompt_token_ids, *first.outputs[0].token_ids, 5, 6]}
    (expected,), (second,) = foresee(plain.generate(longer, GREEDY)), llm.generate(longer, GREEDY)
    assert (second.outputs, second.num_cached_tokens) == (expected.outputs, 128)


def test_every_way_to_end_within_a_step(start, prompts, foresee, metric):
    plain, llm = start(max_model_len=180), start(max_model_len=180, speculative_config=NGRAM)
    whole = foresee(plain.generate(prompts, GREEDY))[5].outputs[0]
    words = [plain.get_tokenizer().decode([each]) for each in whole.token_ids]
    changes = [
        *({"max_tokens": count} for count in range(1, 9)),
        *({"stop_token_ids": [each]} for each in whole.token_ids[2:12]),
        *({"stop": [each]} for each in words[2:20] if each.isascii() and each),
        {"stop_token_ids": whole.token_ids[3:9], "min_tokens": 6},
        {"bad_words": ["th", "e a"], "logit_bias": {5: 3.0}},
    ]
    params = [dataclasses.replace(GREEDY, **each) for each in changes]
    # The last prompt meets the end of the context.
    work = [prompts[5]] * len(params) + [prompts[7]], [*params, GREEDY]
    before = metric(plain, "generation_tokens")
    assert answers(llm.generate(*work)) == answers(plain.generate(*work))
    assert metric(llm, "generation_tokens") == metric(plain, "generation_tokens") - before
    assert accepted_share(llm, metric) > 0.3


def test_long_rope_changes_at_the_same_token(start, tiny, foresee):
    plain, llm = start(tiny("phi3")), start(tiny("phi3"), speculative_config=NGRAM)
    most = plain.memory_plan.model().long_after
    prompts = [{"prompt_token_ids": [*range(3, 3 + most - short)]} for short in range(1, 12)]
    expected = answers(foresee(plain.generate(prompts, GREEDY)))
    assert answers(llm.generate(prompts, GREEDY)) == expected


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_vl"])
def test_a_draft_model(start, tiny, prompts, metric, family):
    expected = answers(start(tiny(family)).generate(*varied(prompts)))
    config = {"model": tiny(family), "quantization": "int4", "num_speculative_tokens": 4}
    for name, arguments in SETTINGS.items():
        llm = start(tiny(family), speculative_config=config, **{"max_num_seqs": 8} | arguments)
        assert answers(llm.generate(*varied(prompts))) == expected, name
        assert 0.3 < accepted_share(llm, metric) < 1


def test_a_draft_shares_the_targets_random_numbers_and_penalties(start, tiny, prompts, metric):
    llm = start(speculative_config={"model": tiny("llama")})
    llm.generate(prompts, SAMPLED)
    llm.sleep()
    llm.wake_up()
    llm.generate(prompts, UNSEEDED)
    assert accepted_share(llm, metric) == 1


def test_a_draft_with_a_short_context_gives_up(start, tiny, prompts, metric):
    llm = start(speculative_config={"model": tiny("llama"), "max_model_len": 40})
    assert answers(llm.generate(prompts, GREEDY)) == answers(start().generate(prompts, GREEDY))
    assert accepted_share(llm, metric) == 1


def test_real_ngrams(start, prompts, metric):
    params = dataclasses.replace(GREEDY, allowed_token_ids=[5, 6, 7])
    llm = start(speculative_config=NGRAM)
    assert answers(llm.generate(prompts, params)) == answers(start().generate(prompts, params))
    assert 0 < accepted_share(llm, metric) < 1


@pytest.mark.parametrize(
    ("family", "quantization"), [("qwen3_5_text", "int4"), ("qwen3_5_moe_text", None)]
)
def test_the_prediction_head(start, tiny, prompts, metric, family, quantization):
    folder = tiny(family, mtp_num_hidden_layers=1)
    # At a high temperature the shared random numbers make even a random head right.
    work = prompts * 2, [GREEDY] * 8 + [dataclasses.replace(SAMPLED, temperature=2, top_p=1)] * 8
    expected = answers(start(folder, quantization=quantization).generate(*work))
    for name, arguments in SETTINGS.items():
        llm = start(folder, quantization=quantization, spec_method="mtp", **arguments)
        assert answers(llm.generate(*work)) == expected, name
        assert metric(llm, "spec_decode_num_accepted_tokens") > 10


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_torch(start, tiny, prompts, metric, foresee, monkeypatch, family, overlaps):
    monkeypatch.setattr("snugllm.backends.torch.backend.TorchBackend.overlaps", overlaps)
    work = prompts[3:6] * 2, [GREEDY] * 3 + [SAMPLED] * 3
    expected = foresee(start(tiny(family), **TORCH).generate(*work))
    draft = {"model": tiny(family)} if family == "mistral" else NGRAM
    llm = start(tiny(family), speculative_config=draft, **TORCH)
    for ours, theirs in zip(llm.generate(*work), expected, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        total = theirs.outputs[0].cumulative_logprob
        assert ours.outputs[0].cumulative_logprob == pytest.approx(total, abs=1e-3)
    assert accepted_share(llm, metric) > 0.3


@pytest.mark.parametrize("method", ["ngram", "draft", "mtp"])
def test_steps_overlap_between_the_turns_of_drafts_that_fail(
    start, tiny, prompts, monkeypatch, method
):
    folder = tiny("qwen3_5_text", mtp_num_hidden_layers=1) if method == "mtp" else tiny()
    work = prompts[3:5], SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
    expected = answers(start(folder, **TORCH).generate(*work))
    config = {"ngram": NGRAM, "draft": {"model": tiny(seed=1)}, "mtp": {"method": "mtp"}}[method]
    turns, propose = [], Speculator.propose
    monkeypatch.setattr(Speculator, "propose", lambda self: turns.append(propose(self)))
    monkeypatch.setattr("snugllm.backends.torch.backend.TorchBackend.overlaps", True)
    assert answers(start(folder, speculative_config=config, **TORCH).generate(*work)) == expected
    assert 3 <= len(turns) <= 12


def test_two_ranks(start, prompts, metric, foresee):
    expected = answers(foresee(start(tensor_parallel_size=2).generate(prompts, SAMPLED)))
    llm = start(tensor_parallel_size=2, speculative_config=NGRAM)
    assert answers(llm.generate(prompts, SAMPLED)) == expected
    assert accepted_share(llm, metric) > 0.3
