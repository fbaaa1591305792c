"""Codes stored `[inputs, outputs]`: AWQ and GPTQ."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from snugllm.arrays import Array, Ints
from snugllm.graph.bits import unpack_bits
from snugllm.graph.weights import Slab, WeightFormat, WeightSpec
from snugllm.record import record
from snugllm.weights import storage
from snugllm.weights.storage import FLOAT_TYPES, StoredMatrix, TensorSpec

# The nibble of an AWQ word that holds each of its eight outputs.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


@record
class ColumnMajor:
    """AWQ packs codes along the outputs and GPTQ along the inputs. Both pack zeros along outputs.

    The first GPTQ format stores each zero less one.
    """

    form: WeightFormat
    packing: Literal["awq", "gptq", "gptq_v2"]

    @property
    def _per_word(self) -> int:
        return 32 // self.form.coding.bits

    def parts(self, spec: WeightSpec) -> dict[str, TensorSpec]:
        module = storage.module_name(spec)
        outputs, inputs = storage.whole_shape(spec)
        groups = self.form.num_groups(inputs)
        output_words, input_words = -(-outputs // self._per_word), -(-inputs // self._per_word)
        words = (inputs, output_words) if self.packing == "awq" else (input_words, outputs)
        return {
            "codes": TensorSpec(f"{module}.qweight", ("I32",), (words,)),
            "scales": TensorSpec(f"{module}.scales", FLOAT_TYPES, ((groups, outputs),)),
            "zeros": TensorSpec(f"{module}.qzeros", ("I32",), ((groups, output_words),)),
            "groups": TensorSpec(
                f"{module}.g_idx", ("I32", "I64"), ((inputs,),), self.form.reordered
            ),
        }

    def slabs(self, matrix: StoredMatrix, rows: range, order: Ints | None) -> Iterator[Slab]:
        columns, bits = storage.kept_columns(matrix.spec), self.form.coding.bits
        groups = storage.kept_groups(matrix.spec, self.form)
        scale_tensor, zero_tensor = matrix.tensors["scales"], matrix.tensors["zeros"]
        # An output's codes are spread over the whole tensor, so reads are made as wide as the
        # staging buffer allows, and each such band is then decoded in slabs.
        band_weights = len(matrix.staging) * 8 // bits * 15 // 16
        for band in storage.row_batches(rows, len(columns), band_weights):
            output_words = storage.covering(band, self._per_word)
            if self.packing == "awq":
                words = matrix.tensors["codes"].read(columns, output_words, matrix.staging)
            else:
                input_words = storage.covering(columns, self._per_word)
                words = matrix.tensors["codes"].read(input_words, band, matrix.staging)
            scales = scale_tensor.read(groups, band).T
            zeros = self._zeros(zero_tensor.read(groups, output_words)).T
            skipped = band.start % self._per_word
            for batch in storage.row_batches(range(len(band)), len(columns)):
                shifted = range(batch.start + skipped, batch.stop + skipped)
                if self.packing == "awq":
                    codes = _awq_codes(words, shifted)
                else:
                    codes = unpack_bits(words[:, batch.start : batch.stop].T, bits)
                    codes = codes[:, columns.start % self._per_word :][:, : len(columns)]
                yield Slab(
                    band.start + batch.start,
                    codes if order is None else codes.take(order, axis=1),
                    storage.checked_scales(
                        scales[batch.start : batch.stop], scale_tensor, self.form
                    ),
                    storage.checked_zeros(
                        zeros[shifted.start : shifted.stop], zero_tensor, self.form
                    ),
                )

    def _zeros(self, words: Array) -> Array:
        """`[groups, outputs]`."""
        if self.packing == "awq":
            return _awq_codes(words, range(8 * words.shape[1])).T
        if self.packing == "gptq":
            # Added to whole words, so that a zero of 0 returns what it borrowed from the next.
            words = words + np.int32(0x11111111 if self._per_word == 8 else 0x01010101)
        return unpack_bits(words, self.form.coding.bits)


def _awq_codes(words: Array, outputs: range) -> Array:
    """`[outputs, n]` codes from `[n, all outputs / 8]` words."""
    wanted = storage.covering(outputs, 8)
    turned = np.ascontiguousarray(words[:, wanted.start : wanted.stop].T)
    codes = np.empty((len(wanted), 8, len(words)), np.uint8)
    for output, nibble in enumerate(_AWQ_NIBBLES):
        codes[:, output] = turned >> (4 * nibble)
    codes &= 15
    return codes.reshape(-1, len(words))[outputs.start % 8 :][: len(outputs)]
