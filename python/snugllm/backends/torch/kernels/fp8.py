# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""fp8 by bit arithmetic, because Triton's own e4m3 type needs compute capability 8.9."""

import triton
import triton.language as tl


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
