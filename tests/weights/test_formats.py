import numpy as np
import pytest

from snugllm._native import matrix_bytes
from snugllm.graph.bits import pack_bits, unpack_bits
from snugllm.graph.weights import Slab, WeightFormat


@pytest.mark.parametrize(
    ("form", "row_bytes", "order_bytes"),
    [
        (WeightFormat("float32"), 640, 0),
        (WeightFormat("float16"), 320, 0),
        (WeightFormat("bfloat16"), 320, 0),
        (WeightFormat("fp8", 128), 160 + 2 * 4, 0),
        (WeightFormat("int8"), 160 + 4, 0),
        (WeightFormat("int8", 256, "float16", has_zeros=True), 160 + 3, 0),
        (WeightFormat("int4", 64, "float16", has_zeros=True, reordered=True), 80 + 3 * 3, 4 * 141),
    ],
    ids=str,
)
def test_a_matrix_is_padded_to_16_rows_and_32_columns(form, row_bytes, order_bytes):
    assert matrix_bytes(form, (17, 141)) == 32 * row_bytes + order_bytes


def test_an_enormous_matrix_does_not_wrap_to_a_small_size():
    assert matrix_bytes(WeightFormat("float32"), (1 << 40, 1 << 40)) == 2**64 - 1


def test_an_unknown_format_is_named():
    with pytest.raises(ValueError, match="int7"):
        matrix_bytes(WeightFormat("int7"), (16, 32))


def test_a_packed_slab_has_the_layout_of_its_format():
    form = WeightFormat("int4", 0, "float16", has_zeros=True)
    packed = Slab(0, np.uint8([[1, 2, 3]]), np.float32([[0.5]]), np.float32([[7.5]])).packed(form)
    assert {part: each.tolist() for part, each in packed.items()} == {
        "values": [[0x21, 0x03]],
        "scales": [[0.5]],
        "zeros": [[120]],
    }
    assert form.row_layout(3) == {
        "values": (2, "uint8"),
        "scales": (1, "float16"),
        "zeros": (1, "uint8"),
    }


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_codes_lie_end_to_end(bits):
    codes = np.random.default_rng(bits).integers(0, 1 << bits, (3, 37), np.uint8)
    packed = pack_bits(codes, bits)
    assert packed.shape == (3, -(-37 * bits // 8))
    for row, stored in zip(codes.tolist(), packed, strict=True):
        assert int.from_bytes(stored, "little") == sum(c << i * bits for i, c in enumerate(row))
    np.testing.assert_array_equal(unpack_bits(packed, bits)[:, :37], codes)
