# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""fp8 by bit arithmetic, because Triton's own e4m3 type needs compute capability 8.9."""

import triton
import triton.language as tl

from snugllm.backends.torch.kernels.launching import IS_INTERPRETED


@triton.jit
def decode(codes, TYPE: tl.constexpr, KV_TYPE: tl.constexpr):
    """One at a time, this takes as long as reading twice the bytes. 16-bit types go in pairs."""
    if IS_INTERPRETED or tl.float32 == TYPE:
        values = decode_e4m3(codes) if KV_TYPE == "fp8_e4m3" else decode_e5m2(codes)
    else:
        # Triton 3.6's assembly takes no constexpr as a type.
        kind = tl.zeros((1,), TYPE).dtype
        values = tl.inline_asm_elementwise(
            _four_codes(TYPE, KV_TYPE), "=r,=r,r", [codes], kind, is_pure=True, pack=4
        )
    return values.to(TYPE)


@triton.constexpr_function
def _four_codes(kind, kv_type):
    """Moves the fields to the low end of a wider exponent, and multiplies away the other bias."""
    name, mantissa, bias = ("bf16", 7, 127) if kind == tl.bfloat16 else ("f16", 10, 15)
    own_mantissa, own_bias = (3, 7) if kv_type == "fp8_e4m3" else (2, 15)
    shift, factor = mantissa - own_mantissa, 2 * bias - own_bias << mantissa
    # A selector's highest bit spreads the sign of its byte.
    pairs = [
        f"prmt.b32 t, $2, 0, {selector}; shl.b32 t, t, {shift};"
        f"and.b32 t, t, {(0x8000 | 0x7F << shift) * 0x10001}; fma.rn.{name}x2 ${at}, t, f, z;"
        for at, selector in enumerate((0x9180, 0xB3A2))
    ]
    constants = f"mov.b32 f, {factor * 0x10001}; mov.b32 z, 0x80008000;"
    return "{.reg .b32 t, f, z;" + constants + "".join(pairs) + "}"


@triton.jit
def decode_e4m3(codes):
    # In a float16's fields, the exponent's bias is 8 too large, for subnormals as well.
    wide = codes.to(tl.int32)
    bits = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def decode_e5m2(codes):
    return (codes.to(tl.int32) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def encode(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr):
    """float32 to the nearest code, with ties to even, saturating at `LARGEST`."""
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    DROPPED: tl.constexpr = 23 - MANTISSA
    rounded = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    normal = rounded - ((127 - BIAS) << MANTISSA)
    # Adding a power of two whose last place is the subnormal step makes the adder round.
    POWER: tl.constexpr = DROPPED + 1 - BIAS
    subnormal = (size + 1.0 * (1 << POWER)).to(tl.int32, bitcast=True) - ((127 + POWER) << 23)
    code = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
