import random

import pytest

from snugllm.engine.speculation import speculator, turns
from snugllm.engine.speculation.ngram import NgramDrafter
from tests.engine.conftest import metric, prompts, start

__all__ = ["metric", "prompts", "start"]


class FreeRows:
    """A step so slow that neither its rows nor any drafting count."""

    def __call__(self, num_rows):
        return 1e9

    def with_drafts(self, num_rows, num_drafts):
        return 1e9

    def record(self, *step):
        pass


@pytest.fixture
def eager(monkeypatch):
    """Every draft is verified, whatever this machine's timings say."""
    monkeypatch.setattr(speculator, "StepCosts", lambda growth: FreeRows())
    monkeypatch.setattr(speculator, "_MARGIN", 1.0)
    monkeypatch.setattr(turns, "_MOST_GAIN", 1.0)
    monkeypatch.setattr(turns, "_FIRST_REST", 2)


@pytest.fixture
def foresee(monkeypatch):
    """`foresee(outputs)` has the n-gram method draft those answers, with a few mistakes."""
    known, rng = {}, random.Random(0)

    def draft(self, tracks, most_tokens, pays):
        for track in tracks:
            done = len(track.output)
            for tokens in known[tuple(track.settings.prompt_token_ids)]:
                if list(tokens[:done]) == track.output:
                    # They go on past the answer's end, as any drafter's may.
                    right = [*tokens[done:], *[7] * most_tokens][:most_tokens]
                    track.drafts = [each if rng.random() < 0.8 else 9 for each in right]
                    track.guesses = [0.8] * most_tokens

    def learn(outputs):
        for each in outputs:
            tokens = known.setdefault(tuple(each.prompt_token_ids), [])
            tokens += [choice.token_ids for choice in each.outputs]
        monkeypatch.setattr(NgramDrafter, "draft", draft)
        return outputs

    return learn
