# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""One row's product without the tensor cores.

A team of lanes takes some outputs. A quantized weight costs one AND and one multiply-add: the gains
go into the inputs, and a lane applies a scale and a zero once to its sum.
"""

import triton
import triton.language as tl

from snugllm.backends.torch.kernels.grids import decode_grid
from snugllm.backends.torch.kernels.launching import fence
from snugllm.backends.torch.kernels.unpacking import (
    UNIT,
    fetch,
    gain,
    join_all,
    raw_level,
    read_table,
    read_words,
)

# A lane's inputs in one pass, its outputs, and the lanes of a program.
_QUANTIZED, _FLOATS = (32, 8, 128), (8, 4, 256)


def shape_for(num_inputs: int, quantized: bool) -> tuple[int, int]:
    """A program's outputs and warps. A team leaves at most a fifth of its lanes idle."""
    chunk, outputs, lanes = _QUANTIZED if quantized else _FLOATS
    num_chunks, sizes = num_inputs // chunk, (size for size in (256, 128, 64) if size <= lanes)
    team = next((size for size in sizes if 4 * (-num_chunks % size) <= num_chunks), 32)
    return outputs * lanes // team, lanes // 32


@triton.constexpr_function
def _lane(form, field):
    return (_QUANTIZED if form.quantized else _FLOATS)[field]


@triton.jit
def multiply(
    x,
    matrix,
    above,
    first,
    num_outputs,
    FORM: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    TILING: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Which outputs it took, from `first` on, and their sums."""
    CHUNK: tl.constexpr = _lane(FORM, 0)
    OUTPUTS: tl.constexpr = _lane(FORM, 1)
    CHUNKS: tl.constexpr = NUM_INPUTS // CHUNK
    LANES: tl.constexpr = 32 * TILING.num_warps
    TEAMS: tl.constexpr = TILING.outputs // OUTPUTS
    TEAM: tl.constexpr = LANES // TEAMS
    # Teams past the end repeat the last outputs, and lanes past the end the last chunk.
    lanes, last = tl.arange(0, LANES), num_outputs - OUTPUTS
    own = above + tl.minimum(first + lanes // TEAM * OUTPUTS, last)
    pairs = x.to(tl.pointer_type(tl.int32))
    table, totals = read_table(matrix, LANES), tl.zeros((LANES, OUTPUTS), tl.float32)
    for base in tl.range(0, CHUNKS, TEAM, num_stages=1):
        chunks = base + lanes % TEAM
        if CHUNKS % TEAM:
            chunks = tl.minimum(chunks, CHUNKS - 1)
        fetched = _fetch(matrix, own, chunks, FORM, NUM_INPUTS, OUTPUTS)
        fence(EARLY)
        words = read_words(pairs + chunks * (CHUNK // 2), CHUNK // 2)
        inputs, sums = _prepare(words, x.dtype.element_ty, FORM)
        results = ()  # type: tuple[tl.tensor, ...]
        for later in tl.static_range(OUTPUTS):
            result = _dot(fetched[later], table, inputs, sums, x.dtype.element_ty, FORM)
            if CHUNKS % TEAM:
                result = tl.where(base + lanes % TEAM < CHUNKS, result, 0.0)
            results = results + (result,)  # noqa: RUF005
        totals += join_all(results)
    outputs = tl.minimum(first + tl.arange(0, TEAMS) * OUTPUTS, last)
    totals = tl.sum(tl.reshape(totals, (TEAMS, TEAM, OUTPUTS)), 1)
    return outputs[:, None] + tl.arange(0, OUTPUTS)[None, :], totals


@triton.jit
def _fetch(
    matrix, first, chunks, FORM: tl.constexpr, NUM_INPUTS: tl.constexpr, OUTPUTS: tl.constexpr
):
    fetched = ()  # type: tuple[tl.tensor, ...]
    for later in tl.static_range(OUTPUTS):
        if FORM.quantized:
            one = fetch(matrix, first + later, chunks, FORM, NUM_INPUTS)
        else:
            pairs = matrix.elements.to(tl.pointer_type(tl.int32))
            one = read_words(pairs + ((first + later) * (NUM_INPUTS // 8) + chunks) * 4, 4)
        fetched = fetched + (one,)  # noqa: RUF005
    return fetched


@triton.jit
def _prepare(words, TYPE: tl.constexpr, FORM: tl.constexpr):
    """A chunk's inputs times their gains, and the plain sum of each half."""
    inputs = ()  # type: tuple[tl.tensor, ...]
    sums = ()  # type: tuple[tl.tensor, ...]
    for half in tl.static_range(2):
        total = tl.zeros(words[0].shape, tl.float32)
        for column in tl.static_range(half * len(words), (half + 1) * len(words)):
            value = _widen(words, column, TYPE)
            total += value
            if FORM.quantized:
                value *= gain(column, FORM.coding.bits, FORM.kind)
            inputs = inputs + (value,)  # noqa: RUF005
        sums = sums + (total,)  # noqa: RUF005
    return inputs, sums


@triton.jit
def _dot(fetched, table, inputs, sums, TYPE: tl.constexpr, FORM: tl.constexpr):
    result = tl.zeros_like(sums[0])
    if FORM.quantized:
        words, grids = fetched
        RUN: tl.constexpr = 32 // len(grids)
        for run in tl.static_range(len(grids)):
            dot = raw_level(words, table, run * RUN, FORM) * inputs[run * RUN]
            for column in tl.static_range(run * RUN + 1, (run + 1) * RUN):
                dot += raw_level(words, table, column, FORM) * inputs[column]
            scale, base = decode_grid(grids[run], FORM)
            result += dot * UNIT * scale + base * (sums[run] if RUN == 16 else sums[0] + sums[1])
    else:
        for column in tl.static_range(len(inputs)):
            result += _widen(fetched, column, TYPE) * inputs[column]
    return result


@triton.jit
def _widen(words, COLUMN: tl.constexpr, TYPE: tl.constexpr):
    bits = words[COLUMN // 2] >> COLUMN % 2 * 16
    if tl.bfloat16 == TYPE:
        value = (bits << 16).to(tl.float32, bitcast=True)
    else:
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return value
