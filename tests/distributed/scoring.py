"""Asks an engine for logprobs, and compares them."""

import numpy as np

from snugllm import LLM, SamplingParams

PROMPT = {"prompt_token_ids": [(7 * i * i + 3) % 61 for i in range(40)]}
SCORED = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5, prompt_logprobs=5)


def engine(folder, size=None, **arguments):
    defaults = {"device": "cpu", "num_threads": 1, "max_num_seqs": 4}
    return LLM(folder, tensor_parallel_size=size, **defaults | arguments)


def scores(llm, prompt=PROMPT, params=SCORED):
    """The greedy tokens, and the best five logprobs at every position."""
    (output,) = llm.generate(prompt, params, use_tqdm=False)
    return scores_of(output)


def scores_of(output):
    completion = output.outputs[0]
    positions = [*filter(None, output.prompt_logprobs or ()), *completion.logprobs]
    best = [sorted(each.logprob for each in position.values())[-5:] for position in positions]
    return list(completion.token_ids), best


def scores_from(folder, size=None, prompt=PROMPT, params=SCORED, **arguments):
    with engine(folder, size, **arguments) as llm:
        return scores(llm, prompt, params)


def assert_close(found, expected, tolerance=2e-4):
    assert found[0] == expected[0]
    np.testing.assert_allclose(found[1], expected[1], atol=tolerance, rtol=0)


def usage_by_rank(llm):
    return llm._thread.call(llm._engine._backend.usage_by_rank).result()
