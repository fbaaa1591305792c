"""On the native backend, nothing about how a request is run changes one bit of its answer."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from snugllm import SamplingParams
from snugllm.backends.cpu import CpuBackend
from snugllm.engine.collector import Collector

COMMON = {"max_tokens": 40, "ignore_eos": True, "logprobs": 3}
GREEDY = SamplingParams(temperature=0, **COMMON)
SAMPLED = SamplingParams(seed=7, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.3, **COMMON)
SCORED = SamplingParams(temperature=0, prompt_logprobs=2, **COMMON)


def answers(outputs):
    return [(each.prompt_logprobs, each.outputs) for each in outputs]


@pytest.fixture(params=["llama", "mistral", "qwen3_5_text", "lfm2"])
def model(request, tiny):
    """Mistral's layers see only a sliding window, and the hybrids keep recurrent state."""
    return tiny(request.param)


@pytest.fixture
def work(prompts):
    return prompts * 3, [each for each in (GREEDY, SAMPLED, SCORED) for _ in prompts]


@pytest.fixture
def expected(start, model, work):
    """Each request alone, whole and cold."""
    llm = start(model, enable_prefix_caching=False, enable_chunked_prefill=False, max_num_seqs=1)
    return answers(llm.generate(*work))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"max_num_batched_tokens": 7, "max_num_seqs": 3},
        {"max_num_batched_tokens": 33, "max_num_seqs": 32},
        {"num_threads": 3},
    ],
    ids=["batched", "chunked", "mixed", "threaded"],
)
def test_batching_chunking_and_threads(start, model, work, expected, arguments):
    assert answers(start(model, **arguments).generate(*work)) == expected


def test_cached_against_cold(start, model, work, expected):
    llm = start(model)
    llm.generate(*work)
    again = llm.generate(*work)
    assert answers(again) == expected
    assert again[7].num_cached_tokens == (128 if llm.memory_plan.state_slots else 144)


def test_preempted_against_undisturbed(start, model, work, expected, metric):
    llm = start(model, num_gpu_blocks_override=17, max_num_batched_tokens=64, max_num_seqs=24)
    assert answers(llm.generate(*work)) == expected
    assert metric(llm, "num_preemptions") > 0
    assert metric(llm, "kv_cache_usage_perc") == 0


def test_callers_on_several_threads(start, model, work, expected):
    llm = start(model)
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda *one: llm.generate(*one)[0], *work))
    assert answers(outputs) == expected
    assert len({each.request_id for each in outputs}) == len(outputs)


def test_after_sleeping(start, model, work, expected):
    llm = start(model)
    llm.generate(*work)
    llm.sleep()
    llm.wake_up()
    assert answers(llm.generate(*work)) == expected


def test_n_completions_equal_n_requests(llm, prompts):
    (together,) = llm.generate(prompts[4], dataclasses.replace(SAMPLED, n=5))
    apart = llm.generate(
        [prompts[4]] * 5, [dataclasses.replace(SAMPLED, seed=7 + i) for i in range(5)]
    )
    for index, (one, other) in enumerate(zip(together.outputs, apart, strict=True)):
        assert one == dataclasses.replace(other.outputs[0], index=index)
    assert len({each.text for each in together.outputs}) == 5


def test_streamed_against_not(llm, prompts):
    params = dataclasses.replace(SAMPLED, n=2, stop=["e ", "zz"], prompt_logprobs=1)
    (whole,) = llm.generate(prompts[3], params)
    request = llm._engine.preparer.prepare(prompts[3], params)
    collector, chunks = Collector("s", request), []

    def stream():
        llm._engine.add_request("s", request)
        while llm._engine.has_work():
            for delta in llm._engine.step():
                collector.add(delta)
                chunks.append(collector.take())

    llm._thread.call(stream).result()
    assert [each.finished for each in chunks] == [False] * (len(chunks) - 1) + [True]
    assert [each.prompt_logprobs for each in chunks if each.prompt_logprobs] == [
        whole.prompt_logprobs
    ]
    for one in whole.outputs:
        own = [part for each in chunks for part in each.outputs if part.index == one.index]
        assert "".join(each.text for each in own) == one.text
        assert [token for each in own for token in each.token_ids] == one.token_ids
        assert [each.finish_reason for each in own if each.finished()] == [one.finish_reason]


def test_overlapped_steps(start, model, work, expected, monkeypatch):
    """The native backend, made to take a step ahead of its results as the CUDA one does."""
    submit, last, num_ahead = CpuBackend.submit, [], []

    def submit_ahead(self, step):
        token_ids = step.batch.token_ids
        num_ahead.append((token_ids < 0).sum())
        token_ids[token_ids < 0] = [last[-1 - each] for each in token_ids[token_ids < 0]]
        result = submit(self, step)()
        last[:] = result.token_ids
        return lambda: result

    stopping = [
        SamplingParams(seed=1, max_tokens=60, stop="e"),
        SamplingParams(seed=2, max_tokens=60, stop_token_ids=list(range(100, 200))),
        SamplingParams(seed=3, max_tokens=60, structured_outputs={"regex": "[a-z]{12}"}),
    ]
    stopped = answers(start(model).generate(work[0][:3], stopping))
    monkeypatch.setattr(CpuBackend, "overlaps", True)
    monkeypatch.setattr(CpuBackend, "submit", submit_ahead)
    llm = start(model, num_gpu_blocks_override=24, max_num_batched_tokens=64, max_num_seqs=8)
    outputs = llm.generate(work[0] + work[0][:3], work[1] + stopping)
    assert answers(outputs) == expected + stopped
    assert sum(num_ahead) > 100
