"""The bytes that the native CPU backend takes, from shapes alone.

Matrices are priced by the `snugllm-cpu` crate itself. The rest mirrors it, and tests hold the two
together.
"""

from collections.abc import Mapping
from typing import Literal

from snugllm._native import matrix_bytes
from snugllm.graph import ops
from snugllm.graph.model import KVGroup
from snugllm.graph.program import Program
from snugllm.graph.weights import FloatType, WeightFormat, WeightSpec

KVType = FloatType | Literal["fp8_e4m3", "fp8_e5m2", "int8"]

_BITS = {"float32": 32, "float16": 16, "bfloat16": 16}
# A matrix product prepares at most this many rows of its input at a time.
_PREPARED_ROWS = 256
_THREAD_SCRATCH_BYTES = 256 << 10


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def weight_bytes(spec: WeightSpec, form: WeightFormat | None) -> int:
    """The packed size of a matrix in `form`, or of a vector, which has none."""
    return 4 * spec.shape[0] if form is None else matrix_bytes(form, spec.shape)


def kv_bytes_per_token(group: KVGroup, kv_type: KVType) -> int:
    """Keys and values over the group's layers. int8 keeps a float32 scale per token and head."""
    head_bytes = group.head_size * _BITS.get(kv_type, 8) // 8 + 4 * (kv_type == "int8")
    return 2 * group.num_layers * group.num_kv_heads * head_bytes


def scratch_bytes(program: Program, num_rows: Mapping[str, int], num_threads: int) -> int:
    """Working space beside the arena: prepared inputs, and an encoder's tiled keys and values."""
    largest = 0
    for op in program.ops:
        if isinstance(op, ops.Linear | ops.GatedLinear):
            rows = min(num_rows[op.x.rows.name], _PREPARED_ROWS)
            largest = max(largest, 4 * rows * op.x.width)
        elif isinstance(op, ops.Attention):
            largest = max(largest, 8 * _round_up(num_rows[op.keys.rows.name], 16) * op.keys.width)
    return largest + num_threads * _THREAD_SCRATCH_BYTES
