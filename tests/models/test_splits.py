"""Tensor-parallel splits, run as threads of one process on the native backend."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from snugllm.backends import create_backend
from snugllm.backends.interface import BackendSettings, Scoring, Step
from snugllm.config import EngineArgs, load_model_config
from snugllm.errors import ConfigError
from snugllm.graph.model import Shard
from snugllm.layers.split import split_heads, split_width
from snugllm.media.processors import load_processor
from snugllm.media.processors.interface import Header
from snugllm.models import build_model
from snugllm.weights import open_weights
from tests.checkpoints import FAMILIES

NUM_TOKENS, BLOCK_SIZE, NUM_BLOCKS = 40, 16, 8


@dataclass
class ThreadCollectives:
    rank: int
    parts: list
    barrier: threading.Barrier

    def all_reduce(self, x):
        return sum(self._exchange(x))

    def all_gather(self, x, widths):
        return np.concatenate(self._exchange(x), axis=1)

    def _exchange(self, x):
        self.parts[self.rank] = x.copy()
        self.barrier.wait()
        parts = list(self.parts)
        self.barrier.wait()
        return parts


def encode_something(backend, config):
    """Runs the encoder, if there is one, on a random payload."""
    processor = load_processor(config)
    if processor is None:
        return None
    modality = next(iter(processor.max_items))
    layout = processor.layout(
        Header(modality, 90, 60, num_samples=9000), processor.defaults(modality)
    )
    payload = np.random.default_rng(0).uniform(0, 255, layout.payload_shape)
    inputs = processor.encoder_inputs(layout, payload.astype(layout.payload_type), 0)
    if modality == "audio":
        inputs["mel"] /= 255
        inputs["slots.1"] = inputs["positions"]
    media = backend.encode(layout.slices[0].encoder, inputs)
    return None if media is None else media.copy()


def prompt_logprobs(folder, shard, collectives=None):
    args = EngineArgs(model=str(folder), dtype="float32")
    config = load_model_config(args)
    model = build_model(config, shard, frozenset({"image", "audio"}))
    groups, rows = model.kv_groups, np.arange(NUM_TOKENS, dtype=np.int32)
    sizes = (BLOCK_SIZE, (NUM_BLOCKS,) * len(groups), 128, 1, NUM_TOKENS, NUM_TOKENS, 1)
    settings = BackendSettings("native", "cpu", "float32", "float32", *sizes, state_slots=1)
    backend = create_backend(model, settings, collectives)
    with open_weights(model, config, args, 1) as weights:
        backend.load(weights)
    media = encode_something(backend, config)
    ids = np.random.default_rng(0).integers(0, model.vocab_size, NUM_TOKENS, np.int32)
    axes = model.num_position_axes
    batch = SimpleNamespace(
        token_ids=ids,
        positions=rows,
        rotary_positions=rows if axes == 1 else np.tile(rows[:, None], axes),
        last_visible=rows,
        query_starts=np.array([0, NUM_TOKENS], np.int32),
        slots=[rows[:0] if group.cross_tokens else rows for group in groups],
        block_tables=[np.arange(NUM_BLOCKS, dtype=np.int32)[None]] * len(groups),
        state_reads=np.where(rows == 0, -2, -1).astype(np.int32),
        state_writes=np.where(rows == NUM_TOKENS - 1, 0, -1).astype(np.int32),
        sample_rows=rows[:0],
        sample_sequences=[],
    )
    media_rows = None if media is None else rows[: len(media)]
    step = Step(batch, media_rows, media, scoring=Scoring(rows, ids, np.full_like(rows, 4)))
    scores = backend.submit(step)().scores
    backend.close()
    return np.array([logprobs for _, logprobs, _ in scores])


def assert_ranks_agree(folder, size, alignment=1):
    parts, barrier = [None] * size, threading.Barrier(size, timeout=120)

    def run(rank):
        collectives = ThreadCollectives(rank, parts, barrier)
        return prompt_logprobs(folder, Shard(rank, size, alignment), collectives)

    expected = prompt_logprobs(folder, Shard())
    with ThreadPoolExecutor(size) as pool:
        for logprobs in pool.map(run, range(size)):
            np.testing.assert_allclose(logprobs, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("size", "alignment"), [(2, 1), (3, 1), (4, 32), (3, None)])
@pytest.mark.parametrize("family", FAMILIES)
def test_ranks_give_the_logprobs_of_one(tiny, family, size, alignment):
    assert_ranks_agree(tiny(family), size, alignment)


@pytest.mark.parametrize("size", [3, 5, 8])
def test_uneven_heads_biases_and_an_odd_vocabulary(tiny, size):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 515}
    assert_ranks_agree(tiny("llama", attention_bias=True, mlp_bias=True, **sizes), size)


def test_an_encoder_with_fewer_heads_than_ranks_is_replicated(tiny):
    assert_ranks_agree(tiny("smolvlm", vision_config={"num_attention_heads": 2}), 3)


def test_cuts_fall_between_quantization_groups():
    assert split_width(384, Shard(0, 2), 128).widths == (256, 128)
    assert split_width(300, Shard(0, 2), 128).widths == (256, 44)
    queries, kv = split_heads(6, 6, 64, Shard(0, 2, 128))
    assert queries.widths == kv.widths == (4, 2)


def test_kv_heads_are_replicated_when_ranks_outnumber_them():
    queries, kv = split_heads(9, 3, 64, Shard(0, 4))
    assert queries.widths == (2, 1, 3, 3)
    assert [list(run) for run in kv.runs] == [[0], [0], [1], [2]]


def test_more_ranks_than_heads_is_refused(tiny):
    config = load_model_config(EngineArgs(model=str(tiny("llama"))))
    with pytest.raises(ConfigError, match="Use tensor_parallel_size=4 or less"):
        build_model(config, Shard(0, 5))
