"""Texts of mixed lengths, and an engine to read them."""

import random

import numpy as np

from snugllm import LLM

_WORDS = [
    "the",
    "cat",
    "sat",
    "on",
    "a",
    "mat",
    "while",
    "Rain",
    "fell",
    "over",
    "Seoul",
    "서울",
    "and",
    "café",
    "tables,",
    "twice!",
]


def texts(lengths, seed=0):
    words = random.Random(seed)
    return [" ".join(words.choices(_WORDS, k=length)) for length in lengths]


MIXED = texts([1, 30, 5, 75, 2, 17, 60, 9])
TRUNCATE = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}}


def start(model, **engine_args):
    return LLM(model, **{"dtype": "float32", "device": "cpu", "num_threads": 1} | engine_args)


def embed(llm, prompts=MIXED, **options):
    return np.array([each.outputs.embedding for each in llm.embed(prompts, **options)])


def score(llm, queries, documents, **options):
    return np.array([each.outputs.score for each in llm.score(queries, documents, **options)])
