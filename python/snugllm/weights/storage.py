"""What every way of storing a matrix has in common, and the plainest one: floats."""

import math
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np

from snugllm.arrays import Array, Floats, Ints
from snugllm.errors import ModelError
from snugllm.graph.weights import Slab, WeightFormat, WeightSpec
from snugllm.record import record
from snugllm.weights.floats import widen
from snugllm.weights.tensor_file import StoredTensor

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
ROW_STEP = 16
# 512 KiB of 16-bit weights: a slab is still in cache when the backend packs it.
SLAB_WEIGHTS = 1 << 18


@record
class TensorSpec:
    """One of the tensors that store a weight."""

    name: str
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    """Any of these."""
    required: bool = True


@record
class StoredMatrix:
    """A matrix ready to be read: `tensors` holds those of `Storage.parts` that are present."""

    spec: WeightSpec
    tensors: Mapping[str, StoredTensor]
    staging: Array


class Storage(Protocol):
    """A quantized layout on disk."""

    @property
    def form(self) -> WeightFormat: ...

    def parts(self, spec: WeightSpec) -> dict[str, TensorSpec]:
        """By purpose: `codes`, `scales`, `zeros`, `groups` and so on."""

    def slabs(self, matrix: StoredMatrix, rows: range, order: Ints | None) -> Iterator[Slab]:
        """One run of rows, cut to the spec's columns. `first_row` counts stored rows."""


def module_name(spec: WeightSpec) -> str:
    return spec.tensor.removesuffix(".weight")


def whole_shape(spec: WeightSpec) -> tuple[int, int]:
    """The matrix's `(outputs, inputs)` before it is cut for a rank."""
    first, rest = spec.stored_shape[0], math.prod(spec.stored_shape[1:])
    return (rest, first) if spec.transposed else (first, rest)


def kept_rows(spec: WeightSpec) -> tuple[range, ...]:
    return (range(whole_shape(spec)[0]),) if spec.rows is None else spec.rows


def kept_columns(spec: WeightSpec) -> range:
    return range(whole_shape(spec)[1]) if spec.columns is None else spec.columns


def kept_groups(spec: WeightSpec, form: WeightFormat) -> range:
    columns, size = kept_columns(spec), form.group_size
    if size and columns.start % size:
        raise ValueError(f"{spec.name} is cut inside a quantization group of {size} columns")
    return covering(columns, size) if size else range(1)


def covering(items: range, size: int) -> range:
    """The blocks of `size` items that hold any of `items`."""
    return range(items.start // size, -(-items.stop // size))


def row_batches(rows: range, width: int, num_weights: int = SLAB_WEIGHTS) -> Iterator[range]:
    step = max(num_weights // max(width, 1) // ROW_STEP, 1) * ROW_STEP
    return (rows[start : start + step] for start in range(0, len(rows), step))


def renumber(pieces: Iterator[Slab]) -> Iterator[Slab]:
    """Numbers the pieces' rows from 0, moving rows so that each slab starts on a `ROW_STEP`."""
    first_row = 0
    held: dict[str, Array] = {}
    for piece in pieces:
        arrays = piece.arrays
        arrays |= {name: np.concatenate((each, arrays[name])) for name, each in held.items()}
        count = len(arrays["values"]) // ROW_STEP * ROW_STEP
        held = {name: each[count:].copy() for name, each in arrays.items() if count < len(each)}
        if count:
            whole = {name: np.ascontiguousarray(each[:count]) for name, each in arrays.items()}
            yield Slab(first_row, **whole)
            first_row += count
    if held:
        yield Slab(first_row, **held)


def read_floats(matrix: StoredMatrix, rows: range, columns: range) -> Array:
    """A rectangle of an unquantized matrix, in the type that it is stored in."""
    tensor = matrix.tensors["values"]
    if matrix.spec.transposed:
        values = np.ascontiguousarray(tensor.read(columns, rows, matrix.staging).T)
    else:
        values = tensor.read(rows, columns, matrix.staging)
    if matrix.spec.channels_last:
        kernels = values.reshape(len(rows), matrix.spec.stored_shape[1], -1)
        values = kernels.swapaxes(1, 2).reshape(values.shape)
    return widen(values) if tensor.dtype == "F64" else values


def checked_scales(values: Array, tensor: StoredTensor, form: WeightFormat) -> Floats:
    scales = widen(values)
    if not np.isfinite(scales).all():
        raise bad_tensor(tensor, "holds scales that are not finite")
    if form.scale_type == "float16" and tensor.dtype != "F16":
        with np.errstate(over="ignore", under="ignore"):
            exact = np.array_equal(scales.astype(np.float16), scales)
        if not exact:
            raise bad_tensor(
                tensor,
                f"is {tensor.dtype}, but config.json promises float16",
                "Pass hf_overrides={'dtype': 'bfloat16'}, so that scales are held in float32",
            )
    return scales


def checked_zeros(zeros: Array, tensor: StoredTensor, form: WeightFormat) -> Floats | None:
    """Unsigned zeros as a slab holds them. A symmetric format's must all be the middle code."""
    if form.has_zeros:
        return zeros.astype(np.float32)
    if (zeros != form.coding.middle_code).any():
        raise bad_tensor(
            tensor,
            "holds zero points, but quantization_config says that the weights are symmetric",
            "Correct quantization_config in config.json",
        )
    return None


def bad_tensor(
    tensor: StoredTensor, problem: str, cure: str = "Fetch the checkpoint again"
) -> ModelError:
    return ModelError(f"The tensor {tensor.name} in {tensor.file.path} {problem}. {cure}.")
