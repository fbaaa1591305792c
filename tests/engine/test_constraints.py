"""What a constraint can cost: it fails alone, and what the worker forgets changes no result."""

import os
import re
import signal
import time

import pytest

from benches.hostile import reference_chain
from snugllm import SamplingParams
from snugllm.errors import RequestError
from snugllm.text import grammar

WORDS = SamplingParams(
    n=4, seed=0, max_tokens=80, structured_outputs={"regex": r"([a-zé]{1,7} ){5}[.!]"}
)


def texts(llm, params=WORDS):
    return [each.text for each in llm.generate("Hi", params, use_tqdm=False)[0].outputs]


@pytest.mark.parametrize(
    ("constraint", "limit"),
    [
        ({"json": reference_chain(4000)}, "stack"),
        ({"regex": "(a{1000}){1000000}"}, "limit of 1 s|MiB"),
    ],
)
def test_what_kills_the_compiler_is_refused_with_its_limit(llm, constraint, limit):
    before = texts(llm)
    with pytest.raises(RequestError, match=limit):
        texts(llm, SamplingParams(structured_outputs=constraint))
    assert texts(llm) == before


def test_a_worker_that_is_killed_or_has_no_room_changes_no_token(start, monkeypatch):
    llm = start()
    expected = texts(llm)
    assert all(re.fullmatch(WORDS.structured_outputs.regex, each) for each in expected)
    worker, call, calls = llm._engine.preparer.grammars.worker, grammar.Worker.call, []

    def killing(self, *arguments, **limits):
        calls.append(None)
        if len(calls) in (10, 25):
            os.kill(worker.pid, signal.SIGKILL)
        return call(self, *arguments, **limits)

    monkeypatch.setattr(grammar.Worker, "call", killing)
    assert texts(llm) == expected and len(calls) > 25
    arguments = worker._arguments()
    llm.reset_prefix_cache()
    assert worker.pid is None
    monkeypatch.setattr(worker, "_arguments", lambda: (*arguments[:-1], 0))
    assert texts(llm) == expected


def test_a_constraint_that_was_crowded_out_late_is_tried_again_alone(start, monkeypatch):
    llm = start()
    expected, call, fresh = texts(llm), grammar.Worker.call, []

    def dying(self, *arguments, **limits):
        fresh.append(self.pid is None)
        if len(fresh) == 1:
            time.sleep(grammar._CALL_SECONDS * 0.6)
            raise grammar.WorkerDied("memory", None)
        return call(self, *arguments, **limits)

    monkeypatch.setattr(grammar.Worker, "call", dying)
    assert texts(llm) == expected and fresh[:2] == [False, True]


def test_others_go_on_while_a_mask_is_awaited(start, monkeypatch):
    llm = start()
    free = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    expected = texts(llm), texts(llm, free)
    call, beside = grammar.Worker.call, []

    def late(self, method, sequence, source, *arguments, **limits):
        if source is None and not beside:
            beside.append(texts(llm, free))
        return call(self, method, sequence, source, *arguments, **limits)

    monkeypatch.setattr(grammar.Worker, "call", late)
    assert (texts(llm), *beside) == expected
