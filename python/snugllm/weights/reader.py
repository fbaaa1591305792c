"""Streams one rank's weights out of a checkpoint: name, slice, then convert or quantize."""

import mmap
from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from snugllm.arrays import Floats, Ints
from snugllm.graph.weights import FloatType, Slab, WeightFormat, WeightSpec
from snugllm.weights import storage
from snugllm.weights.floats import convert, widen
from snugllm.weights.progress import Progress
from snugllm.weights.quantizer import Quantizer
from snugllm.weights.sources.checkpoint import Checkpoint
from snugllm.weights.sources.tensor_file import StoredTensor
from snugllm.weights.storage import Storage, StoredMatrix

STAGING_BYTES = 16 << 20
"""The most that loading holds beside the weights: half for reads, half for decoding them."""


class CheckpointReader:
    """A `WeightReader` over tensors that have been accounted for. Reads one matrix at a time."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: Mapping[str, Mapping[str, StoredTensor]],
        storages: Mapping[str, Storage],
        formats: Mapping[str, WeightFormat],
        quantizer: Quantizer | None,
        progress: Progress,
    ) -> None:
        self.formats = formats
        self._checkpoint = checkpoint
        self._tensors = tensors
        self._storages = storages
        self._quantizer = quantizer
        self._progress = progress
        # Mapped rather than allocated: only the pages in use count, and all go back to the OS.
        self._staging = np.frombuffer(mmap.mmap(-1, STAGING_BYTES // 2), np.uint8)

    @property
    def bytes_read(self) -> int:
        return self._checkpoint.bytes_read

    def close(self) -> None:
        """Lets go of the staging buffer and the threads, even if a caller keeps the reader."""
        self._staging = np.empty(0, np.uint8)
        self._quantizer = None
        self._progress.close()

    def vector(self, spec: WeightSpec) -> Floats:
        values = widen(self._tensors[spec.name]["values"].read_all()).reshape(-1)
        return cut_vector(values, spec) + np.float32(spec.offset)

    def matrix(self, spec: WeightSpec) -> StoredMatrix:
        return StoredMatrix(spec, self._tensors[spec.name], self._staging)

    def slabs(self, spec: WeightSpec) -> Iterator[Slab]:
        self._progress.advance()
        matrix, form = self.matrix(spec), self.formats[spec.name]
        if layout := self._storages.get(spec.name):
            order = self.column_order(spec)
            runs = (layout.slabs(matrix, rows, order) for rows in storage.kept_rows(spec))
            return storage.renumber(piece for run in runs for piece in run)
        if self._quantizer and form.quantized:
            return storage.renumber(self._quantizer.slabs(spec, form, self))
        return storage.renumber(_converted(matrix, cast(FloatType, form.kind)))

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
                raise storage.bad_tensor(
                    matrix.tensors["values"],
                    f"holds values too large for {dtype}",
                    "Use dtype='bfloat16' or 'float32'",
                ) from None
            yield Slab(batch.start, values)
