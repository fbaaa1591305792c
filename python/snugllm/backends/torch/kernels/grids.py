# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Reads what turns a quantized matrix's levels into weights."""

import triton
import triton.language as tl

from snugllm.backends.torch.storage.matrix import Matrix


def grid_arguments(matrix: Matrix) -> dict[str, object]:
    """What a kernel hands on to `read_grid`."""
    form = matrix.form
    return {
        "scales": matrix.scales,
        "zeros": matrix.zeros,
        "offsets": matrix.offsets,
        "multipliers": matrix.multipliers,
        "KIND": form.kind,
        "BITS": form.coding.bits,
        "IS_EXPONENT": form.scale_type == "exponent",
        "HAS_ZEROS": form.has_zeros,
        "HAS_OFFSETS": form.has_offsets,
        "NUM_INPUTS": matrix.num_inputs,
        "GROUP": form.group_size or matrix.num_inputs,
        "SUBGROUP": form.subgroup_size,
    }


@triton.jit
def read_grid(
    scales,
    zeros,
    offsets,
    multipliers,
    outputs,
    LATER: tl.constexpr,
    inputs,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    IS_EXPONENT: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SUBGROUP: tl.constexpr,
):
    """For row `outputs + LATER`, a weight is `(level - zero) * scale + offset`.

    `LATER` is added last, so that it is a constant in each load and costs no instruction.
    """
    NUM_GROUPS: tl.constexpr = (NUM_INPUTS + GROUP - 1) // GROUP
    groups = outputs * NUM_GROUPS + inputs // GROUP
    scale = tl.load(scales + groups + LATER * NUM_GROUPS).to(tl.float32)
    if IS_EXPONENT:
        scale = tl.exp2(scale - 128.0)
    zero = tl.zeros_like(scale)
    offset = zero
    if HAS_ZEROS:
        zero = tl.load(zeros + groups + LATER * NUM_GROUPS).to(tl.float32) * ((1 << BITS) / 256)
    elif HAS_OFFSETS:
        offset = tl.load(offsets + groups + LATER * NUM_GROUPS).to(tl.float32)
    elif KIND != "fp8" and KIND != "table4":
        zero += 1 << BITS - 1
    if SUBGROUP > 0:
        STEP: tl.constexpr = 16 if HAS_OFFSETS else SUBGROUP
        ROW: tl.constexpr = NUM_GROUPS * (GROUP // STEP)
        places = multipliers + (outputs * ROW + inputs // STEP) + LATER * ROW
        times = tl.load(places)
        if not HAS_OFFSETS:
            scale *= times.to(tl.int8, bitcast=True)
        elif SUBGROUP == 16:
            scale, offset = scale * (times & 15), offset * (times >> 4)
        else:
            scale *= times
            offset *= tl.load(places + 1)
    return scale, zero, offset
