"""Quantizes weights while they load."""

from collections.abc import Iterator

import numpy as np

from snugllm import _native
from snugllm.graph.model import Model
from snugllm.graph.weights import Slab, WeightFormat, WeightSpec
from snugllm.weights import storage
from snugllm.weights.floats import widen
from snugllm.weights.importance import FloatSource, Importance
from snugllm.weights.storage import StoredMatrix

# Enough work between two wake-ups of the threads.
_BATCH_WEIGHTS = 1 << 20
_SOURCE_TYPES = {"uint16": "bfloat16"}


class Quantizer:
    """Gives the same codes at any thread count and, but for their slicing, at any rank count."""

    def __init__(self, model: Model, method: str, num_threads: int) -> None:
        self._native = _native.Quantizer(num_threads)
        self._importance = Importance(model)
        self._per_tensor = method == "fp8_per_tensor"

    def slabs(self, spec: WeightSpec, form: WeightFormat, source: FloatSource) -> Iterator[Slab]:
        """`first_row` counts stored rows."""
        matrix, kept = source.matrix(spec), storage.kept_columns(spec)
        num_groups = len(storage.kept_groups(spec, form))
        # A scale for a whole row depends on the columns of other ranks too.
        read = kept if form.group_size else range(storage.whole_shape(spec)[1])
        cut = slice(kept.start - read.start, kept.stop - read.start)
        importance = None
        if form.has_zeros:
            importance = self._importance.of(spec, form.group_size, source)
        peak = _peak(matrix) if self._per_tensor and form.kind == "fp8" else None
        for rows in storage.kept_rows(spec):
            for batch in storage.row_batches(rows, len(read), _BATCH_WEIGHTS):
                values = storage.read_floats(matrix, batch, read)
                try:
                    flat = self._native.quantize(
                        values.reshape(-1).view(np.uint8),
                        _SOURCE_TYPES.get(values.dtype.name, values.dtype.name),
                        len(read),
                        form.kind,
                        group_size=form.group_size,
                        importance=importance,
                        peak=peak,
                    )
                except ValueError as error:
                    problem = f"cannot be quantized: {error}"
                    raise storage.bad_tensor(matrix.tensors["values"], problem) from None
                grids = (each.reshape(len(batch), num_groups) for each in flat[1:] if len(each))
                yield Slab(batch.start, flat[0].reshape(values.shape)[:, cut], *grids)


def _peak(matrix: StoredMatrix) -> float:
    """The largest magnitude in the whole matrix."""
    outputs, inputs = storage.whole_shape(matrix.spec)
    batches = storage.row_batches(range(outputs), inputs)
    slabs = (widen(storage.read_floats(matrix, batch, range(inputs))) for batch in batches)
    return max(max(float(each.max()), -float(each.min())) for each in slabs)
