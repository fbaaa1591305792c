"""Codes stored `[outputs, inputs]`: compressed-tensors and plain FP8."""

from collections.abc import Iterator

import numpy as np

from snugllm.arrays import Array, Floats, Ints
from snugllm.graph.bits import unpack_bits
from snugllm.graph.weights import Slab, WeightFormat, WeightSpec
from snugllm.record import record
from snugllm.weights import storage
from snugllm.weights.storage import FLOAT_TYPES, StoredMatrix, TensorSpec
from snugllm.weights.tensor_file import StoredTensor


@record
class RowMajor:
    """Signed codes, one a byte, or offset to unsigned and packed along the inputs into int32."""

    form: WeightFormat
    packed: bool = False
    rows_per_scale: int = 1
    """0 for one scale in the whole matrix."""
    scale_name: str = "weight_scale"

    @property
    def _per_word(self) -> int:
        return 32 // self.form.coding.bits

    def parts(self, spec: WeightSpec) -> dict[str, TensorSpec]:
        module = storage.module_name(spec)
        outputs, inputs = storage.whole_shape(spec)
        bands = -(-outputs // self.rows_per_scale) if self.rows_per_scale else 1
        groups = self.form.num_groups(inputs)
        grid: tuple[tuple[int, ...], ...] = ((bands, groups),)
        if groups == 1:
            grid += ((bands,), ()) if bands == 1 else ((bands,),)
        zero_grid = (*grid, (-(-bands // self._per_word), groups)) if self.packed else grid
        zero_types = ("I8", "I32") if self.packed else ("I8", "F8_E4M3")
        parts = {
            "scales": TensorSpec(f"{module}.{self.scale_name}", FLOAT_TYPES, grid),
            "zeros": TensorSpec(
                f"{module}.weight_zero_point", zero_types, zero_grid, self.form.has_zeros
            ),
            "groups": TensorSpec(
                f"{module}.weight_g_idx", ("I32", "I64"), ((inputs,),), self.form.reordered
            ),
        }
        if self.packed:
            words = (outputs, -(-inputs // self._per_word))
            parts["codes"] = TensorSpec(f"{module}.weight_packed", ("I32",), (words,))
            parts["shape"] = TensorSpec(f"{module}.weight_shape", ("I64", "I32"), ((2,),), False)
        else:
            dtype = "F8_E4M3" if self.form.kind == "fp8" else "I8"
            parts["codes"] = TensorSpec(spec.tensor, (dtype,), ((outputs, inputs),))
        return parts

    def slabs(self, matrix: StoredMatrix, rows: range, order: Ints | None) -> Iterator[Slab]:
        columns = storage.kept_columns(matrix.spec)
        groups = storage.kept_groups(matrix.spec, self.form)
        kept = slice(groups.start, groups.stop)
        scales = matrix.tensors["scales"]
        for batch in storage.row_batches(rows, len(columns)):
            codes = self._codes(matrix, batch, columns)
            yield Slab(
                batch.start,
                codes if order is None else codes.take(order, axis=1),
                storage.checked_scales(self._per_row(scales, batch)[:, kept], scales, self.form),
                self._zeros(matrix.tensors.get("zeros"), batch, kept),
            )

    def _codes(self, matrix: StoredMatrix, rows: range, columns: range) -> Array:
        tensor = matrix.tensors["codes"]
        if self.packed:
            words = tensor.read(rows, storage.covering(columns, self._per_word), matrix.staging)
            codes = unpack_bits(words, self.form.coding.bits)
            return codes[:, columns.start % self._per_word :][:, : len(columns)]
        codes = tensor.read(rows, columns, matrix.staging)
        return codes if self.form.kind == "fp8" else self._unsigned(codes, tensor)

    def _zeros(self, tensor: StoredTensor | None, rows: range, groups: slice) -> Floats | None:
        if tensor is None:
            return None
        if tensor.dtype == "I32":
            # Packed along the outputs, unlike the codes.
            words = tensor.read(storage.covering(rows, self._per_word))
            zeros = unpack_bits(words.T, self.form.coding.bits).T
            zeros = zeros[rows.start % self._per_word :][: len(rows)]
        else:
            zeros = self._unsigned(self._per_row(tensor, rows), tensor)
        return storage.checked_zeros(zeros[:, groups], tensor, self.form)

    def _unsigned(self, signed: Array, tensor: StoredTensor) -> Array:
        codes = signed.view(np.uint8)
        codes += self.form.coding.middle_code
        if self.form.coding.bits == 4 and codes.max(initial=0) > 15:
            raise storage.bad_tensor(tensor, "holds values that do not fit in 4 bits")
        return codes

    def _per_row(self, tensor: StoredTensor, rows: range) -> Array:
        """Scales or zeros, repeated so that each of `rows` has its own."""
        if self.rows_per_scale == 1:
            return tensor.read(rows)
        size = self.rows_per_scale or rows.stop
        bands = storage.covering(rows, size)
        return tensor.read(bands)[np.arange(rows.start, rows.stop) // size - bands.start]
