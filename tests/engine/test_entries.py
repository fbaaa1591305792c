"""The costly requests keep to the least budget that serves them, without a server too."""

import re

import pytest

import snugllm
from benches.entries import ENTRIES, measure
from snugllm.errors import RequestError


@pytest.mark.parametrize("entry", ENTRIES)
def test_the_budget_that_a_refusal_advises_holds(tiny, entry):
    arguments = {"model": tiny("llama"), "device": "cpu", "num_threads": 1, "max_model_len": 128}

    def plan(budget):
        return snugllm.plan(serving=entry != "LLM", memory_budget=budget, **arguments)

    with pytest.raises(RequestError) as refusal:
        plan(plan("20MiB").peak_bytes).require_structured_outputs()
    budget = int(re.search(r"memory_budget=(\d+)MiB", str(refusal.value))[1]) << 20
    rows = list(measure(entry, arguments | {"memory_budget": budget}, num_schemas=300))
    assert rows
    assert [row for row in rows if not row.is_right or row.peak_bytes > budget] == []
