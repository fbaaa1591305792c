"""Random weights in any format, made at the speed of a copy, for `load_format="dummy"`."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from snugllm._native import multiplier_bytes
from snugllm.arrays import Array, Floats, Ints
from snugllm.graph import ops
from snugllm.graph.experts import Route
from snugllm.graph.model import Model
from snugllm.graph.weights import FloatType, Slab, WeightFormat, WeightSpec
from snugllm.weights import storage
from snugllm.weights.floats import convert
from snugllm.weights.reader import cut_vector
from snugllm.weights.sources import Reader, Source

# For fp8, magnitudes from 1 to 15 are drawn, and get a random sign.
_FP8_CODES, _FP8_DEVIATION = (0x38, 0x57), 6.7


class DummySource(Source):
    """Has the formats of the source that it stands in for, and never opens that."""

    def __init__(self, real: Source) -> None:
        self._real = real
        self.quantization, self.column_alignment = real.quantization, real.column_alignment
        self.expert_parallel = real.expert_parallel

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
        sequences = _sequences(spec, form)
        values = sliding_window_view(sequences.pop("values"), inputs)
        matrices = {"values": values[:, columns.start : columns.stop]}
        for name, each in sequences.items():
            groups = storage.kept_groups(spec, form)
            step = multiplier_bytes(form) if name == "multipliers" else 1
            whole = sliding_window_view(each, form.num_groups(inputs) * step)
            matrices[name] = whole[:, groups.start * step : groups.stop * step]
        for rows in storage.kept_rows(spec):
            for batch in storage.row_batches(rows, len(columns)):
                parts = {name: m[batch.start : batch.stop].copy() for name, m in matrices.items()}
                yield Slab(batch.start, **parts)


def _random(spec: WeightSpec) -> "np.random.Generator":
    return np.random.default_rng(zlib.crc32(spec.tensor.encode()))


def _sequences(spec: WeightSpec, form: WeightFormat) -> dict[str, Array]:
    """What each array of a slab is cut from."""
    random = _random(spec)
    outputs, inputs = storage.whole_shape(spec)
    length = outputs + inputs
    if not form.quantized:
        values = random.standard_normal(length, np.float32) / np.float32(math.sqrt(inputs))
        return {"values": convert(values, cast(FloatType, form.kind))}
    middle, top = form.coding.middle_code, (1 << form.coding.bits) - 1
    low, high = _FP8_CODES if form.kind == "fp8" else (min(middle, 1), top)
    codes = random.integers(low, high, length, np.uint8, endpoint=True)
    deviation = float(np.std(form.table or range(low, high + 1)))
    if form.kind == "fp8":
        codes |= random.integers(0, 2, length, np.uint8) << 7
        deviation = _FP8_DEVIATION
    scales = random.uniform(0.75, 1.25, length) / (deviation * math.sqrt(inputs))
    if form.scale_type == "exponent":
        scales = np.exp2(np.rint(np.log2(scales)))
    sequences = {"values": codes, "scales": scales.astype(np.float16).astype(np.float32)}
    if form.has_zeros:
        zeros = middle + random.integers(-1, 1, length, endpoint=True)
        sequences["zeros"] = zeros.astype(np.float32)
    if form.has_offsets:
        sequences["offsets"] = (-middle * scales).astype(np.float16).astype(np.float32)
    if form.subgroup_size:
        ones = 0x11 if form.has_offsets and form.subgroup_size == 16 else 1
        sequences["multipliers"] = np.full(length + 16, ones, np.uint8)
    return sequences
