"""The bytes that the native CPU backend takes, from shapes alone.

These mirror the layouts in the `snugllm-cpu` crate, and tests hold the two together.
"""

from collections.abc import Mapping
from typing import Literal

from snugllm.graph.model import KVGroup
from snugllm.graph.program import Program
from snugllm.graph.weights import FloatType, WeightFormat, WeightSpec

KVType = FloatType | Literal["fp8_e4m3", "fp8_e5m2", "int8"]

_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int4": 4}
_PANEL_ROWS = 16
_COLUMN_STEP = 32
_THREAD_SCRATCH_BYTES = 256 << 10


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def weight_bytes(spec: WeightSpec, form: WeightFormat | None) -> int:
    """The packed size of a matrix in `form`, or of a vector, which has none."""
    if form is None:
        return 4 * spec.shape[0]
    num_rows, num_columns = spec.shape
    row_bytes = _round_up(num_columns, _COLUMN_STEP) * _BITS.get(form.kind, 8) // 8
    if form.quantized:
        row_bytes += form.num_groups(num_columns) * (_BITS[form.scale_type] // 8 + form.has_zeros)
    return _round_up(num_rows, _PANEL_ROWS) * row_bytes + 4 * num_columns * form.reordered


def kv_bytes_per_token(group: KVGroup, kv_type: KVType) -> int:
    """Keys and values over the group's layers. int8 keeps a float32 scale per token and head."""
    head_bytes = group.head_size * _BITS.get(kv_type, 8) // 8 + 4 * (kv_type == "int8")
    return 2 * group.num_layers * group.num_kv_heads * head_bytes


def scratch_bytes(program: Program, num_rows: Mapping[str, int], num_threads: int) -> int:
    """Working space beside the arena: the most that any op needs, and each thread's own."""
    largest = max((op.scratch_bytes(num_rows) for op in program.ops), default=0)
    return largest + num_threads * _THREAD_SCRATCH_BYTES
