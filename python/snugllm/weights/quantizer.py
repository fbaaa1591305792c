"""Quantizes weights while they load, and chooses each matrix's format for that."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from snugllm import _native
from snugllm.graph.model import Model
from snugllm.graph.weights import Slab, WeightFormat, WeightSpec
from snugllm.weights import storage
from snugllm.weights.floats import widen
from snugllm.weights.importance import FloatSource, Importance
from snugllm.weights.modules import is_projection, multiplied_weights
from snugllm.weights.storage import StoredMatrix

_INT8 = WeightFormat("int8", 128, "float16")
_INT4 = WeightFormat("int4", 128, "float16", has_zeros=True)
_FP8 = WeightFormat("fp8")
METHODS = {
    "int8": _INT8,
    "int4": _INT4,
    "fp8": _FP8,
    "fp8_per_channel": _FP8,
    "fp8_per_tensor": _FP8,
}
"""The format of the decoder's projections."""

# A narrower model suffers more from rounding, and its embedding outweighs its scales anyway.
_NARROW_WIDTH = 1024
# Enough work between two wake-ups of the threads.
_BATCH_WEIGHTS = 1 << 20
_SOURCE_TYPES = {"uint16": "bfloat16"}


def load_time_formats(model: Model, method: str) -> dict[str, WeightFormat]:
    """The matrices that `method` quantizes. Convolutions and position tables stay in floats.

    The embedding, the head and encoders always get int8. At 4 bits, a small model's head alone
    would lose as much as all its layers together.
    """
    multiplied = multiplied_weights(model)
    formats = {
        name: METHODS[method] if spec.role == "linear" else _INT8
        for name, spec in model.weights.items()
        if spec.role == "embedding" or is_projection(spec, multiplied)
    }
    if method != "int4":
        return formats
    if model.hidden_size < _NARROW_WIDTH:
        formats |= {name: _int4(64) for name, form in formats.items() if form.kind == "int4"}
    return formats | {name: form for name, form in _sensitive(model).items() if name in formats}


def _sensitive(model: Model) -> dict[str, WeightFormat]:
    """The matrices of an int4 model in which a further bit buys the most."""
    # A layer's experts all keep one format, and one size.
    products = [op for op in model.decoder.ops if op.matrices and not op.matrices[0].bank]
    joint = [op.matrices for op in products if len(op.matrices) == 3]
    formats = {values.name: _int4(32) for _, _, values in joint}
    # No later layer makes up for errors in the last MLP's up and down projections.
    for op in products[-2:]:
        formats[op.matrices[-1].name] = _INT8
    return formats


def _int4(group_size: int) -> WeightFormat:
    return replace(_INT4, group_size=group_size)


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
        if form.kind == "int4":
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
