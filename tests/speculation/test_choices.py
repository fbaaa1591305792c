"""How many drafts a step gets, on a machine whose clock is a formula."""

import random
import statistics
from types import SimpleNamespace

import numpy as np
import pytest

from snugllm.backends.interface import SamplerSettings
from snugllm.config.speculation import parse_speculation
from snugllm.engine.speculation import speculator
from snugllm.engine.speculation.ngram import NgramDrafter
from snugllm.engine.speculation.track import Track
from snugllm.engine.speculation.turns import Turns
from snugllm.engine.speculation.worth import Acceptance, StepCosts, growth_of
from tests.checkpoints import FULL_SIZE
from tests.memory.machines import plan_for

CEILING = 8
DRAFT_FREE_ROWS = 6


def alike(num_rows):
    return 1.0


class Machine:
    """Stands for the scheduler, the clock and a draft model that is right at a given rate."""

    def __init__(self, monkeypatch, num_sequences, free_rows, draft_seconds, growth=alike):
        self.now, self.counts, self.random = 1.0, {}, random.Random(0)
        self.sequences, self.free_rows = range(num_sequences), free_rows
        self.draft_seconds, self.num_unread = draft_seconds, 0
        monkeypatch.setattr(speculator, "time", SimpleNamespace(monotonic=lambda: self.now))
        settings = parse_speculation({"model": "any", "num_speculative_tokens": CEILING})
        self.speculator = speculator.Speculator(settings, self, None, self, True, growth)
        self.growth = growth
        self.begin_requests()

    def begin_requests(self):
        self.num_unread = 0
        for each in self.sequences:
            self.speculator.remove(each)
            request = SimpleNamespace(max_tokens=10**6, cache_salt=None)
            self.speculator.add(each, SamplerSettings(np.zeros(1), seed=0), request)
        self.speculator.propose()
        self.now += self.seconds(100)
        self.speculator.review(100, self.sequences, [1] * len(self.sequences))

    def forget(self, sequence):
        pass

    def gain_of_short_requests(self, right):
        gains = []
        for _ in range(10):
            self.begin_requests()
            gains.append(self.gain(right, 40))
        return statistics.median(gains)

    def __contains__(self, sequence):
        return True

    def stats(self):
        return SimpleNamespace(num_running=len(self.sequences))

    def propose(self, sequence, drafts):
        self.counts[sequence] = drafts

    def seconds(self, rows):
        return max(self.growth(rows) + rows / 50, rows / self.free_rows)

    def draft(self, tracks, most_tokens, pays):
        seconds = self.draft_seconds * max(1, len(tracks) / 4)
        self.num_unread += 1
        while len(tracks[0].drafts) < most_tokens and pays(tracks, seconds):
            self.now += seconds * max(1, self.num_unread / DRAFT_FREE_ROWS)
            self.num_unread = 0
            for each in tracks:
                each.drafts.append(int(self.random.random() < self.right))
                each.guesses.append(0.6)

    def gain(self, right, num_steps=400):
        self.right, started, num_tokens = right, self.now, 0
        for _ in range(num_steps):
            self.counts, rows, tokens = {}, [], []
            self.speculator.propose()
            for each in self.sequences:
                drafts = [1, *self.counts.get(each, ())]
                rows += [each] * len(drafts)
                tokens += [1 if all(drafts[: at + 1]) else -1 for at in range(len(drafts))]
            self.now += self.seconds(len(rows)) * self.random.uniform(0.85, 1.15)
            num_tokens += sum(map(len, self.speculator.review(len(rows), rows, tokens).values()))
        plain = len(self.sequences) / self.seconds(len(self.sequences))
        return num_tokens / (self.now - started) / plain

    def best_fixed_gain(self, right):
        return max(
            sum(right**at for at in range(count + 1))
            * self.seconds(1)
            / (self.seconds(count + 1) + count * self.draft_seconds)
            for count in range(CEILING + 1)
        )


@pytest.mark.parametrize("free_rows", [1.5, 3, 8])
@pytest.mark.parametrize("right", [0.0, 0.3, 0.7, 0.95])
def test_it_is_near_the_best_fixed_length(monkeypatch, free_rows, right):
    machine = Machine(monkeypatch, 1, free_rows, 0.1)
    assert machine.gain(right, 1000) > max(0.96, 0.9 * machine.best_fixed_gain(right))


@pytest.mark.parametrize("right", [0.1, 0.7, 0.95])
def test_a_full_batch_is_left_alone(monkeypatch, right):
    assert Machine(monkeypatch, 32, 4, 0.1).gain(right, 100) > 0.97


def test_a_lucky_timing_makes_no_row_of_a_full_batch_free():
    costs = StepCosts(alike)
    costs.record(32, 32, 0.12)
    costs.record(36, 36, 0.11)
    assert costs(36) < costs(32) < costs.with_drafts(32, 4) / 1.1


def test_a_slow_step_makes_no_row_of_a_full_batch_cheap():
    costs = StepCosts(alike)
    costs.record(320, 32, 0.85)
    for seconds in (0.1, 0.1, 0.15):
        costs.record(32, 32, seconds)
    for count in (1, 8, 100):
        assert costs.with_drafts(32, count) / (32 + count) == pytest.approx(costs(32) / 32)


def test_a_batch_that_still_waits_on_memory_has_cheap_rows():
    costs = StepCosts(alike)
    costs.record(2000, 32, 0.1)
    costs.record(32, 32, 0.02)
    assert costs.with_drafts(32, 32) < 1.05 * costs(32)


def test_drafting_comes_back_when_it_pays_again(monkeypatch):
    machine = Machine(monkeypatch, 1, 6, 0.1)
    machine.gain(0.0)
    assert machine.gain(0.9) > 1.8


@pytest.mark.parametrize("free_rows", [1.5, 3, 8])
def test_short_requests_soon_give_up_on_drafts_that_used_to_pay(monkeypatch, free_rows):
    machine = Machine(monkeypatch, 1, free_rows, 0.1)
    machine.gain_of_short_requests(0.7)
    assert machine.gain_of_short_requests(0.0) > 0.95
    assert machine.gain_of_short_requests(0.8) > 0.85 * machine.best_fixed_gain(0.8)


def test_retries_grow_rare_while_every_draft_fails_and_still_find_better_text(monkeypatch):
    machine = Machine(monkeypatch, 1, 8, 0.15)
    machine.gain(0.7)
    machine.gain(0.0, 100)
    before = machine.speculator.totals.num_drafts
    machine.gain(0.0, 20 * 48)
    assert machine.speculator.totals.num_drafts - before == 20
    machine.gain(1.0, 50)
    assert machine.gain(0.7) > 0.9 * machine.best_fixed_gain(0.7)


def test_a_slow_spell_is_forgotten(monkeypatch):
    machine = Machine(monkeypatch, 1, 8, 0.05)
    machine.free_rows = 1
    machine.gain(0.8, 20)
    machine.free_rows = 8
    machine.gain(0.8, 200)
    assert machine.gain(0.8) > 0.9 * machine.best_fixed_gain(0.8)


def test_a_mixtures_rows_read_more_weights_and_a_dense_models_do_not(tiny):
    assert growth_of(plan_for(tiny("llama")).model())(9) == 1
    growth = growth_of(plan_for(FULL_SIZE / "Qwen3-30B-A3B", weight_paging="none").model())
    # Its experts have 29.0 billion weights, of which a row reads a 16th, and 1.23 billion more.
    for rows in (1, 2, 8, 10**4):
        read = 1.23 + 29.0 * (1 - (15 / 16) ** rows)
        assert growth(rows) == pytest.approx(read / (1.23 + 29.0 / 16), rel=0.01)


class Occasional(Machine):
    """Drafts as n-grams do in new text: at no cost, now and then, and seldom rightly."""

    def draft(self, tracks, most_tokens, pays):
        if self.random.random() < 0.3:
            tracks[0].drafts = [int(self.random.random() < self.right) for _ in range(most_tokens)]
            tracks[0].guesses = [1 - 2 / (3 + at) for at in range(most_tokens)]


@pytest.mark.parametrize("right", [0.1, 0.3, 0.5])
def test_occasional_drafts_do_not_slow_a_mixture(monkeypatch, right):
    machine = Occasional(monkeypatch, 1, 6, 0, lambda rows: 0.3 + 2.8 * (1 - 0.75**rows))
    assert machine.gain(right, 2000) > 0.985


def test_a_lucky_run_makes_no_long_draft_sure():
    acceptance, track = Acceptance(), Track(0, SamplerSettings(np.zeros(1), seed=0), 99, None)
    track.num_right, track.num_expected = 9.0, 6.0
    plain = Track(1, track.settings, 99, None)
    lucky, usual = (sum(acceptance.reaches(each, [0.7] * 15)) for each in (track, plain))
    assert usual < lucky < 1.5 * usual


def drafted(prompt, *outputs, lookup=range(2, 5)):
    track = Track(0, SamplerSettings(np.array(prompt), seed=0), 99, None)
    drafter = NgramDrafter(lookup)
    for tokens in outputs:
        track.output += tokens
        track.drafts = []
        drafter.draft([track], 4, None)
    return track.drafts


def test_ngrams():
    assert drafted([1, 2, 3, 4, 5, 6, 7, 9, 2, 3, 8, 1, 2], [3]) == [4, 5, 6, 7]
    assert drafted([1, 2, 3, 4], [2]) == []
    assert drafted([1, 2, 3, 4], [2], lookup=range(1, 2)) == [3, 4, 2, 3]
    assert drafted([0xD800, 0xDC00, 250_000, 0xD800], [0xDC00])[0] == 250_000
    # A passage goes on being copied, though its last four tokens occur again later.
    passage = [10, 11, 12, 1, 2, 3, 4, 13, 1, 2, 3, 4, 14]
    assert drafted(passage, [10, 11], [12, 1, 2, 3, 4])[0] == 13


def test_rests_grow_while_drafts_fail_and_end_when_one_stands():
    turns, rests = Turns(), []
    for has_gained in [False, True, *[False] * 8, True]:
        turns.end_turn(has_gained)
        rests.append(len(list(iter(turns.take, True))))
    assert rests == [6, 0, 0, 0, 1, 2, 4, 8, 16, 16, 0]


def test_the_gain_of_overlap_is_timed_only_between_overlapped_steps():
    turns = Turns()
    turns.end_overlapped(1.0, 6.0)
    turns.end_turn(False)
    turns.end_overlapped(2.0, 6.0)
    turns.end_overlapped(3.0, 0.0)
    assert turns.overlap_gain == 1
    for step in range(1, 50):
        turns.end_overlapped(3.0 + 4 * step, 6.0)
    assert turns.overlap_gain == pytest.approx(1.5, abs=1e-3)
