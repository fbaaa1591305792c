# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Expands whole-number codes two at a time, in the two halves of a register.

Inputs `i` and `i + 16` of a chunk make a pair: whatever a code's width, both lie alike in their
bytes. Scales are rounded to the activations' type, as the weights are.
"""

import triton
import triton.language as tl

from snugllm.backends.torch.kernels.grids import decode_grid
from snugllm.backends.torch.kernels.launching import IS_INTERPRETED


@triton.jit
def expand_pairs(fetched, TYPE: tl.constexpr, FORM: tl.constexpr, UNIT: tl.constexpr):
    """A word for each pair. bfloat16's weights are divided by `UNIT`."""
    words, grids = fetched
    BITS: tl.constexpr = FORM.coding.bits
    MIDDLE: tl.constexpr = 1 << BITS - 1
    SIZE: tl.constexpr = 1 / UNIT if tl.bfloat16 == TYPE else 1.0
    low_scale, low_base = decode_grid(grids[0], FORM)
    high_scale, high_base = decode_grid(grids[len(grids) - 1], FORM)
    # Levels count from the middle code, which leaves a small base, and so a small rounding of it.
    low_base, high_base = low_base + MIDDLE * low_scale, high_base + MIDDLE * high_scale
    scales = _pack(low_scale, high_scale, TYPE)
    bases = _pack(low_base * SIZE, high_base * SIZE, TYPE)
    pairs = ()  # type: tuple[tl.tensor, ...]
    for column in tl.static_range(16):
        levels = _levels(_codes(words, column, BITS), _lowest_bit(column, BITS), MIDDLE, SIZE, TYPE)
        pairs = pairs + (_multiply_add(levels, scales, bases, TYPE),)  # noqa: RUF005
    return pairs


@triton.jit
def _levels(codes, BIT: tl.constexpr, MIDDLE: tl.constexpr, SIZE: tl.constexpr, TYPE: tl.constexpr):
    """Exactly `(code - MIDDLE) * SIZE`, of codes that begin at `BIT`."""
    ones = tl.full(codes.shape, 1, tl.float32)
    if tl.bfloat16 == TYPE:
        # As a float, a code is a subnormal: a multiple of 2^-133.
        step, shift = ones * (2.0 ** (133 - BIT) * SIZE), ones * (-MIDDLE * SIZE)
    else:
        # float16 lacks the range for that. With the exponent of 1024, it counts in ones.
        codes |= 0x64006400
        step, shift = ones * (1 / (1 << BIT)), ones * (-(1024 >> BIT) - MIDDLE)
    return _multiply_add(codes, _pack(step, step, TYPE), _pack(shift, shift, TYPE), TYPE)


@triton.jit
def _pack(low, high, TYPE: tl.constexpr):
    if tl.bfloat16 == TYPE and not IS_INTERPRETED:
        # Triton would convert each half alone, on a slower unit.
        word = tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], tl.uint32, is_pure=True, pack=1
        )
    else:
        word = _bits_of(low.to(TYPE)) | _bits_of(high.to(TYPE)) << 16
    return word


@triton.jit
def half(word, INDEX: tl.constexpr, TYPE: tl.constexpr):
    return (word >> 16 * INDEX).to(tl.uint16).to(TYPE, bitcast=True)


@triton.jit
def _bits_of(value):
    return value.to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.constexpr_function
def _lowest_bit(column, bits):
    """Where a code is left. A bfloat16's bits count as an integer only below 2^8."""
    within = column * bits % 8
    return within if within + bits <= 8 else 0


@triton.jit
def _codes(words, COLUMN: tl.constexpr, BITS: tl.constexpr):
    START: tl.constexpr = COLUMN * BITS
    SKIPPED: tl.constexpr = START % 8 - _lowest_bit(COLUMN, BITS)
    # Both bytes of a half serve, unless the code lies across two halves.
    BYTE: tl.constexpr = START // 8 if START % 16 + BITS > 16 else START // 16 * 2
    both = _two_bytes(words, BYTE) & 0xFFFF | _two_bytes(words, BYTE + 2 * BITS) << 16
    both = both >> (START // 8 - BYTE) * 8 + SKIPPED
    return both & ((1 << BITS) - 1 << _lowest_bit(COLUMN, BITS)) * 0x10001


@triton.jit
def _two_bytes(words, BYTE: tl.constexpr):
    word = words[BYTE // 4] >> BYTE % 4 * 8
    if BYTE % 4 == 3:
        word = word | words[BYTE // 4 + 1] << 8
    return word


@triton.jit
def _multiply_add(x, y, z, TYPE: tl.constexpr):
    if IS_INTERPRETED:
        low = half(x, 0, TYPE).to(tl.float32) * half(y, 0, TYPE) + half(z, 0, TYPE)
        high = half(x, 1, TYPE).to(tl.float32) * half(y, 1, TYPE) + half(z, 1, TYPE)
        result = _pack(low, high, TYPE)
    else:
        result = tl.inline_asm_elementwise(
            _instruction(TYPE), "=r,r,r,r", [x, y, z], tl.uint32, is_pure=True, pack=1
        )
    return result


@triton.constexpr_function
def _instruction(kind):
    return f"fma.rn.{'bf16' if kind == tl.bfloat16 else 'f16'}x2 $0, $1, $2, $3;"
