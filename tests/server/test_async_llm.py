import asyncio

import pytest

from snugllm import AsyncEngineArgs, AsyncLLM, SamplingParams
from snugllm.engine.async_llm import async_engine_of
from snugllm.errors import EngineError, RequestError
from snugllm.sampling_params import RequestOutputKind
from tests.server.servers import HELLO, wait_until

ARGS = {"max_model_len": 2048, "num_threads": 1, "device": "cpu"}
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, n=64)


@pytest.fixture(scope="module")
def llm(tiny):
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(tiny("llama")), **ARGS))
    yield llm
    llm.shutdown()


async def collect(outputs):
    return [each async for each in outputs]


def test_every_kind_of_output_tells_the_same_story(llm):
    async def main():
        params = [SamplingParams(seed=1, n=2, output_kind=kind) for kind in RequestOutputKind]
        return await asyncio.gather(*(collect(llm.generate("Hi", each)) for each in params))

    cumulative, deltas, (final,) = asyncio.run(main())
    for outputs in (cumulative, deltas):
        assert [each.finished for each in outputs] == [False] * (len(outputs) - 1) + [True]
    assert cumulative[-1].outputs == final.outputs
    for whole in final.outputs:
        own = [c for each in deltas for c in each.outputs if c.index == whole.index]
        assert "".join(c.text for c in own) == whole.text
        assert [i for c in own for i in c.token_ids] == whole.token_ids


def test_chat_applies_the_template(llm):
    *_, last = asyncio.run(collect(llm.chat(HELLO, SamplingParams(max_tokens=2), "mine")))
    expected = llm.get_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)
    assert (last.request_id, last.prompt_token_ids) == ("mine", expected)


def test_abort_ends_the_generator_and_frees_its_id(llm):
    async def main():
        outputs = llm.generate("Hi", ENDLESS, "a")
        await anext(outputs)
        with pytest.raises(RequestError, match="in use"):
            await anext(llm.generate("Hi", ENDLESS, "a"))
        await llm.abort(["a", "unknown"])
        *_, last = await collect(outputs)
        assert last.finished and {each.finish_reason for each in last.outputs} == {"abort"}
        assert await collect(llm.generate("Hi", SamplingParams(), "a"))

    asyncio.run(main())


def test_a_cancelled_task_stops_its_work(llm):
    async_engine = async_engine_of(llm)
    before = async_engine.engine.stats().generation_tokens

    async def main():
        task = asyncio.ensure_future(collect(llm.generate("Hi", ENDLESS)))
        while not async_engine.engine.has_work():
            await asyncio.sleep(0.001)
        task.cancel()

    asyncio.run(main())
    wait_until(lambda: not async_engine.engine.has_work() and async_engine.stats.used_blocks == 0)
    assert async_engine.stats.generation_tokens - before < 64 * 1000


def test_a_bad_prompt_raises(llm):
    with pytest.raises(RequestError, match="empty"):
        asyncio.run(collect(llm.generate("")))


def test_sleep_and_shutdown(tiny):
    async def main():
        greedy = SamplingParams(temperature=0, output_kind=RequestOutputKind.FINAL_ONLY)
        async with AsyncLLM(tiny("llama"), **ARGS) as llm:
            (before,) = await collect(llm.generate("Hi", greedy))
            await llm.sleep()
            assert (await llm.memory_usage())["weights_bytes"] == 0
            with pytest.raises(EngineError, match="asleep"):
                await collect(llm.generate("Hi", greedy))
            await llm.wake_up()
            assert (await collect(llm.generate("Hi", greedy)))[0].outputs == before.outputs
            outputs = llm.generate("Hi", ENDLESS)
            await anext(outputs)
        with pytest.raises(EngineError):
            await collect(outputs)
        with pytest.raises(EngineError, match="shut down"):
            await llm.check_health()

    asyncio.run(main())
