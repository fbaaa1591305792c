# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Products of one row at a time, in few enough instructions to wait on memory alone.

A team of lanes takes some outputs for one row, or for one choice of an expert. A quantized weight
costs one AND and one multiply-add: the gains go into the inputs, and a lane applies a scale and a
zero once to its sum.
"""

from collections.abc import Sequence
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.kernels.grids import decode_grid
from snugllm.backends.torch.kernels.launching import admit_next, await_previous, launch
from snugllm.backends.torch.kernels.unpacking import (
    UNIT,
    fetch,
    gain,
    join_all,
    raw_level,
    read_table,
    read_words,
)
from snugllm.backends.torch.ops.experts import Groups
from snugllm.backends.torch.storage.matrix import Matrix
from snugllm.backends.torch.storage.weights import Bank, Product

# A lane's inputs in one pass, its outputs, and the lanes of a program.
_QUANTIZED, _FLOATS = (32, 8, 128), (8, 4, 256)


def suits(x: Tensor, matrix: Matrix, num_outputs: int) -> bool:
    chunk, outputs, _ = _QUANTIZED if matrix.form.quantized else _FLOATS
    is_whole = matrix.num_inputs % chunk == 0 and num_outputs >= outputs
    return is_whole and x.element_size() == 2


def multiply_row(x: Tensor, products: Sequence[Product]) -> Tensor:
    """Their results, side by side."""
    widths = [each.matrix.values.shape[0] for each in products]
    out, start = x.new_empty((1, sum(widths))), 0
    for product, width in zip(products, widths, strict=True):
        order = product.matrix.order
        _launch(out, x if order is None else x.index_select(1, order), product, start, width)
        start += width
    return out


def multiply_choices(x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
    """Has the signature of `experts.grouped_matmul`."""
    chosen = groups.chosen
    routing = (chosen, bank.slots, chosen.shape[1], chosen.stride(0), groups.first, groups.num_held)
    _launch(out, x, bank, 0, out.shape[1], routing)


def _launch(
    out: Tensor,
    x: Tensor,
    product: Product,
    start: int,
    num_outputs: int,
    routing: tuple[Tensor, Tensor, int, int, int, int] | None = None,
) -> None:
    if x.storage_offset() % 8 or not x.is_contiguous():
        x = x.new_empty(x.shape).copy_(x)
    matrix, num_rows = product.matrix, out.shape[0]
    chunk, outputs, lanes = _QUANTIZED if matrix.form.quantized else _FLOATS
    team = _team_size(matrix.num_inputs // chunk, lanes)
    num_tiles = launching.count_tiles(num_outputs, outputs * lanes // team)
    # CUDA's limit for a grid's second axis. Rows vary fastest, and so share weights in the cache.
    num_planes = launching.count_tiles(num_tiles, 65_535)
    launch(
        _row_matmul, (num_rows, launching.count_tiles(num_tiles, num_planes), num_planes),
        out, x, matrix.parts, product.bias, routing, out.stride(0), start, num_outputs,
        num_rows // x.shape[0], matrix.form, matrix.num_inputs, chunk, outputs, lanes, team,
        num_warps=lanes // 32,
    )  # fmt: skip


@cache
def _team_size(num_chunks: int, most: int) -> int:
    """As many lanes as leave at most a fifth of them idle, or one warp."""
    sizes = (size for size in (256, 128, 64) if size <= most)
    return next((size for size in sizes if 4 * (-num_chunks % size) <= num_chunks), 32)


@triton.jit(do_not_specialize=["out_stride", "start", "num_outputs"])
def _row_matmul(
    out,
    x,
    matrix,
    bias,
    routing,
    out_stride,
    start,
    num_outputs,
    SHARING: tl.constexpr,
    FORM: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    CHUNK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LANES: tl.constexpr,
    TEAM: tl.constexpr,
    EARLY: tl.constexpr,
):
    admit_next(EARLY)
    CHUNKS: tl.constexpr = NUM_INPUTS // CHUNK
    TEAMS: tl.constexpr = LANES // TEAM
    row, tile = tl.program_id(0), tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    first = tl.zeros((), tl.int64)
    if routing is not None:
        await_previous(EARLY)
        first = _slot_of(routing, row) * num_outputs
        if first < 0:
            return
    # Teams past the end repeat the last outputs, and lanes past the end the last chunk.
    lanes, last = tl.arange(0, LANES), num_outputs - OUTPUTS
    own = first + tl.minimum((tile * TEAMS + lanes // TEAM) * OUTPUTS, last)
    pairs = x.to(tl.pointer_type(tl.int32)) + row // SHARING * (NUM_INPUTS // 2)
    table, totals = read_table(matrix, LANES), tl.zeros((LANES, OUTPUTS), tl.float32)
    for base in tl.range(0, CHUNKS, TEAM, num_stages=1):
        chunks = base + lanes % TEAM
        if CHUNKS % TEAM:
            chunks = tl.minimum(chunks, CHUNKS - 1)
        fetched = _fetch(matrix, own, chunks, FORM, NUM_INPUTS, OUTPUTS)
        await_previous(EARLY)
        if not EARLY:
            # With nothing between the two, the compiler saves registers by loading weights as
            # they are needed, and waits for each in turn.
            tl.debug_barrier()
        words = read_words(pairs + chunks * (CHUNK // 2), CHUNK // 2)
        inputs, sums = _prepare(words, x.dtype.element_ty, FORM)
        results = ()  # type: tuple[tl.tensor, ...]
        for later in tl.static_range(OUTPUTS):
            result = _dot(fetched[later], table, inputs, sums, x.dtype.element_ty, FORM)
            if CHUNKS % TEAM:
                result = tl.where(base + lanes % TEAM < CHUNKS, result, 0.0)
            results = results + (result,)  # noqa: RUF005
        totals += join_all(results)
    totals = tl.sum(tl.reshape(totals, (TEAMS, TEAM, OUTPUTS)), 1)
    outputs = tl.minimum((tile * TEAMS + tl.arange(0, TEAMS)) * OUTPUTS, last)
    outputs = outputs[:, None] + tl.arange(0, OUTPUTS)[None, :]
    if bias is not None:
        totals += tl.load(bias + first + outputs).to(tl.float32)
    tl.store(out + row * out_stride + start + outputs, totals.to(out.dtype.element_ty))


@triton.jit
def _slot_of(routing, choice):
    """Negative for an expert that lies elsewhere."""
    top_k, stride = routing[2], routing[3]
    expert = tl.load(routing[0] + choice // top_k * stride + choice % top_k).to(tl.int32)
    expert -= routing[4]
    is_held = (expert >= 0) & (expert < routing[5])
    return tl.load(routing[1] + expert, mask=is_held, other=-1).to(tl.int64)


@triton.jit
def _fetch(
    matrix, first, chunks, FORM: tl.constexpr, NUM_INPUTS: tl.constexpr, OUTPUTS: tl.constexpr
):
    fetched = ()  # type: tuple[tl.tensor, ...]
    for later in tl.static_range(OUTPUTS):
        if FORM.quantized:
            one = fetch(matrix, first + later, chunks, FORM, NUM_INPUTS)
        else:
            pairs = matrix[0].to(tl.pointer_type(tl.int32))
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
