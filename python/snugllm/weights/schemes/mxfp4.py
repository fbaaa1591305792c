"""MXFP4, as gpt-oss stores its experts: E2M1 codes, and a power of two for each 32."""

from collections.abc import Iterator

from snugllm.arrays import Ints
from snugllm.graph.bits import unpack_bits
from snugllm.graph.weights import Slab, WeightFormat, WeightSpec, scale_values
from snugllm.weights import storage
from snugllm.weights.modules import Module
from snugllm.weights.schemes.scheme import Scheme, Settings
from snugllm.weights.storage import Storage, StoredMatrix, TensorSpec

# Twice the values of E2M1, which makes them whole. The scales are halved to match.
_SIZES = (0, 1, 2, 3, 4, 6, 8, 12)
MXFP4 = WeightFormat("table4", 32, "exponent", table=(*_SIZES, *(-size for size in _SIZES)))
_GROUP_BYTES = 16
_NOT_A_NUMBER = 255


class _Blocks:
    form = MXFP4

    def parts(self, spec: WeightSpec) -> dict[str, TensorSpec]:
        outputs, inputs = storage.whole_shape(spec)
        groups = (outputs, self.form.num_groups(inputs))
        return {
            "codes": TensorSpec(f"{spec.tensor}_blocks", ("U8",), ((*groups, _GROUP_BYTES),)),
            "scales": TensorSpec(f"{spec.tensor}_scales", ("U8",), (groups,)),
        }

    def slabs(self, matrix: StoredMatrix, rows: range, order: Ints | None) -> Iterator[Slab]:
        groups, width = storage.kept_groups(matrix.spec, self.form), matrix.spec.shape[1]
        kept_bytes = range(groups.start * _GROUP_BYTES, groups.stop * _GROUP_BYTES)
        for batch in storage.row_batches(rows, width):
            exponents = matrix.tensors["scales"].read(batch, groups)
            if (exponents == _NOT_A_NUMBER).any():
                problem = "holds scales that are not finite"
                raise storage.bad_tensor(matrix.tensors["scales"], problem)
            codes = unpack_bits(matrix.tensors["codes"].read(batch, kept_bytes, matrix.staging), 4)
            yield Slab(batch.start, codes[:, :width], scale_values(exponents))


def parse(settings: Settings) -> Scheme:
    blocks, skipped = _Blocks(), settings.get("modules_to_not_convert") or ()

    def assign(module: Module) -> Storage | None:
        return blocks if module.within("experts") and not any(map(module.within, skipped)) else None

    return Scheme((blocks,), assign)
