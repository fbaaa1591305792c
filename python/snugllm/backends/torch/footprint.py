"""The bytes that the torch backend takes, from shapes alone.

Weights are exact. The rest are estimates, because torch's allocator and the CUDA driver place
them. Tests hold the tensors that really are allocated under these figures.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from snugllm.backends.interface import BackendSettings
from snugllm.backends.torch.layout import stacks
from snugllm.backends.torch.probe import TYPICAL_CONTEXT_BYTES
from snugllm.backends.torch.step.rooms import rooms
from snugllm.graph.footprint import ELEMENT_BYTES
from snugllm.graph.model import LOGITS, MEDIA, OUTPUTS, TOKENS, Model
from snugllm.graph.placement import lifetimes
from snugllm.graph.program import Program
from snugllm.graph.recurrent import CausalConv, GatedDelta
from snugllm.graph.weights import FloatType, WeightFormat

SAMPLER_ROWS = 32
"""The sampler works on this many rows of logits at a time."""
PLAIN_QUERY_ROWS = 64
"""Attention without Triton takes this many queries at a time."""
PLAIN_DELTA_ROWS = 64
"""The delta rule without Triton takes this many rows at a time."""
PLAIN_WEIGHTS = 1 << 20
"""A quantized product without Triton expands this many weights at a time."""
SPLIT_BYTES = 24 << 20
"""Partial results of the kernels that split their work when there are few rows."""

_MIB = 1 << 20
# The sampler's peak for each logit: float32 copies, int64 weights, and a sort's buffers.
_SAMPLER_BYTES = 64
# Freed blocks that the caching allocator holds but cannot reuse, as a share of the live peak.
_FRAGMENTATION = 0.25
# What capturing at all takes, with cuBLAS's space for another stream; what each graph adds.
_CAPTURE_BYTES = 96 * _MIB
_GRAPH_BYTES = _MIB // 2
_GRAPH_BYTES_PER_OP = 6 << 10
# Kernel images, cuBLAS's space and the allocator's rounding; NCCL's buffers, which are a guess.
_LIBRARY_BYTES = 448 * _MIB
_NCCL_BYTES = 512 * _MIB
# More would mostly wait for Python's lock.
_MOST_STARTERS = 6


@dataclass(frozen=True)
class WeightBytes:
    resident: int
    offloaded: int
    """In pinned host memory."""
    in_transit: int
    """The device blocks that offloaded matrices pass through. Graphs have as much again."""
    idle: int
    """The resident experts that one token does not choose."""


def weight_bytes(
    model: Model, formats: Mapping[str, WeightFormat], dtype: FloatType, offload_bytes: int = 0
) -> WeightBytes:
    matrices = stacks(model, formats, dtype, offload_bytes)
    offloaded = [stack.num_bytes for stack in matrices if stack.offloaded]
    resident = sum(stack.num_bytes for stack in matrices if not stack.offloaded)
    resident += sum(stack.index_bytes for stack in matrices)
    resident += sum(4 * spec.shape[0] for spec in model.weights.values() if spec.role == "vector")
    shares = model.idle_shares()
    idle = sum(s.num_bytes * shares.get(s.specs[0].name, 0) for s in matrices if not s.offloaded)
    # The allocator keeps the block of a smaller matrix when a larger one follows.
    return WeightBytes(resident, sum(offloaded), sum(sorted(set(offloaded))[-2:]), int(idle))


def activation_bytes(program: Program, num_rows: Mapping[str, int], dtype: FloatType) -> int:
    """One run's inputs, live buffers and temporaries, at their peak."""
    peak = max(
        sum(row_bytes * num_rows.get(name, 0) for name, row_bytes in moment)
        for moment in _row_bytes(program, ELEMENT_BYTES[dtype])
    )
    inputs = program.inputs.values()
    peak += sum(4 * each.width * num_rows.get(each.rows.name, 0) for each in inputs)
    return int(peak * (1 + _FRAGMENTATION))


def step_bytes(
    model: Model, device: str, block_size: int, max_model_len: int, max_num_seqs: int
) -> int:
    """What a step needs beside its activations: block tables and the kernels' working space."""
    tables = 4 * table_entries(model, block_size, max_model_len, max_num_seqs)
    tables += _recurrent_bytes(model.decoder, device, max_num_seqs)
    if device != "cpu":
        return tables + SPLIT_BYTES
    # One sequence's keys and values, gathered and converted, and a mask for a slice of queries.
    context = (
        max(
            (group.cross_tokens or max_model_len)
            * (16 * group.num_kv_heads * group.head_size + 8 * PLAIN_QUERY_ROWS)
            for group in model.kv_groups
        )
        if model.kv_groups
        else 0
    )
    return tables + context + 16 * PLAIN_WEIGHTS


@lru_cache(maxsize=64)
def _recurrent_bytes(decoder: Program, device: str, max_num_seqs: int) -> int:
    """The states on their way to their slots, of which a sequence writes four at most."""
    sizes = [0]
    for op in decoder.ops:
        if isinstance(op, CausalConv):
            sizes.append(4 * max_num_seqs * 8 * op.taps * op.x.width)
        elif isinstance(op, GatedDelta) and device == "cpu":
            heads, rows = op.heads, PLAIN_DELTA_ROWS
            chunk = heads.num_value_heads * rows * (heads.key_size + heads.value_size + rows)
            sizes.append(16 * heads.state_floats + 32 * chunk)
    return max(sizes)


def logits_bytes(model: Model, logits_rows: int, dtype: FloatType) -> int:
    if model.pools:
        return 0
    sampler = min(logits_rows, SAMPLER_ROWS) * model.vocab_size * _SAMPLER_BYTES
    return activation_bytes(model.head, {LOGITS.name: logits_rows}, dtype) + sampler


def working_bytes(model: Model, settings: BackendSettings) -> int:
    """What the largest step and its sampling take."""
    num_rows = dict.fromkeys(
        (TOKENS.name, OUTPUTS.name, MEDIA.name), settings.max_num_batched_tokens
    )
    sizes = (settings.block_size, settings.max_model_len, settings.max_num_seqs)
    return (
        activation_bytes(model.decoder, num_rows, settings.dtype)
        + step_bytes(model, settings.device, *sizes)
        + logits_bytes(model, settings.logits_rows, settings.dtype)
    )


def graph_bytes(model: Model, settings: BackendSettings) -> int:
    """One pool that the largest graph sizes, the static buffers, and each graph's own nodes."""
    if not (captured := rooms(settings)):
        return 0
    largest, dtype = max(captured).num_rows, settings.dtype
    num_rows = {TOKENS.name: largest, OUTPUTS.name: largest, MEDIA.name: 0}
    pool = _CAPTURE_BYTES + activation_bytes(model.decoder, num_rows, dtype)
    num_sequences = max(room.num_sequences for room in captured)
    static = 4 * table_entries(model, settings.block_size, settings.max_model_len, num_sequences)
    static += largest * model.hidden_size * ELEMENT_BYTES[dtype]
    nodes = _GRAPH_BYTES + _GRAPH_BYTES_PER_OP * len(model.decoder.ops)
    return pool + static + len(captured) * nodes


def reserve_bytes(context_bytes: int | None, num_ranks: int = 1) -> int:
    """Device memory outside torch's tensors. `context_bytes` is the probe's, if there is a GPU."""
    context = TYPICAL_CONTEXT_BYTES if context_bytes is None else context_bytes
    return context + _LIBRARY_BYTES + (_NCCL_BYTES if num_ranks > 1 else 0)


def count_starters(settings: BackendSettings) -> int:
    """The threads that load weights and compile kernels for a GPU."""
    return min(settings.num_threads, _MOST_STARTERS)


def table_widths(model: Model, block_size: int, max_model_len: int) -> list[int]:
    """The most blocks that a sequence has, in each KV group."""
    return [-(-(group.cross_tokens or max_model_len) // block_size) for group in model.kv_groups]


def table_entries(model: Model, block_size: int, max_model_len: int, num_sequences: int) -> int:
    """The most that a step's block tables hold, with one row more for padding."""
    return (num_sequences + 1) * sum(table_widths(model, block_size, max_model_len))


@lru_cache(maxsize=8)
def _row_bytes(program: Program, element_bytes: int) -> set[tuple[tuple[str, int], ...]]:
    """The distinct moments of a run, each as bytes per row for every row count."""
    changes: list[list[tuple[str, int]]] = [[] for _ in range(len(program.ops) + 2)]
    for buffer, (first, last) in lifetimes(program).items():
        changes[max(first, 0)].append((buffer.rows.name, buffer.width * element_bytes))
        changes[max(last, 0) + 1].append((buffer.rows.name, -buffer.width * element_bytes))
    live: dict[str, int] = {}
    moments = set()
    for op, change in zip(program.ops, changes, strict=False):
        for name, row_bytes in change:
            live[name] = live.get(name, 0) + row_bytes
        temporary = (op.out.rows.name, op.temporary_bytes(element_bytes))
        moments.add((*live.items(), temporary))
    return moments
