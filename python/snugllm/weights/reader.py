"""Streams one rank's weights out of a checkpoint: name, slice, then convert or quantize."""

from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from snugllm.arrays import Floats, Ints
from snugllm.graph.weights import FloatType, Slab, WeightFormat, WeightSpec
from snugllm.weights import storage
from snugllm.weights.floats import convert, widen
from snugllm.weights.quantizer import Quantizer
from snugllm.weights.sources import Reader, Tensors
from snugllm.weights.storage import Storage, StoredMatrix


class CheckpointReader(Reader):
    """Reads tensors that have been accounted for."""

    def __init__(
        self,
        formats: Mapping[str, WeightFormat],
        tensors: Tensors,
        storages: Mapping[str, Storage],
        quantizer: Quantizer | None,
    ) -> None:
        super().__init__(formats, tensors)
        self._storages, self._quantizer = storages, quantizer

    def close(self) -> None:
        super().close()
        self._quantizer = None

    def vector(self, spec: WeightSpec) -> Floats:
        values = widen(self._tensors[spec.name]["values"].read_all()).reshape(-1)
        return cut_vector(values, spec) + np.float32(spec.offset)

    def matrix(self, spec: WeightSpec) -> StoredMatrix:
        return StoredMatrix(spec, self._tensors[spec.name], self._staging)

    def _pieces(self, spec: WeightSpec, form: WeightFormat) -> Iterator[Slab]:
        matrix = self.matrix(spec)
        if layout := self._storages.get(spec.name):
            order, runs = self.column_order(spec), storage.kept_rows(spec)
            return (piece for rows in runs for piece in layout.slabs(matrix, rows, order))
        if self._quantizer and form.quantized:
            return self._quantizer.slabs(spec, form, self)
        return _converted(matrix, cast(FloatType, form.kind))

    def column_order(self, spec: WeightSpec) -> Ints | None:
        """Sorts the columns by group, so that each group's are neighbours again."""
        tensor = self._tensors[spec.name].get("groups")
        form = self.formats[spec.name]
        if tensor is None or not form.group_size:
            return None
        groups = tensor.read_all()
        plain = np.arange(len(groups)) // form.group_size
        if not form.reordered:
            # compressed-tensors fills an index that it never set with -1.
            if not (np.array_equal(groups, plain) or (groups == -1).all()):
                raise storage.bad_tensor(
                    tensor,
                    "reorders columns, but quantization_config has no activation ordering",
                    "Set desc_act or actorder there",
                )
            return None
        if len(storage.kept_columns(spec)) != len(groups):
            raise ValueError(f"{spec.name} has reordered columns and cannot be cut between them")
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], plain):
            raise storage.bad_tensor(tensor, f"does not make groups of {form.group_size} columns")
        return order


def cut_vector(values: Floats, spec: WeightSpec) -> Floats:
    if spec.rows is None:
        return values
    return np.concatenate([values[:0], *(values[run.start : run.stop] for run in spec.rows)])


def _converted(matrix: StoredMatrix, dtype: FloatType) -> Iterator[Slab]:
    columns = storage.kept_columns(matrix.spec)
    for rows in storage.kept_rows(matrix.spec):
        for batch in storage.row_batches(rows, len(columns)):
            try:
                values = convert(storage.read_floats(matrix, batch, columns), dtype)
            except FloatingPointError:
                problem = f"holds values too large for {dtype}"
                cure = "Use dtype='bfloat16' or 'float32'"
                raise storage.bad_tensor(matrix.tensors["values"], problem, cure) from None
            yield Slab(batch.start, values)
