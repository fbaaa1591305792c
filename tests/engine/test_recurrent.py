"""Recurrent state in the engine: snapshots, forks, failed steps and what it gives back."""

import dataclasses

import pytest

from snugllm import SamplingParams
from snugllm.backends.cpu import backend
from snugllm.backends.cpu.debug import OpLog
from tests.engine.test_equivalence import GREEDY, SAMPLED
from tests.engine.test_failed_steps import SEEDED, SMALL, check, failing

# Like Qwen3.5's, it opens the reasoning in the prompt and leaves it out of earlier turns.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)


@pytest.fixture(params=["qwen3_5_text", "lfm2"])
def model(request, tiny):
    return tiny(request.param)


def test_the_next_turn_hits_although_the_template_drops_the_reasoning(start, model):
    warm, cold = start(model, max_model_len=512), start(model, max_model_len=512)
    messages, length = [], 0
    for question in ("What is the longest river in the whole wide world?", "And then?", "Why so?"):
        messages.append({"role": "user", "content": question})
        cold.reset_prefix_cache()
        turn, fresh = (
            llm.chat(messages, GREEDY, chat_template=THINKING)[0] for llm in (warm, cold)
        )
        assert turn.outputs == fresh.outputs
        assert turn.num_cached_tokens == max(0, length - 8) // 16 * 16
        messages.append({"role": "assistant", "content": "The Nile, they say."})
        length = len(turn.prompt_token_ids)


def test_a_prompt_that_holds_the_last_answer_goes_on_from_its_end(start, model, prompts):
    llm = start(model)
    (first,) = llm.generate(prompts[4], GREEDY)
    longer = {"prompt_token_ids": [*first.prompt_token_ids, *first.outputs[0].token_ids, 5, 6]}
    (second,) = llm.generate(longer, GREEDY)
    assert second.num_cached_tokens == 128
    assert second.outputs == start(model).generate(longer, GREEDY)[0].outputs


@pytest.mark.parametrize("arguments", [{}, {"backend": "torch", "dtype": "float32"}], ids=str)
def test_choices_fork_from_one_prefill(start, model, prompts, metric, arguments):
    llm = start(model, **arguments)
    (together,) = llm.generate(prompts[7], dataclasses.replace(SAMPLED, n=4))
    assert metric(llm, "prefix_cache_hits") == 3 * 128
    apart = start(model, enable_prefix_caching=False, **arguments)
    for index, choice in enumerate(together.outputs):
        (alone,) = apart.generate(prompts[7], dataclasses.replace(SAMPLED, seed=7 + index))
        assert choice.token_ids == alone.outputs[0].token_ids
    assert len({each.text for each in together.outputs}) == 4


def test_sequences_take_turns_at_too_few_slots(start, tiny, prompts):
    model = tiny("qwen3_5_text")
    llm = start(model, max_num_seqs=8, kv_cache_memory_bytes=256_000)
    assert llm.memory_plan.state_slots == 2
    assert "No more than 2 can run at once" in str(llm.memory_plan)
    found, expected = (each.generate(prompts * 2, SAMPLED) for each in (llm, start(model)))
    assert [each.outputs for each in found] == [each.outputs for each in expected]


@pytest.mark.parametrize("op", [4, 30, 120, 333, 700])
def test_a_failed_step_leaves_no_state_behind(start, model, prompts, monkeypatch, op):
    expected = [each.outputs for each in start(model).generate(prompts, SEEDED)]
    observe = failing(lambda *_: None, op)
    monkeypatch.setattr(backend, "debugging", lambda: True)
    monkeypatch.setattr(OpLog, "observer", lambda self, program: observe)
    check(start(model, **SMALL), prompts, SEEDED, expected, most_failures=3)


@pytest.mark.parametrize(
    "arguments", [{}, {"backend": "torch"}, {"tensor_parallel_size": 2}], ids=str
)
def test_slots_are_committed_on_use_and_given_back(start, tiny, prompts, arguments):
    llm = start(tiny("qwen3_5_text"), **arguments)
    plan, params = llm.memory_plan, SamplingParams(temperature=0, max_tokens=2)
    (first,) = llm.generate(prompts[7], params)
    held = llm.memory_usage()["kv_cache_bytes"]
    assert held == 160 * plan.kv_bytes_per_token + 2 * plan.state_bytes_per_slot
    (again,) = llm.generate(prompts[7], params)
    assert (again.num_cached_tokens, again.outputs) == (128, first.outputs)
    llm.reset_prefix_cache()
    assert llm.memory_usage()["kv_cache_bytes"] == 0
