"""The on-device sampler, against the native one and against the definitions."""

import numpy as np
import pytest
import torch

from snugllm._native import Sampler
from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.sampling.history import History, sampling_arrays
from snugllm.backends.torch.sampling.sampler import sample, top_logprobs
from snugllm.backends.torch.step.packing import upload
from tests.torch_backend.rig import SETTINGS, sampling

VOCAB = 37


def draw(logits, histories, masks=None, previous=()):
    arrays = sampling_arrays(histories, masks or {}, VOCAB)
    given = upload(arrays, Device(SETTINGS))
    previous = torch.tensor(previous, dtype=torch.int32)
    return sample(torch.from_numpy(logits), given, arrays, previous).tolist()


def tied_logits(random, num_rows):
    """In quarters, so that ties are common and penalties exact."""
    return (random.integers(-8, 9, (num_rows, VOCAB)) / 4).astype(np.float32)


@pytest.mark.parametrize("lag", [0, 1], ids=["read at once", "read a step late"])
def test_greedy_choices_equal_the_native_sampler(lag):
    random = np.random.default_rng(0)
    favourites = {3: 4.0, 4: 4.0, 36: 4.0}
    settings = [
        sampling(),
        sampling([3, 3, 9, 400], repetition_penalty=2.0, logit_bias=favourites),
        sampling([3], frequency_penalty=0.5, presence_penalty=0.25, logit_bias=favourites),
        sampling(presence_penalty=-1.0, allowed_token_ids=[0, 31, 32, 36]),
        sampling(min_tokens=9, stop_token_ids=[3, 4], logit_bias=favourites),
        sampling(bad_words=[[36], [3, 3], [4, 3, 4], [4, 4, 4, 4]], logit_bias=favourites),
        sampling(temperature=1.5, top_k=1),
        sampling(temperature=0.5, top_p=1e-6),
        sampling(pooled_from=VOCAB - 4),
    ]
    native, histories = Sampler(VOCAB), [History(each, VOCAB) for each in settings]
    for sequence, each in enumerate(settings):
        native.add(sequence, each)
    unread = []
    for _ in range(60):
        order, logits = random.permutation(len(settings)).tolist(), tied_logits(random, 9)
        masks = {
            order.index(3): np.array([-1], np.int32),
            0: np.array([-(1 << 31) + 57, 17], np.int32),
        }
        previous = unread[-1][1] if unread else ()
        tokens = draw(logits, [histories[each] for each in order], masks, previous)
        assert tokens == native.sample(logits, order, masks)[0]
        for index, sequence in enumerate(order):
            histories[sequence].expect(index)
        unread.append((order, tokens))
        if len(unread) > lag:
            for sequence, token in zip(*unread.pop(0), strict=True):
                histories[sequence].append(token)


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 12, "top_p": 0.7, "min_p": 0.1}],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(options):
    (logits,) = tied_logits(np.random.default_rng(1), 1)
    order = np.argsort(-logits, kind="stable")[: options.get("top_k")]
    weights = np.exp((logits[order] - logits.max()) / 0.8)
    weights[weights < options.get("min_p", 0)] = 0
    weights[np.cumsum(weights) - weights >= options.get("top_p", 2) * weights.sum()] = 0
    expected = np.zeros(VOCAB)
    expected[order] = weights / weights.sum()

    count = 4000
    histories = [History(sampling(seed=i, temperature=0.8, **options), VOCAB) for i in range(count)]
    found = np.bincount(draw(np.tile(logits, (count, 1)), histories), minlength=VOCAB) / count
    assert not found[expected == 0].any()
    assert (np.abs(found - expected) <= 4 * np.sqrt(expected / count)).all()


def test_a_draw_depends_on_its_seed_and_step_and_not_on_its_neighbours():
    logits = tied_logits(np.random.default_rng(2), 3)
    alone, beside = [], []
    history = History(sampling(seed=2**64 - 1, temperature=1.0), VOCAB)
    for step in range(30):
        other = History(
            sampling(temperature=1.0, **[{"top_k": 2}, {"top_p": 0.3}][step % 2]), VOCAB
        )
        alone += draw(logits[1:2], [history])
        beside.append(draw(logits, [other, history, History(sampling(), VOCAB)])[1])
        history.expect(0)
        history.append(alone[-1])
    assert alone == beside
    assert len(set(alone)) > 5


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.5}], ids=str)
def test_a_row_with_no_token_fails_alone(options):
    logits = np.zeros((4, VOCAB), np.float32)
    logits[:, 5], logits[0, 9], logits[1, 9] = 99, np.nan, np.inf
    histories = [History(sampling(**options), VOCAB) for _ in logits]
    assert draw(logits, histories, {2: np.zeros(2, np.int32)}) == [-1, -1, -1, 5]


@pytest.mark.parametrize("count", [0, 3, VOCAB])
def test_logprobs_equal_the_native_ones(count):
    logits, targets = tied_logits(np.random.default_rng(3), 6), np.arange(6, dtype=np.int32) * 7
    found = top_logprobs(torch.from_numpy(logits).bfloat16(), torch.from_numpy(targets), count)
    expected = Sampler(VOCAB).score(logits, targets, np.full(6, count, np.int32))
    for ids, values, rank, native in zip(*found, expected, strict=True):
        assert (ids.tolist(), rank) == (native[0].tolist(), native[2])
        np.testing.assert_allclose(values, native[1], atol=1e-5)


def test_a_token_outside_the_vocabulary_never_reaches_the_device():
    with pytest.raises(ValueError, match="outside the vocabulary"):
        History(sampling(logit_bias={VOCAB: 1.0}), VOCAB)
