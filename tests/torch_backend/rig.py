"""Drives a backend directly, with batches built by hand."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from snugllm.backends.interface import BackendSettings, SamplerSettings, Step
from snugllm.config import EngineArgs
from snugllm.config.model_config import load_model_config
from snugllm.graph.model import Shard
from snugllm.graph.weights import WeightFormat
from snugllm.models import build_model
from snugllm.weights.sources.dummy import DummyReader

SETTINGS = BackendSettings(
    backend="torch",
    device="cpu",
    dtype="float32",
    kv_type="float32",
    block_size=4,
    num_blocks=(160,),
    max_model_len=80,
    max_num_seqs=8,
    max_num_batched_tokens=96,
    logits_rows=3,
    num_threads=1,
    state_slots=8,
)
BLOCKS_EACH = SETTINGS.max_model_len // SETTINGS.block_size

FORMATS = {
    "int8": WeightFormat("int8"),
    "int8 grouped": WeightFormat("int8", 64, "float32", has_zeros=True),
    "int4": WeightFormat("int4", 32, "float16"),
    "int4 reordered": WeightFormat("int4", 96, "float16", has_zeros=True, reordered=True),
    "fp8": WeightFormat("fp8"),
    "fp8 grouped": WeightFormat("fp8", 128),
    "int2 nested": WeightFormat("int2", 256, "float16", has_offsets=True, subgroup_size=16),
    "int3": WeightFormat("int3", 64, "float16", has_zeros=True),
    "int4 offsets": WeightFormat("int4", 32, "float16", has_offsets=True),
    "int5 nested": WeightFormat("int5", 256, "float16", has_offsets=True, subgroup_size=32),
    "int6 nested": WeightFormat("int6", 256, "float16", subgroup_size=16),
    "table": WeightFormat("table4", 32, "exponent", table=(*range(0, 24, 3), *range(-8, 0))),
}
KV_TYPES = ["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "int8"]


def trace(folder, rank=0, size=1, modalities=()):
    config = load_model_config(EngineArgs(model=str(folder)))
    return build_model(config, Shard(rank, size), frozenset(modalities))


def dummy_weights(model, *forms):
    """The matrices take `forms` in turn."""
    forms = forms or [WeightFormat("float32")]
    matrices = [name for name, spec in model.weights.items() if spec.role != "vector"]
    return DummyReader(model, {name: forms[i % len(forms)] for i, name in enumerate(matrices)})


def settings_for(model, **changes):
    return replace(SETTINGS, num_blocks=SETTINGS.num_blocks * len(model.kv_groups), **changes)


def loaded(model, *forms, opener=None, **changes):
    from snugllm.backends.torch.backend import TorchBackend

    settings = settings_for(model, **changes)
    backend = TorchBackend(model, settings, opener and opener(settings))
    backend.load(dummy_weights(model, *forms))
    return backend


def sampling(prompt=(), seed=0, **options):
    return SamplerSettings(np.array(prompt, np.int32), seed, **options)


def batch(chunks, groups, unsampled=(), block_size=SETTINGS.block_size):
    """`chunks` maps each sequence, from 0 to 7, to its first position and its tokens.

    A sequence's blocks are scattered, and -1 where they have left a window or are not needed yet.
    """
    sequences = list(chunks)
    counts = [len(tokens) for _, tokens in chunks.values()]
    starts = np.cumsum([0, *counts], dtype=np.int32)
    positions = np.concatenate(
        [np.arange(first, first + len(tokens), dtype=np.int32) for first, tokens in chunks.values()]
    )
    owners = np.repeat(np.arange(len(sequences)), counts)
    tables, slots = [], []
    for group in groups:
        ends = [group.cross_tokens or first + len(tokens) for first, tokens in chunks.values()]
        columns = np.arange(-(-max(ends) // block_size), dtype=np.int32)
        table = np.stack([(BLOCKS_EACH - 1 - columns) * 8 + sequence for sequence in sequences])
        for row, end, (first, _) in zip(table, ends, chunks.values(), strict=True):
            row[-(-end // block_size) :] = -1
            if group.window:
                row[: max(0, first + 1 - group.window) // block_size] = -1
        tables.append(table)
        if group.cross_tokens:
            slots.append(np.empty(0, np.int32))
        else:
            blocks = table[owners, positions // block_size]
            slots.append(blocks * block_size + positions % block_size)
    sampled = [index for index, sequence in enumerate(sequences) if sequence not in unsampled]
    reads, writes = np.full((2, starts[-1]), -1, np.int32)
    reads[starts[:-1]] = [sequence if first else -2 for sequence, (first, _) in chunks.items()]
    writes[starts[1:] - 1] = sequences
    return SimpleNamespace(
        token_ids=np.concatenate([np.array(tokens, np.int32) for _, tokens in chunks.values()]),
        positions=positions,
        rotary_positions=positions,
        last_visible=positions.copy(),
        query_starts=starts,
        slots=slots,
        block_tables=tables,
        state_reads=reads,
        state_writes=writes,
        sample_rows=starts[1:][sampled] - 1,
        sample_sequences=[sequences[index] for index in sampled],
    )


def generate(backend, model, prompts, lengths, options=None, overlap=False):
    """Each sequence's tokens and logprobs. Under `overlap` results are read one step late."""
    for sequence, prompt in enumerate(prompts):
        chosen = options[sequence] if options else {}
        backend.add_sequence(sequence, sampling(prompt, **{"num_logprobs": 2, **chosen}))
    tokens, logprobs = [[] for _ in prompts], [[] for _ in prompts]
    waiting = []

    def read():
        sequences, wait = waiting.pop(0)
        result = wait()
        for index, sequence in enumerate(sequences):
            tokens[sequence].append(result.token_ids[index])
            if index in result.logprobs:
                logprobs[sequence].append(result.logprobs[index][1])

    chunks = {sequence: (0, prompt) for sequence, prompt in enumerate(prompts)}
    for count in range(1, max(lengths) + 1):
        waiting.append((list(chunks), backend.submit(Step(batch(chunks, model.kv_groups)))))
        if len(waiting) > overlap:
            read()
        chunks = {
            sequence: (first + len(sent), [-1 - index if overlap else tokens[sequence][-1]])
            for index, (sequence, (first, sent)) in enumerate(chunks.items())
            if count < lengths[sequence]
        }
    while waiting:
        read()
    return tokens, np.array([row for each in logprobs for row in each])


def prompts_of(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(3, 500, length).tolist() for length in lengths]
