"""vLLM's rarer sampling parameters, and its ways to queue and to pause."""

import asyncio
import random

import pytest

from snugllm import LLM, AsyncLLM, SamplingParams
from snugllm.engine.step.repetition import RepetitionDetector
from snugllm.errors import RequestError
from snugllm.sampling_params import RepetitionDetectionParams

SMALL = {"device": "cpu", "num_threads": 1, "max_model_len": 256}
LONG = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny("llama"), chat_template="{{ messages[0].content }}<think>", **SMALL) as own:
        yield own


def answer(llm, prompt="Once", **params):
    return llm.generate(prompt, SamplingParams(**LONG | params))[0].outputs[0]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_listed_tokens_get_the_logprobs_that_the_whole_vocabulary_would(tiny, backend):
    asked = [{"logprobs": -1}, {"logprob_token_ids": [7, 90, 3]}, {"logprob_token_ids": [90]}]
    params = [SamplingParams(**LONG, **each) for each in [*asked, {"logprobs": 2}]]
    with LLM(tiny("llama"), backend=backend, max_logprobs=-1, dtype="float32", **SMALL) as own:
        whole, *others = [each.outputs[0] for each in own.generate(["Once"] * 4, params)]
        with pytest.raises(RequestError, match="outside the vocabulary"):
            answer(own, logprob_token_ids=[10**6])
    for step, (token_id, every) in enumerate(zip(whole.token_ids, whole.logprobs, strict=True)):
        for output, listed in zip(others, ([7, 90, 3], [90], list(every)[:2]), strict=True):
            found = {key: each.logprob for key, each in output.logprobs[step].items()}
            assert found == pytest.approx({i: every[i].logprob for i in (token_id, *listed)}, 1e-4)
            assert output.logprobs[step][token_id].rank == 1


def test_a_loop_is_noticed_exactly_when_the_output_ends_with_one():
    chance = random.Random(0)
    for _ in range(200):
        least, most = sorted(chance.choices(range(5), k=2))
        count, tokens = chance.randint(2, 3), chance.choices(range(2), k=20)
        detector = RepetitionDetector(RepetitionDetectionParams(most, least, count))
        for end, token_id in enumerate(tokens, 1):
            text, sizes = tokens[:end], range(max(least, 1), most + 1)
            expected = any(text[-n * count :] == text[-n:] * count for n in sizes)
            assert detector.is_looping(token_id) == expected


def test_a_loop_ends_the_output_but_not_before_min_tokens(llm):
    looping = {
        "allowed_token_ids": [50],
        "repetition_detection": RepetitionDetectionParams(2, 0, 3),
    }
    output = answer(llm, **looping)
    assert (output.token_ids, output.finish_reason) == ([50] * 3, "repetition")
    assert len(answer(llm, min_tokens=5, **looping).token_ids) == 5
    with pytest.raises(RequestError, match="min_count"):
        RepetitionDetectionParams(max_pattern_size=2)


@pytest.mark.parametrize("budget", [0, 3])
def test_reasoning_is_closed_at_its_budget_and_the_answer_then_is_free(llm, budget):
    closer = llm.get_tokenizer().encode("</think>", add_special_tokens=False)
    prompt = llm.get_tokenizer().encode("Hi<think>")
    own = answer(llm, prompt, thinking_token_budget=budget, max_tokens=30).token_ids
    forced = answer(llm, prompt).token_ids[:budget] + closer
    assert own == forced + answer(llm, prompt + forced, max_tokens=30 - len(forced)).token_ids


def test_speculation_changes_none_of_these(tiny, llm):
    looping = {"allowed_token_ids": [50], "logprob_token_ids": [7], "max_tokens": 40}
    cases = [looping | {"repetition_detection": RepetitionDetectionParams(1, 1, 20)}, looping]
    with LLM(tiny("llama"), speculative_config={"method": "ngram"}, **SMALL) as own:
        for params in cases:
            assert answer(own, [50] * 30, **params) == answer(llm, [50] * 30, **params)


@pytest.mark.parametrize("side", ["left", "right"])
def test_either_side_of_a_prompt_can_be_cut(llm, side):
    text = "".join(f"word{index} " for index in range(9000))
    ids = llm.get_tokenizer().encode(text)
    cut = {"truncate_prompt_tokens": 20, "truncation_side": side}
    for output in llm.generate([text, ids], SamplingParams(max_tokens=1), tokenization_kwargs=cut):
        assert output.prompt_token_ids == (ids[-20:] if side == "left" else ids[:20])


def test_the_prefix_cache_can_be_passed_over(llm):
    def num_cached(skip):
        params = SamplingParams(max_tokens=1, skip_reading_prefix_cache=skip)
        return llm.generate([9] * 40, params)[0].num_cached_tokens

    assert [num_cached(each) for each in (False, False, True, True)] == [0, 32, 0, 0]


def test_enqueued_prompts_come_back_in_order(llm):
    ids = [*llm.enqueue(["a", "b"], SamplingParams(**LONG)), *llm.enqueue("c")]
    outputs = llm.wait_for_completion()
    assert [(each.request_id, each.prompt) for each in outputs] == list(
        zip(ids, "abc", strict=True)
    )
    assert (outputs[1].outputs[0], llm.wait_for_completion()) == (answer(llm, "b"), [])


def test_a_stream_can_come_several_tokens_at_a_time(llm):
    engine, sizes = llm.llm_engine, []
    engine.add_request("a", "Once", SamplingParams(stream_interval=5, **LONG))
    while engine.has_unfinished_requests():
        sizes += [len(each.outputs[0].token_ids) for each in engine.step()]
    assert sizes == [1, 6, 11, 12]


@pytest.mark.parametrize(
    ("mode", "num_open", "reason"),
    [("abort", 0, "abort"), ("wait", 0, "length"), ("keep", 1, "length")],
)
def test_a_pause_ends_finishes_or_freezes_open_requests_and_holds_new_ones(
    tiny, mode, num_open, reason
):
    async def last(outputs):
        return [each async for each in outputs][-1].outputs[0].finish_reason

    async def main():
        async with AsyncLLM(tiny("llama"), **SMALL) as own:
            inner, pauses = own._async_engine, []
            inner.on_step = lambda _: pauses or pauses.append(inner._thread.pause(mode))
            first = asyncio.ensure_future(last(own.generate("a", SamplingParams(**LONG))))
            while not pauses:
                await asyncio.sleep(0.01)
            await asyncio.wrap_future(pauses[0])
            later = asyncio.ensure_future(last(own.generate("b", SamplingParams(**LONG))))
            while not inner._thread._held:
                await asyncio.sleep(0.01)
            stats = await inner.between_steps(inner.engine.stats)
            assert stats.num_requests_running + stats.num_requests_waiting == num_open
            assert await own.is_paused()
            await own.resume_generation()
            assert (await first, await later) == (reason, "length")

    asyncio.run(main())
