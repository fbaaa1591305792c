"""Microseconds to sample one row of a large vocabulary on one thread, beside numpy's sort."""

import timeit
from functools import partial

import numpy as np

from snugllm._native import Sampler
from snugllm.backends.interface import SamplerSettings

VOCAB_SIZE = 151_936
NUM_ROWS = 16
CASES = {
    "greedy": {},
    "temperature": {"temperature": 1.0},
    "top_k=50": {"temperature": 1.0, "top_k": 50},
    "top_p=0.9": {"temperature": 1.0, "top_p": 0.9},
    "top_p=0.1": {"temperature": 1.0, "top_p": 0.1},
    "top_p=0.9, repetition penalty": {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.1},
    "top_p=0.9, 20 logprobs": {"temperature": 1.0, "top_p": 0.9, "num_logprobs": 20},
}


def report(name, call):
    seconds = min(timeit.repeat(call, number=5, repeat=5)) / 5
    print(f"{name:32}{seconds / NUM_ROWS * 1e6:8.0f}")


def main():
    random = np.random.default_rng(0)
    # Far flatter than a real model's, which is the hard case for top-p.
    logits = 2 * random.standard_normal((NUM_ROWS, VOCAB_SIZE), np.float32)
    prompt = random.integers(VOCAB_SIZE, size=1000, dtype=np.int32)
    sequences = list(range(NUM_ROWS))
    sampler = Sampler(VOCAB_SIZE)
    for name, settings in CASES.items():
        for sequence in sequences:
            sampler.add(sequence, SamplerSettings(prompt, seed=sequence, **settings))
        report(name, partial(sampler.sample, logits, sequences, {}))
    report("numpy argsort alone", partial(np.argsort, logits))


if __name__ == "__main__":
    main()
