# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Reads what turns a quantized matrix's levels into weights.

Reading and decoding are apart, so that a kernel can do other work while the loads are under way.
"""

import triton
import triton.language as tl


@triton.jit
def read_grid(matrix, rows, inputs, FORM: tl.constexpr, NUM_INPUTS: tl.constexpr):
    GROUP: tl.constexpr = FORM.group_size if FORM.group_size else NUM_INPUTS
    NUM_GROUPS: tl.constexpr = (NUM_INPUTS + GROUP - 1) // GROUP
    groups = rows * NUM_GROUPS + inputs // GROUP
    scale = tl.load(matrix.scales + groups)
    shift, times = scale, scale
    if FORM.has_zeros:
        shift = tl.load(matrix.zeros + groups)
    elif FORM.has_offsets:
        shift = tl.load(matrix.offsets + groups)
    if FORM.subgroup_size > 0:
        places = rows * NUM_GROUPS * (GROUP // FORM.subgroup_size) + inputs // FORM.subgroup_size
        if FORM.has_offsets and FORM.subgroup_size == 32:
            times = tl.load(matrix.multipliers.to(tl.pointer_type(tl.uint16)) + places)
        else:
            times = tl.load(matrix.multipliers + places)
    return scale, shift, times


@triton.jit
def decode_grid(grid, FORM: tl.constexpr):
    """A weight is `level * scale + base`."""
    scale, shift, times = grid
    scale, shift = scale.to(tl.float32), shift.to(tl.float32)
    if FORM.scale_type == "exponent":
        scale = tl.exp2(scale - 128.0)
    if FORM.subgroup_size > 0:
        if FORM.has_offsets:
            BITS: tl.constexpr = FORM.subgroup_size // 4
            scale *= times.to(tl.int32) & (1 << BITS) - 1
            shift *= times.to(tl.int32) >> BITS
        else:
            scale *= times.to(tl.int8, bitcast=True)
    if FORM.has_offsets:
        base = shift
    elif FORM.has_zeros:
        base = scale * shift * (-1 / FORM.coding.zero_steps)
    elif FORM.coding.middle_code > 0:
        base = scale * -FORM.coding.middle_code
    else:
        base = tl.zeros_like(scale)
    return scale, base
