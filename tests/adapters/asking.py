"""An engine with room for adapters, and what it gives for a prompt."""

import dataclasses

import numpy as np
import torch

from snugllm import LLM, SamplingParams

PROMPT = {"prompt_token_ids": list(range(30, 71))}
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)
SCORED = dataclasses.replace(GREEDY, prompt_logprobs=0)


def start(model, **engine_args):
    defaults = {"dtype": "float32", "device": "cpu", "num_threads": 1, "max_model_len": 256}
    return LLM(model, **defaults | {"enable_lora": True} | engine_args)


def logprobs(output):
    (found,) = output.outputs
    return [it[token].logprob for token, it in zip(found.token_ids, found.logprobs, strict=True)]


def answer(llm, adapter):
    return logprobs(llm.generate(PROMPT, GREEDY, lora_request=adapter)[0])


def error_against(oracle, output):
    """The largest difference in a logprob, over the output and any scored prompt."""
    ids = output.prompt_token_ids + output.outputs[0].token_ids
    with torch.no_grad():
        table = oracle(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)
    scored = zip(ids[1:], (output.prompt_logprobs or [None])[1:], strict=False)
    found = [each[token].logprob for token, each in scored] + logprobs(output)
    return np.abs(table[range(len(ids) - 1), ids[1:]].numpy()[-len(found) :] - found).max()
