"""The bytes that the native CPU backend takes, from shapes alone.

Matrices are priced by the `snugllm-cpu` crate itself. The rest mirrors it, and tests hold the two
together.
"""

from collections.abc import Mapping
from typing import Literal

from snugllm._native import matrix_bytes
from snugllm.graph.model import KVGroup
from snugllm.graph.program import Program
from snugllm.graph.weights import FloatType, WeightFormat, WeightSpec

KVType = FloatType | Literal["fp8_e4m3", "fp8_e5m2", "int8"]

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "uint8": 1}
_THREAD_SCRATCH_BYTES = 256 << 10


def weight_bytes(spec: WeightSpec, form: WeightFormat | None) -> int:
    """The packed size of a matrix in `form`, or of a vector, which has none."""
    return 4 * spec.shape[0] if form is None else matrix_bytes(form, spec.shape)


def kv_bytes_per_token(group: KVGroup, kv_type: KVType) -> int:
    """Keys and values over the group's layers. int8 keeps a float32 scale per token and head."""
    head_bytes = group.head_size * ELEMENT_BYTES.get(kv_type, 1) + 4 * (kv_type == "int8")
    return 2 * group.num_layers * group.num_kv_heads * head_bytes


def scratch_bytes(program: Program, num_rows: Mapping[str, int], num_threads: int) -> int:
    """Working space beside the arena: the most that any op needs, and each thread's own."""
    largest = max((op.scratch_bytes(num_rows) for op in program.ops), default=0)
    return largest + num_threads * _THREAD_SCRATCH_BYTES
