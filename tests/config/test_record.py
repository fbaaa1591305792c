"""A record compares, hashes and prints as the frozen dataclass of the same fields does."""

import pickle
from dataclasses import dataclass, field, replace
from itertools import product

from snugllm.record import record


def define(decorator):
    @decorator
    class Span:
        start: int
        end: int = 0
        note: str = field(default="", compare=False, repr=False)

    @decorator
    class Named(Span):
        name: str = ""

    return [
        *(Span(start, end, note) for start, end, note in product((0, 1), (0, 1), "ab")),
        *(Named(0, 0, "a", name) for name in ("", "x")),
    ]


@record
class Labelled:
    text: str

    def __repr__(self):
        return self.text


def test_it_behaves_as_a_frozen_dataclass():
    ours, theirs = define(record), define(dataclass(frozen=True))
    assert list(map(repr, ours)) == list(map(repr, theirs))
    assert [a == b for a in ours for b in ours] == [a == b for a in theirs for b in theirs]
    assert len(set(ours)) == len(set(theirs)) == 6
    assert ours[0] != theirs[0]
    assert replace(ours[0], end=1) == ours[2]


def test_it_keeps_its_own_methods_and_can_be_sent_to_a_rank():
    copy = pickle.loads(pickle.dumps(Labelled("a")))
    assert (copy, repr(copy)) == (Labelled("a"), "a")
