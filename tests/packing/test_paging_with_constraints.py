"""The worker of structured outputs needs room, which paged weights would otherwise take."""

import re

import pytest

import snugllm
from snugllm import SamplingParams
from snugllm.config import EngineArgs, load_model_config
from snugllm.errors import RequestError
from snugllm.memory.planner import budget_for_context
from snugllm.memory.pricing import runtime
from snugllm.sampling_params import StructuredOutputsParams
from tests.memory.machines import MIB, plan_for
from tests.packing.asking import SMALL, answers, started

WIDE = {"hidden_size": 512, "intermediate_size": 512, "num_local_experts": 32}
LARGE = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 4}


def advised_budget(plan):
    try:
        plan.require_structured_outputs()
    except RequestError as refusal:
        return int(re.search(r"memory_budget=(\d+)MiB", str(refusal))[1]) * MIB


@pytest.mark.parametrize("serving", [False, True])
@pytest.mark.parametrize("mode", ["auto", "all"])
@pytest.mark.parametrize("sizes", [{"num_local_experts": 4}, {}, LARGE], ids=str)
def test_they_have_room_or_are_refused_with_a_budget_that_serves(tiny, serving, mode, sizes):
    def plan(**more):
        given = {"serving": serving, "weight_paging": mode, "hf_overrides": sizes}
        return plan_for(tiny("mixtral", **WIDE), **given | more)

    least, whole = plan().start_bytes, plan(weight_paging="none").start_bytes
    for budget in [*range(least, least + 240 * MIB, 17 * MIB), max(least, whole - MIB), whole]:
        found = plan(memory_budget=budget)
        assert found.fits
        if advised := advised_budget(found):
            assert advised > budget and not advised_budget(plan(memory_budget=advised))
            assert budget - (least if found.paged_bytes else whole) < 64 * MIB
        else:
            paging = found.backend_settings().paging
            running = found.peak_bytes - found.loading_bytes - (paging.spare_bytes if paging else 0)
            assert running + found.structured_outputs_bytes <= budget


def test_experts_have_the_workers_room_only_while_it_does_not_run(tiny):
    folder, arguments = tiny("mixtral", **WIDE), {"dtype": "float32"}
    least = snugllm.plan(str(folder), **SMALL, **arguments).start_bytes
    letters = StructuredOutputsParams(regex="[a-z]{9}")
    params = SamplingParams(temperature=0, max_tokens=12, structured_outputs=letters)

    def constrained(llm):
        return llm.generate("Hi", params, use_tqdm=False)[0].outputs[0].text

    with started(folder, **arguments, weight_cache=False) as llm:
        expected, text = answers(llm), constrained(llm)
    with started(folder, **arguments, memory_budget=least + 64 * MIB) as llm:
        plan, grammars = llm.memory_plan, llm._engine.preparer.grammars
        spare = plan.backend_settings().paging.spare_bytes
        assert spare > 20 * MIB and "of slots while in use" in str(plan)

        def held():
            assert answers(llm) == expected
            return llm.memory_usage()["weights_bytes"]

        start_worker, at_start = grammars.worker._start, []

        def watched_start():
            at_start.append(llm.memory_usage()["weights_bytes"])
            start_worker()

        grammars.worker._start = watched_start
        alone = held()
        assert constrained(llm) == text
        assert max(*at_start, held()) < alone - spare + 6 * MIB
        grammars.release()
        assert held() == alone

        # The worker may outlast the weights.
        llm.sleep()
        grammars.check(grammars.constraint(letters))
        llm.wake_up()
        assert held() < alone - spare + 6 * MIB


def test_the_workers_room_costs_no_context(tiny, monkeypatch):
    given = {"hf_overrides": LARGE | {"max_position_embeddings": 1 << 16}, "quantization": "int4"}
    folder = tiny("mixtral", **WIDE)
    least = plan_for(folder, **given).start_bytes
    budgets = [least + each * MIB for each in (50, 70, 120)]
    plans = [plan_for(folder, **given, memory_budget=each) for each in budgets]
    assert not any(map(advised_budget, plans))
    monkeypatch.setattr(runtime, "grammar_bytes", lambda vocab_size: 0)
    for budget, plan in zip(budgets, plans, strict=True):
        assert plan.max_model_len == plan_for(folder, **given, memory_budget=budget).max_model_len


def test_a_longer_context_is_never_advised_by_a_smaller_budget(tiny):
    folder = tiny("mixtral", **WIDE)
    sizes = LARGE | {"max_position_embeddings": 1 << 16}
    given = {"device": "cpu", "num_threads": 1, "hf_overrides": sizes}
    whole = plan_for(folder, **given, weight_paging="none").start_bytes + 100 * MIB
    args = EngineArgs.create(model=str(folder), memory_budget=whole, **given)
    wanted = plan_for(folder, **given, memory_budget=whole).max_model_len + 500
    assert plan_for(folder, **given, memory_budget=whole - 200 * MIB).max_model_len > wanted
    advised = int(re.search(r"\d+", budget_for_context(args, load_model_config(args), wanted))[0])
    assert advised * MIB > whole
    assert plan_for(folder, **given, memory_budget=advised * MIB).max_model_len >= wanted
