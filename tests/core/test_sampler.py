"""The sampler as Python sees it. snugllm-cpu tests it against a naive one."""

from types import MappingProxyType

import numpy as np
import pytest

from snugllm._native import Sampler
from snugllm.backends.interface import SamplerSettings

LOGITS = np.array([[1.0, 4.0, 3.0, 2.0]], np.float32)
LOGPROBS = LOGITS[0] - np.log(np.exp(LOGITS).sum())


def ints(values):
    return np.array(values, np.int32)


def make(**settings):
    sampler = Sampler(4)
    sampler.add(9, SamplerSettings(**{"prompt_token_ids": ints([1]), "seed": 2**64 - 1} | settings))
    return sampler


def draw(sampler, count):
    return [sampler.sample(LOGITS, [9], {})[0][0] for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1]),
        ({"presence_penalty": 1.5}, [1, 2, 1]),
        ({"frequency_penalty": 0.6}, [1, 1, 2]),
        ({"repetition_penalty": 3.0}, [2, 3, 1]),
        ({"min_tokens": 2, "stop_token_ids": [1]}, [2, 2, 1]),
        ({"logit_bias": MappingProxyType({0: 5.0})}, [0, 0, 0]),
        ({"allowed_token_ids": (0, 3)}, [3, 3, 3]),
        ({"bad_words": [[1, 1]]}, [1, 2, 1]),
        ({"temperature": 100.0, "top_k": 1}, [1, 1, 1]),
        ({"temperature": 100.0, "top_k": -1, "top_p": 0.1}, [1, 1, 1]),
        ({"temperature": 100.0, "min_p": 1.0}, [1, 1, 1]),
    ],
)
def test_each_setting_takes_effect(settings, expected):
    assert draw(make(**settings), 3) == expected


def test_the_seed_decides_the_draws():
    first, again, other = (draw(make(temperature=2.0, seed=seed), 40) for seed in (1, 1, 2))
    assert first == again != other


def test_logprobs_are_those_of_the_unmasked_logits():
    sampler = make(num_logprobs=2, temperature=0.5)
    logits = np.repeat(LOGITS, 2, axis=0)
    tokens, logprobs = sampler.sample(logits, [9, 9], {0: ints([0]), 1: ints([0b1000])})
    assert (tokens, list(logprobs)) == ([-1, 3], [1])
    assert (logits == LOGITS).all()
    for ids, values, rank in (logprobs[1], *sampler.score(LOGITS, ints([3]), ints([2]))):
        assert (ids.dtype, ids.tolist(), rank) == (np.int32, [3, 1, 2], 3)
        np.testing.assert_allclose(values, LOGPROBS[ids], atol=1e-6)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: make(temperature=float("nan")), "temperature"),
        (lambda: make(top_p=0.0), "top_p"),
        (lambda: make(seed=-1), "outside the range"),
        (lambda: make(logit_bias={4: 1.0}), "logit_bias holds token 4"),
        (lambda: make(allowed_token_ids=[4]), "allowed_token_ids"),
        (lambda: make().sample(LOGITS, [8], {}), "sequence 8"),
        (lambda: make().sample(LOGITS, [9, 9], {}), "2 rows"),
        (lambda: make().sample(LOGITS, [9], {1: ints([1])}), "past the last"),
        (lambda: make().sample(LOGITS.reshape(2, 2), [9], {}), "rows of 2 logits"),
        (lambda: make().sample(np.ones((4, 2), np.float32).T, [9, 9], {}), "C-contiguous"),
        (lambda: make().score(LOGITS, ints([4]), ints([0])), "targets"),
        (lambda: Sampler(0), "vocabulary"),
    ],
)
def test_bad_input_is_a_value_error(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
