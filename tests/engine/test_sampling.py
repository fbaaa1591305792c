"""Every field of SamplingParams, through LLM."""

import json
import math
import re
import shutil
from collections import Counter

import pytest

from snugllm import SamplingParams, StructuredOutputsParams
from snugllm.errors import ConfigError, RequestError

PROMPT, EOS = "the rain in", 2


@pytest.fixture
def complete(llm):
    def complete_(**params):
        params = {"temperature": 0, "max_tokens": 12, **params}
        return llm.generate(PROMPT, SamplingParams(**params))[0].outputs[0]

    return complete_


@pytest.fixture
def first_tokens(llm):
    def draw(n=300, **params):
        (output,) = llm.generate(PROMPT, SamplingParams(n=n, seed=0, max_tokens=1, **params))
        return Counter(each.token_ids[0] for each in output.outputs)

    return draw


@pytest.fixture
def ranked(complete):
    """The first token's candidates with their probabilities, likeliest first."""
    (logprobs,) = complete(max_tokens=1, logprobs=-1).logprobs
    return sorted(
        ((t, math.exp(each.logprob)) for t, each in logprobs.items()), key=lambda p: -p[1]
    )


def test_logprobs(llm, complete, ranked):
    assert len(ranked) == 512
    assert sum(p for _, p in ranked) == pytest.approx(1, abs=1e-4)
    output = complete(logprobs=2, logit_bias={ranked[9][0]: 100})
    first = output.logprobs[0]
    assert {t: each.rank for t, each in first.items()} == {
        ranked[rank - 1][0]: rank for rank in (10, 1, 2)
    }
    assert first[ranked[9][0]].decoded_token == llm.get_tokenizer().decode(ranked[9][0])
    chosen = [step[t].logprob for step, t in zip(output.logprobs, output.token_ids, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(chosen))
    assert [len(each) for each in complete(logprobs=0).logprobs] == [1] * 12
    assert complete().logprobs is complete().cumulative_logprob is None


def test_prompt_logprobs_equal_those_of_generating_the_same_tokens(llm, complete):
    generated, start = complete(logprobs=3), llm.get_tokenizer().encode(PROMPT)
    params = SamplingParams(n=2, prompt_logprobs=3, max_tokens=1)
    (scored,) = llm.generate({"prompt_token_ids": start + generated.token_ids}, params)
    assert scored.prompt_logprobs[0] is None
    assert scored.prompt_logprobs[len(start) :] == generated.logprobs
    assert llm.generate([[5]], params)[0].prompt_logprobs == [None]


def test_temperature_shapes_the_draws(first_tokens, ranked):
    weights = {token: p**2 for token, p in ranked[:3]}
    counts = first_tokens(n=1500, temperature=0.5, top_k=3)
    for token, weight in weights.items():
        assert counts[token] / 1500 == pytest.approx(weight / sum(weights.values()), abs=0.05)


def test_top_k_top_p_and_min_p_keep_the_likeliest(first_tokens, ranked):
    tokens, p = zip(*ranked, strict=True)
    assert set(first_tokens(top_k=4)) == set(tokens[:4])
    assert set(first_tokens(top_p=sum(p[:2]) + p[2] / 2)) == set(tokens[:3])
    assert set(first_tokens(min_p=(p[1] + p[2]) / 2 / p[0])) == set(tokens[:2])
    assert len(first_tokens(top_k=-1)) > 10


def test_seeds(start, complete):
    def draws(llm):
        return [each.outputs[0].token_ids for each in llm.generate([PROMPT] * 2, SamplingParams())]

    assert complete(temperature=1, seed=5) == complete(temperature=1, seed=5)
    assert complete(temperature=1, seed=5) != complete(temperature=1, seed=-5)
    first, second = draws(start(seed=1))
    assert first != second
    assert draws(start(seed=1)) == [first, second] != draws(start(seed=2))


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 1.5}, {"repetition_penalty": 3}]
)
def test_penalties_follow_their_definitions(llm, complete, penalty):
    allowed = list(range(300, 306))
    output = complete(allowed_token_ids=allowed, logprobs=-1, max_tokens=20, **penalty)
    assert output.token_ids != complete(allowed_token_ids=allowed, max_tokens=20).token_ids
    if "repetition_penalty" not in penalty:  # That one acts on logits, which logprobs hide.
        counts = Counter()
        for token, logprobs in zip(output.token_ids, output.logprobs, strict=True):
            scores = {
                t: logprobs[t].logprob
                - penalty.get("presence_penalty", 0) * (counts[t] > 0)
                - penalty.get("frequency_penalty", 0) * counts[t]
                for t in allowed
            }
            assert token == max(scores, key=scores.get)
            counts[token] += 1


def test_eos_min_tokens_and_ignore_eos(complete):
    eager = {"logit_bias": {EOS: 100}}
    output = complete(**eager)
    assert (output.token_ids, output.text) == ([EOS], "")
    assert (output.finish_reason, output.stop_reason) == ("stop", None)
    assert complete(min_tokens=5, **eager).token_ids.index(EOS) == 5
    output = complete(ignore_eos=True, **eager)
    assert (output.token_ids, output.text, output.finish_reason) == ([EOS] * 12, "", "length")
    assert complete(ignore_eos=True, skip_special_tokens=False, **eager).text == "<|im_end|>" * 12


def test_stop_token_ids(llm, complete):
    token = llm.get_tokenizer().token_to_id("x")
    output = complete(logit_bias={token: 100}, stop_token_ids=[token], ignore_eos=True)
    assert (output.token_ids, output.text, output.stop_reason) == ([token], "", token)
    kept = complete(
        logit_bias={token: 100}, stop_token_ids=[token], include_stop_str_in_output=True
    )
    assert kept.text == "x"


def test_stop_strings(llm, complete):
    xs = {"logit_bias": {llm.get_tokenizer().token_to_id("x"): 100}}
    output = complete(stop=["y", "xxx"], **xs)
    assert (output.text, len(output.token_ids)) == ("", 3)
    assert (output.finish_reason, output.stop_reason) == ("stop", "xxx")
    assert complete(stop="xxx", include_stop_str_in_output=True, **xs).text == "xxx"
    assert complete(stop="xxx", min_tokens=5, **xs).text == "xxx"
    cut = complete(stop="xxx", max_tokens=2, **xs)
    assert (cut.text, cut.finish_reason) == ("xx", "length")
    assert complete(stop="xxx", max_tokens=3, **xs).finish_reason == "stop"


def test_max_tokens_and_the_end_of_the_context(llm):
    for max_tokens in (None, 10**12):
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        (output,) = llm.generate([[5] * 250], params)[0].outputs
        assert (len(output.token_ids), output.finish_reason) == (6, "length")


def test_bad_words_block_the_token_that_would_complete_them(llm, complete):
    x, y = llm.get_tokenizer().convert_tokens_to_ids(["x", "y"])
    bias = {"logit_bias": {x: 100, y: 50}, "max_tokens": 6}
    assert complete(bad_words=["xxx"], **bias).text == "xxyxxy"
    assert complete(bad_words=["x"], **bias).text == "yyyyyy"


def test_infinite_biases_forbid_and_force(complete, ranked):
    (best, _), (second, _) = ranked[:2]
    assert complete(logit_bias={best: -math.inf}).token_ids[0] == second
    assert complete(logit_bias={9: math.inf}, temperature=0.01).token_ids == [9] * 12


def test_detokenize_off(complete):
    output = complete(detokenize=False, logprobs=0)
    assert (output.text, output.token_ids) == ("", complete().token_ids)
    assert output.logprobs[0][output.token_ids[0]].decoded_token is None


def test_structured_outputs(llm):
    constraint = StructuredOutputsParams(regex=r"[0-9]{3}-[ab]{2}")
    (output,) = llm.generate(PROMPT, SamplingParams(n=4, structured_outputs=constraint))
    assert all(re.fullmatch(r"[0-9]{3}-[ab]{2}", each.text) for each in output.outputs)
    assert {each.finish_reason for each in output.outputs} == {"stop"}


def test_constraints_that_leave_no_token_fail_that_request_alone(llm):
    impossible = SamplingParams(allowed_token_ids=[EOS], min_tokens=2)
    bad, good = llm.generate([PROMPT] * 2, [impossible, SamplingParams(ignore_eos=True)])
    assert (bad.outputs[0].finish_reason, good.outputs[0].finish_reason) == ("error", "length")
    assert "rule out every token" in bad.outputs[0].stop_reason
    with pytest.raises(RequestError, match="rule out every token"):
        llm.generate(PROMPT, impossible)


@pytest.mark.parametrize(
    "params",
    [
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": -2},
        {"min_p": 1.5},
        {"presence_penalty": 3},
        {"frequency_penalty": -3},
        {"repetition_penalty": 0},
        {"seed": 2**64},
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"min_tokens": 17},
        {"stop": [""]},
        {"stop": "a", "detokenize": False},
        {"stop_token_ids": [512]},
        {"logprobs": -2},
        {"logit_bias": {512: 1}},
        {"logit_bias": {1: float("nan")}},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [-1]},
        {"bad_words": [5]},
        {"structured_outputs": {"regex": "a", "choice": ["b"]}},
    ],
    ids=str,
)
def test_bad_values_name_their_field(llm, params):
    with pytest.raises(RequestError, match=(name := next(iter(params)))) as caught:
        llm.generate(PROMPT, SamplingParams(**params))
    assert caught.value.param == name


def test_a_field_changed_later_is_checked_too(llm, start):
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(RequestError, match="top_p"):
        llm.generate(PROMPT, params)
    with pytest.raises(RequestError, match="max_logprobs is 20"):
        start().generate(PROMPT, SamplingParams(prompt_logprobs=21))


def test_generation_config(start, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    config = {"top_k": 1, "max_new_tokens": 3, "do_sample": False, "eos_token_id": [EOS, 300]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    llm = start(folder)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=3)
    assert len(llm.generate(PROMPT)[0].outputs[0].token_ids) == 3
    assert len(llm.generate(PROMPT, SamplingParams(ignore_eos=True))[0].outputs[0].token_ids) == 16
    llm = start(folder, generation_config="vllm", override_generation_config={"min_p": 0.5})
    assert llm.get_default_sampling_params() == SamplingParams(min_p=0.5)
    assert (
        llm.generate(PROMPT, SamplingParams(logit_bias={300: 100}))[0].outputs[0].stop_reason == 300
    )
    assert start(generation_config=folder).get_default_sampling_params().top_k == 1
    with pytest.raises(ConfigError, match="Did you mean 'temperature'"):
        start(override_generation_config={"temprature": 1})
