"""A step that fails takes its own requests with it, and nothing else."""

import itertools

import pytest

from snugllm import SamplingParams
from snugllm.backends.cpu import CpuBackend, backend
from snugllm.backends.cpu.debug import OpLog
from snugllm.engine.step.completion import Completion
from snugllm.errors import EngineError, StepError

SEEDED = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=1)
SMALL = {"max_num_seqs": 3, "max_num_batched_tokens": 48}


def failing(function, *calls):
    """Raises instead of the calls with these numbers."""
    count = itertools.count()
    return lambda *args: 1 / 0 if next(count) in calls else function(*args)


def check(llm, prompts, params, expected, most_failures):
    outputs = [each.outputs for each in llm.generate(prompts, params)]
    failed = [index for index, each in enumerate(outputs) if each[0].finish_reason == "error"]
    assert 1 <= len(failed) <= most_failures
    for index, (got, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert "ZeroDivisionError" in got[0].stop_reason if index in failed else got == wanted
    # These would differ if the failed step had left an unfilled block in the prefix cache.
    assert [each.outputs for each in llm.generate(prompts, params)] == expected
    assert llm._engine.stats().used_blocks == 0
    assert llm._engine.ledger.usage()["sequences"].used_bytes == 0


@pytest.mark.parametrize("scored", [None, 1], ids=["in one call", "in stages"])
@pytest.mark.parametrize("op", [0, 9, 40, 133, 251, 302])
def test_a_failure_at_any_op(start, prompts, monkeypatch, op, scored):
    params = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, prompt_logprobs=scored)
    expected = [each.outputs for each in start().generate(prompts, params)]
    observe = failing(lambda *_: None, op)
    monkeypatch.setattr(backend, "debugging", lambda: True)
    monkeypatch.setattr(OpLog, "observer", lambda self, program: observe)
    check(start(**SMALL), prompts, params, expected, most_failures=3)


@pytest.mark.parametrize("call", [0, 2, 7])
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("where", ["submit", "wait"])
def test_a_failure_on_torch(start, prompts, monkeypatch, call, overlaps, where):
    from snugllm.backends.torch.backend import TorchBackend

    monkeypatch.setattr(TorchBackend, "overlaps", overlaps)
    llm = start(backend="torch", dtype="float32", **SMALL)
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    expected = [each.outputs for each in llm.generate(prompts, params)]
    llm.reset_prefix_cache()
    submit, read = TorchBackend.submit, failing(lambda wait: wait(), call)

    def submit_and_fail_later(self, step):
        wait = submit(self, step)
        return lambda: read(wait)

    broken = failing(submit, call) if where == "submit" else submit_and_fail_later
    monkeypatch.setattr(TorchBackend, "submit", broken)
    check(llm, prompts, params, expected, most_failures=6 if overlaps else 3)


def test_a_fault_in_one_completion_fails_that_request_alone(start, prompts, monkeypatch):
    llm = start(**SMALL)
    expected = [each.outputs for each in llm.generate(prompts, SEEDED)]
    monkeypatch.setattr(Completion, "advance", failing(Completion.advance, 7))
    check(llm, prompts, SEEDED, expected, most_failures=1)


def test_a_call_raises_if_all_of_its_requests_failed(start, monkeypatch):
    llm = start()
    monkeypatch.setattr(CpuBackend, "submit", failing(CpuBackend.submit, 0))
    params = SamplingParams(prompt_logprobs=1)
    with pytest.raises(StepError, match=r"ZeroDivisionError.*sent again"):
        llm.generate(["a b", "b c"], params)
    assert llm.generate("a b", params)[0].outputs[0].token_ids


def test_a_backend_that_cannot_recover_fails_calls_instead_of_hanging_them(start, monkeypatch):
    llm = start()
    monkeypatch.setattr(CpuBackend, "submit", lambda self, step: [][0])
    monkeypatch.setattr(CpuBackend, "recover", lambda self: 1 / 0)
    for _ in range(2):
        with pytest.raises(EngineError, match=r"must be restarted.*ZeroDivisionError"):
            llm.generate(["a b", "b c"], SamplingParams(prompt_logprobs=1))
