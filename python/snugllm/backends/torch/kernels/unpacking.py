# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Turns packed codes into floats. A lane takes a chunk, which is 32 inputs of one output.

A code that is masked where it lies in its word is a subnormal float: the code times a power of two.
So a weight costs one AND, and `gain` says what undoes that power.
"""

import triton
import triton.language as tl

from snugllm.backends.torch.kernels.grids import decode_grid, read_grid
from snugllm.backends.torch.kernels.launching import IS_INTERPRETED
from snugllm.backends.torch.kernels.pairs import expand_pairs, half

UNIT = tl.constexpr(2.0**69)
"""A weight's level is `raw_level * gain * UNIT`. This keeps each factor far from float32's ends."""


@triton.jit
def fetch(matrix, rows, chunks, FORM: tl.constexpr, NUM_INPUTS: tl.constexpr):
    """Each lane's chunk as it is stored: its words, and the grid of the whole or of each half."""
    RUN: tl.constexpr = 16 if FORM.subgroup_size == 16 else 32
    words = _read_chunks(matrix.elements, rows, chunks, NUM_INPUTS, FORM.coding.bits)
    grids = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, 32, RUN):
        grids = grids + (read_grid(matrix, rows, chunks * 32 + start, FORM, NUM_INPUTS),)  # noqa: RUF005
    return words, grids


@triton.jit
def expand(fetched, table, FORM: tl.constexpr):
    """A float32 for each of a chunk's weights, divided by `UNIT`."""
    words, grids = fetched
    RUN: tl.constexpr = 32 // len(grids)
    columns = ()  # type: tuple[tl.tensor, ...]
    for run in tl.static_range(len(grids)):
        scale, base = decode_grid(grids[run], FORM)
        for column in tl.static_range(run * RUN, (run + 1) * RUN):
            step = scale * gain(column, FORM.coding.bits, FORM.kind)
            weight = raw_level(words, table, column, FORM) * step + base * (1 / UNIT)
            columns = columns + (weight,)  # noqa: RUF005
    return columns


@triton.jit
def expand_for_tile(fetched, table, TYPE: tl.constexpr, FORM: tl.constexpr, ROWS: tl.constexpr):
    """`[lanes, 32]`, of inputs 0, 16, 1, 17 and so on. See `unit_of`."""
    paired = ()  # type: tuple[tl.tensor, ...]
    if _goes_in_pairs(TYPE, FORM, ROWS):
        words = expand_pairs(fetched, TYPE, FORM, UNIT)
        for at in tl.static_range(32):
            paired = paired + (half(words[at // 2], at % 2, TYPE),)  # noqa: RUF005
    else:
        columns = expand(fetched, table, FORM)
        for at in tl.static_range(32):
            paired = paired + (columns[at // 2 + at % 2 * 16] * (UNIT / unit_of(TYPE)),)  # noqa: RUF005
    return hide_origin(join_all(paired).to(TYPE))


@triton.jit
def hide_origin(operand):
    """Makes Triton give each lane of a product two inputs in a row, at the cost of no instruction.

    It would choose 2, 4 or 8 by what was loaded, and by its version. Any is right, but one that we
    do not expect moves every weight between lanes.
    """
    if not IS_INTERPRETED and operand.dtype.primitive_bitwidth == 16:
        operand = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [operand], operand.dtype, is_pure=False, pack=2
        )
    return operand


@triton.constexpr_function
def unit_of(kind):
    """What a tile's weights are divided by. float16 lacks the range for `UNIT`."""
    return 1.0 if kind == tl.float16 else UNIT.value


@triton.constexpr_function
def _goes_in_pairs(kind, form, num_rows):
    """With many rows it gains nothing. A float32 scale may be too small for float16."""
    fits = kind == tl.bfloat16 or (kind == tl.float16 and form.scale_type == "float16")
    return fits and form.kind.startswith("int") and num_rows <= 64


@triton.jit
def join_all(columns):
    """Side by side. Joining keeps a lane's values in its own registers."""
    COUNT: tl.constexpr = len(columns)
    for _ in tl.static_range(_depth(COUNT)):
        joined = ()  # type: tuple[tl.tensor, ...]
        for index in tl.static_range(len(columns) // 2):
            joined = joined + (tl.join(columns[index], columns[index + len(columns) // 2]),)  # noqa: RUF005
        columns = joined
    return tl.reshape(columns[0], (columns[0].shape[0], COUNT))


@triton.constexpr_function
def _depth(count):
    return count.bit_length() - 1


@triton.jit
def read_words(pointers, COUNT: tl.constexpr):
    """Each lane's next words, by the widest loads that their alignment allows."""
    WIDTH: tl.constexpr = 1 if COUNT % 2 else 2 if COUNT % 4 else 4
    words = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, COUNT, WIDTH):
        if WIDTH == 1:
            words = words + (tl.load(pointers + start).to(tl.uint32),)  # noqa: RUF005
        else:
            loaded = tl.load(pointers[:, None] + (start + tl.arange(0, WIDTH))[None, :]).to(
                tl.uint32
            )
            if WIDTH == 2:
                first, second = tl.split(loaded)
                words = words + (first, second)  # noqa: RUF005
            else:
                evens, odds = tl.split(tl.reshape(loaded, (pointers.shape[0], 2, 2)))
                first, third = tl.split(evens)
                second, fourth = tl.split(odds)
                words = words + (first, second, third, fourth)  # noqa: RUF005
    return words


@triton.jit
def _read_chunks(codes, rows, chunks, NUM_INPUTS: tl.constexpr, BITS: tl.constexpr):
    """The words of each lane's chunk, from a matrix of bytes."""
    ROW_BYTES: tl.constexpr = (NUM_INPUTS * BITS + 7) // 8
    if NUM_INPUTS % 32 == 0:
        aligned = codes.to(tl.pointer_type(tl.int32))
        words = read_words(aligned + (rows * (NUM_INPUTS // 32) + chunks) * BITS, BITS)
    else:
        words = ()
        for index in tl.static_range(BITS):
            word = tl.zeros(chunks.shape, tl.uint32)
            for byte in tl.static_range(4):
                at = tl.minimum((chunks * BITS + index) * 4 + byte, ROW_BYTES - 1)
                word |= tl.load(codes + rows * ROW_BYTES + at).to(tl.uint32) << 8 * byte
            words = words + (word,)  # noqa: RUF005
    return words


@triton.constexpr_function
def _place(column, bits):
    """The 32 bits from a multiple of 16 that hold a code, and its lowest bit within those."""
    start = column * bits // 16 * 16
    # A float's bits count as an integer only below 2^24.
    if start % 32 and column * bits - start + 16 + bits <= 24:
        start -= 16
    return start, column * bits - start


@triton.constexpr_function
def gain(column, bits, kind):
    return 2.0 ** {"table4": -69, "fp8": 51}.get(kind, 80 - _place(column, bits)[1])


@triton.constexpr_function
def _window(column, bits):
    return _place(column, bits)[0]


@triton.jit
def raw_level(words, table, COLUMN: tl.constexpr, FORM: tl.constexpr):
    if FORM.kind == "table4":
        # Each warp holds the table in its lanes, and looks a level up with one shuffle.
        WARPS: tl.constexpr = words[0].shape[0] // 32
        codes = tl.reshape(words[COLUMN // 8] >> COLUMN % 8 * 4 & 15, (WARPS, 32)).to(tl.int32)
        level = tl.reshape(tl.gather(table, codes, 1), (WARPS * 32,))
    elif FORM.kind == "fp8":
        # The shift spreads the sign, and leaves the fields at the low end of a float32's exponent.
        signed = (words[COLUMN // 4] << 24 - COLUMN % 4 * 8).to(tl.int32) >> 4
        level = (signed.to(tl.uint32) & 0x87F00000).to(tl.float32, bitcast=True)
    else:
        level = _code(words, COLUMN, FORM.coding.bits)
    return level


@triton.jit
def _code(words, COLUMN: tl.constexpr, BITS: tl.constexpr):
    START: tl.constexpr = _window(COLUMN, BITS)
    word = words[START // 32]
    if START % 32:
        word = word >> 16
        if COLUMN * BITS + BITS > START + 16:
            word = word | words[START // 32 + 1] << 16
    return (word & ((1 << BITS) - 1) << COLUMN * BITS - START).to(tl.float32, bitcast=True)


@triton.jit
def read_table(matrix, LANES: tl.constexpr):
    """What `raw_level` takes as the table."""
    levels = tl.zeros((LANES,), tl.float32)
    if matrix.table is not None:
        levels = tl.load(matrix.table + tl.arange(0, LANES) % 16)
    return tl.reshape(levels, (LANES // 32, 32))
