"""Random weights in any format, made at the speed of a copy, for `load_format="dummy"`."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from snugllm.arrays import Array, Floats, Ints
from snugllm.graph import ops
from snugllm.graph.experts import Route
from snugllm.graph.model import Model
from snugllm.graph.weights import FloatType, Slab, WeightFormat, WeightSpec
from snugllm.weights import storage
from snugllm.weights.floats import convert
from snugllm.weights.reader import cut_vector
from snugllm.weights.sources import Reader, Source

# The lowest and highest code drawn, and the deviation of the values that they stand for. For fp8
# these are magnitudes from 1 to 15, which get a random sign.
_CODES = {"int4": (1, 15, 4.3), "int8": (1, 255, 73.6), "fp8": (0x38, 0x57, 6.7)}


class DummySource(Source):
    """Has the formats of the source that it stands in for, and never opens that."""

    def __init__(self, real: Source) -> None:
        self._real = real
        self.quantization, self.column_alignment = real.quantization, real.column_alignment

    def formats(self, model: Model) -> dict[str, WeightFormat]:
        return self._real.formats(model)

    def open(self, model: Model, num_threads: int, stack: ExitStack) -> Reader:
        return DummyReader(model, self.formats(model))


class DummyReader(Reader):
    """Its values depend only on a tensor's name and a position in it.

    Row `r` of a matrix is one random sequence from position `r` on, so any rank can cut its part
    without drawing the rest. Rows have about unit length, which keeps activations in range.
    """

    def __init__(self, model: Model, formats: Mapping[str, WeightFormat]) -> None:
        super().__init__(formats, {})
        self._gains = {
            op.weight.name
            for program in model.programs
            for op in program.ops
            if isinstance(op, ops.Norm | ops.AddNorm | ops.Add) and op.weight
        }
        routes = (op for op in model.decoder.ops if isinstance(op, Route))
        self._gains |= {op.expert_scales.name for op in routes if op.expert_scales}

    def vector(self, spec: WeightSpec) -> Floats:
        noise = _random(spec).standard_normal(math.prod(spec.stored_shape), np.float32)
        return cut_vector(np.float32(0.05) * noise + np.float32(spec.name in self._gains), spec)

    def column_order(self, spec: WeightSpec) -> Ints | None:
        if not self.formats[spec.name].reordered:
            return None
        return _random(spec).permutation(spec.shape[1]).astype(np.int32)

    def _pieces(self, spec: WeightSpec, form: WeightFormat) -> Iterator[Slab]:
        columns, inputs = storage.kept_columns(spec), storage.whole_shape(spec)[1]
        values, *others = _sequences(spec, form)
        matrices = [sliding_window_view(values, inputs)[:, columns.start : columns.stop]]
        for each in others:
            groups = storage.kept_groups(spec, form)
            whole = sliding_window_view(each, form.num_groups(inputs))
            matrices.append(whole[:, groups.start : groups.stop])
        for rows in storage.kept_rows(spec):
            for batch in storage.row_batches(rows, len(columns)):
                yield Slab(batch.start, *(m[batch.start : batch.stop].copy() for m in matrices))


def _random(spec: WeightSpec) -> "np.random.Generator":
    return np.random.default_rng(zlib.crc32(spec.tensor.encode()))


def _sequences(spec: WeightSpec, form: WeightFormat) -> list[Array]:
    """What the values are cut from, then the scales and zeros if the format has them."""
    random = _random(spec)
    outputs, inputs = storage.whole_shape(spec)
    length = outputs + inputs
    if not form.quantized:
        values = random.standard_normal(length, np.float32) / np.float32(math.sqrt(inputs))
        return [convert(values, cast(FloatType, form.kind))]
    low, high, deviation = _CODES[form.kind]
    codes = random.integers(low, high, length, np.uint8, endpoint=True)
    if form.kind == "fp8":
        codes |= random.integers(0, 2, length, np.uint8) << 7
    scales = random.uniform(0.75, 1.25, length) / (deviation * math.sqrt(inputs))
    sequences = [codes, scales.astype(np.float16).astype(np.float32)]
    if form.has_zeros:
        zeros = (low + high) // 2 + random.integers(-1, 1, length, endpoint=True)
        sequences.append(zeros.astype(np.float32))
    return sequences
