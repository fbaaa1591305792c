"""Random arrivals, aborts, resets and sleeps never change an answer or leak a block."""

import random

import pytest

from snugllm import EngineArgs, SamplingParams
from snugllm.engine.collector import Collector
from snugllm.engine.engine import Engine


def random_work(rng):
    """Over two tokens, so that prefixes collide."""
    params = SamplingParams(
        n=rng.choice([1, 1, 3]),
        seed=rng.randrange(100),
        max_tokens=rng.randint(1, 40),
        stop=rng.choice([None, "e"]),
        prompt_logprobs=rng.choice([None, 0]),
        presence_penalty=0.5,
        structured_outputs=rng.choice([None, None, {"regex": "[a-f]{9}"}]),
    )
    runs = [[rng.choice([5, 6])] * 16 for _ in range(4)]
    return [token for run in runs for token in run][: rng.randint(1, 64)], params


@pytest.mark.parametrize(("family", "seed"), [("llama", 0), ("llama", 1), ("mistral", 2)])
def test_disturbed_against_undisturbed(tiny, start, family, seed):
    rng = random.Random(seed)
    work = [random_work(rng) for _ in range(80)]
    expected = start(tiny(family), max_model_len=96).generate(*zip(*work, strict=True))
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "num_gpu_blocks_override": 9}
    engine = Engine(
        EngineArgs(model=tiny(family), device="cpu", num_threads=1, max_model_len=96, **sizes)
    )
    collectors, arrivals = {}, list(enumerate(work))
    while arrivals or engine.has_work():
        chance = rng.random()
        if chance < 0.15 and arrivals:
            index, (prompt, params) = arrivals.pop()
            request = engine.preparer.prepare(prompt, params, priority=rng.randrange(3))
            engine.add_request(str(index), request)
            collectors[str(index)] = Collector(str(index), request)
        elif chance < 0.17 and (running := [k for k, c in collectors.items() if not c.finished]):
            del collectors[victim := rng.choice(running)]
            engine.abort(victim)
        elif chance < 0.18:
            engine.reset_prefix_cache()
        elif chance < 0.19:
            engine.sleep()
            engine.wake_up()
        for delta in engine.step():
            collectors[delta.request_id].add(delta)
    stats = engine.stats()
    engine.close()
    assert (stats.used_blocks, stats.num_requests_running, stats.num_requests_waiting) == (0, 0, 0)
    assert stats.num_preemptions > 0
    assert 40 < len(collectors) < 80
    for key, collector in collectors.items():
        output, wanted = collector.output(), expected[int(key)]
        assert (output.prompt_logprobs, output.outputs) == (wanted.prompt_logprobs, wanted.outputs)
