"""The host memory that we do not place: the interpreter, its libraries and Python objects.

These are reserves: what `benches/reserve.py` and `memory.py` measure on x86-64 Linux, rounded up.
"""

import importlib.util
from functools import cache
from pathlib import Path

from snugllm.backends.interface import BackendSettings
from snugllm.config import EngineArgs
from snugllm.config.compilation import uses_torch_compile
from snugllm.memory.estimate import Sizes

MIB = 1 << 20

# Python, numpy, the extension, the traced model, tqdm and jinja2.
_INTERPRETER_BYTES = 52 * MIB
# A local worker shares library pages with its driver, and adds the buffers of its collectives.
_WORKER_BYTES = 28 * MIB
_THREAD_BYTES = 128 << 10
# FastAPI, pydantic, uvicorn and Prometheus, with a crowd of connections and the worker threads.
SERVER_BYTES = 44 * MIB
# The worker of structured outputs: the pages of llguidance and the schemas' validator; its own
# interpreter and stack; the vocabulary's trie, and how much more that takes while it is built.
_GRAMMAR_LIBRARY_BYTES, _GRAMMAR_PROCESS_BYTES = 11 * MIB, 11 * MIB
_TRIE_TOKEN_BYTES, _TRIE_BUILDING_TOKEN_BYTES = 150, 150
_LEAST_CONSTRAINT_BYTES = 7 * MIB
# For 512 sequences under constraints of the usual size, where memory is plentiful.
EXTRA_CONSTRAINT_BYTES = 128 * MIB
# huggingface_hub and its HTTP client, which stay once a first run has downloaded the model.
HUB_BYTES = 32 * MIB
# torch's private memory, and the library pages that processes share: its CPU build, its CUDA one.
_TORCH_BYTES = {False: (160 * MIB, 90 * MIB), True: (285 * MIB, 240 * MIB)}
# This one is an allowance, and has not been measured.
_RAY_BYTES = 128 * MIB
# These are from `benches/gpu.py`.
_COMPILER_BYTES = 300 * MIB
_CUDA_HOST_BYTES = 1024 * MIB
# Each further thread that compiles kernels or loads weights for a GPU.
_STARTER_BYTES = 64 * MIB

# Tens of thousands of experts' matrices, each with its spec, its format and its place in a file.
EXPERT_MATRIX_BYTES = 2 << 10

_SEQUENCE_BYTES = 4 << 10
_BLOCK_BYTES = 256
_LIVE_TOKEN_BYTES = 16
# Tokenizing one prompt of the longest kind, or holding 5 logprobs for each of its tokens.
_PROMPT_TOKEN_BYTES = 1300

_program_bytes = 0


def reserve_for_program(num_bytes: int) -> None:
    """Adds to this process's later plans what the program holds around the engine."""
    global _program_bytes
    _program_bytes = num_bytes


def process_bytes(args: EngineArgs, settings: BackendSettings, rank: int) -> int:
    """One rank's process. Where ranks are workers, the first also answers for their driver."""
    on_ray = args.distributed_executor_backend == "ray"
    several, on_gpu = args.tensor_parallel_size > 1, settings.device != "cpu"
    total = settings.num_threads * _THREAD_BYTES
    total += _INTERPRETER_BYTES + _program_bytes if rank == 0 else 0
    if on_ray:
        total += _INTERPRETER_BYTES + _RAY_BYTES * (2 if rank == 0 else 1)
    elif several:
        total += _WORKER_BYTES
    if several or settings.backend == "torch":
        private, shared = _TORCH_BYTES[_torch_has_cuda()]
        total += private + (shared if rank == 0 or on_ray else 0)
    if settings.compilation and uses_torch_compile(settings.compilation.mode, on_gpu):
        total += _COMPILER_BYTES
    if on_gpu:
        from snugllm.backends.torch.footprint import count_starters

        total += _CUDA_HOST_BYTES + _STARTER_BYTES * (count_starters(settings) - 1)
    return total


def grammar_bytes(vocab_size: int) -> int:
    """The least that the worker of structured outputs can do with."""
    room = max(_LEAST_CONSTRAINT_BYTES, vocab_size * _TRIE_BUILDING_TOKEN_BYTES)
    return _GRAMMAR_LIBRARY_BYTES + _GRAMMAR_PROCESS_BYTES + vocab_size * _TRIE_TOKEN_BYTES + room


def grammar_shares(vocab_size: int, total_bytes: int) -> tuple[int, int]:
    """How much of that worker's memory is writable, and how much of this is for constraints."""
    data_bytes = total_bytes - _GRAMMAR_LIBRARY_BYTES
    return data_bytes, data_bytes - _GRAMMAR_PROCESS_BYTES - vocab_size * _TRIE_TOKEN_BYTES


def stored_response_bytes(max_queued_bytes: int) -> int:
    """The ledger's pool for the responses that a server keeps: as much as its largest body."""
    return max_queued_bytes // 4


def request_bytes(sizes: Sizes, block_size: int) -> int:
    """The engine's own state for the sequences that it runs, and for their blocks."""
    tables = 4 * sizes.max_num_seqs * len(sizes.num_blocks) * -(-sizes.max_model_len // block_size)
    blocks = sum(sizes.num_blocks) * _BLOCK_BYTES
    return sequence_pool_bytes(sizes, block_size) + blocks + tables


def sequence_pool_bytes(sizes: Sizes, block_size: int) -> int:
    """The ledger's pool for started sequences. The longest always fits in it alone."""
    return (
        2 * sizes.max_num_seqs * _SEQUENCE_BYTES
        + sizes.max_model_len * _PROMPT_TOKEN_BYTES
        + max(sizes.num_blocks, default=0) * block_size * _LIVE_TOKEN_BYTES
    )


def speculation_bytes(sizes: Sizes, block_size: int) -> int:
    """A drafter's own copy of the running sequences' tokens, as Python's integers."""
    tokens = min(sizes.max_num_seqs * sizes.max_model_len, max(sizes.num_blocks) * block_size)
    return sizes.max_num_seqs * _SEQUENCE_BYTES + tokens * 4 * _LIVE_TOKEN_BYTES


def sequence_bytes(num_prompt_tokens: int) -> int:
    """What one started sequence takes from that pool."""
    return _SEQUENCE_BYTES + num_prompt_tokens * _LIVE_TOKEN_BYTES


def settings_bytes(num_token_ids: int, num_biases: int, num_lists: int) -> int:
    """And for its copy of the request's lists."""
    return 4 * num_token_ids + 16 * num_biases + 64 * num_lists


def score_bytes(num_prompt_tokens: int, num_logprobs: int) -> int:
    """And for its prompt's logprobs, until they are delivered."""
    return num_prompt_tokens * (num_logprobs + 1) * _PROMPT_TOKEN_BYTES // 6


@cache
def _torch_has_cuda() -> bool:
    """Judged by its files, since importing it is the cost in question. pip's default has."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return True
    return any(Path(spec.origin).with_name("lib").glob("*torch_cuda.*"))
