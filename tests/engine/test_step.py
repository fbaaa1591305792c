"""The native step, and what its sequences reserve."""

from snugllm import SamplingParams
from snugllm._native import Ledger
from snugllm.backends.cpu import CpuBackend
from snugllm.engine.step.loop import StepLoop
from snugllm.memory import MemoryPlan
from snugllm.memory.pricing.runtime import sequence_bytes

SEEDED = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=2)


def test_one_call_gives_what_the_stages_give(start, prompts, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(StepLoop, "_launch")
        whole = start().generate(prompts, SEEDED)
    monkeypatch.setattr(CpuBackend, "step", lambda self, scheduler, *_: scheduler.schedule())
    staged = start().generate(prompts, SEEDED)
    assert [(each.outputs, each.num_cached_tokens) for each in whole] == [
        (each.outputs, each.num_cached_tokens) for each in staged
    ]
    assert all(len(each.outputs[0].token_ids) == 6 for each in whole)


def test_sequences_wait_for_room_in_the_ledger_and_give_it_back(start, prompts, monkeypatch):
    roomy = start()
    expected = [each.outputs for each in roomy.generate(prompts, SEEDED)]
    wanted = sum(sequence_bytes(len(each["prompt_token_ids"])) for each in prompts)
    assert roomy._engine.ledger.usage()["sequences"].peak_bytes == wanted

    monkeypatch.setattr(MemoryPlan, "ledger", lambda self: Ledger({"sequences": wanted // 3}))
    tight = start()
    assert [each.outputs for each in tight.generate(prompts, SEEDED)] == expected
    usage = tight._engine.ledger.usage()["sequences"]
    assert usage.used_bytes == 0 < usage.peak_bytes <= wanted // 3
