# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Up to 8 rows and a quantized matrix, on the tensor cores. Warps take 128 inputs each a pass.

Four lanes take an output, and four a row of `x`, each lane with a chunk of its own. Both sides put
a chunk's inputs in the same order, so they go from memory to the tensor cores without changing
lanes.
"""

import triton
import triton.language as tl

from snugllm.backends.torch.kernels.launching import fence
from snugllm.backends.torch.kernels.pairs import half
from snugllm.backends.torch.kernels.unpacking import (
    expand_for_tile,
    fetch,
    hide_origin,
    join_all,
    read_table,
    read_words,
    unit_of,
)


@triton.jit
def multiply(
    x,
    matrix,
    above,
    first,
    num_outputs,
    num_rows,
    FORM: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    TILING: tl.constexpr,
    EARLY: tl.constexpr,
):
    """`[outputs, 8]`, from output `first` on. Those past the end repeat the last."""
    WARPS: tl.constexpr = TILING.num_warps
    OUTPUTS: tl.constexpr = TILING.outputs
    DEPTH: tl.constexpr = TILING.depth
    TYPE: tl.constexpr = x.dtype.element_ty
    CHUNKS: tl.constexpr = NUM_INPUTS // 32
    STEP: tl.constexpr = 4 * WARPS
    PASSES: tl.constexpr = (CHUNKS + STEP - 1) // STEP
    own, chunks = _deal(OUTPUTS, WARPS)
    own = above + tl.minimum(first + own, num_outputs - 1)
    rows, x_chunks = _deal(8, WARPS)
    pairs = x.to(tl.pointer_type(tl.int32)) + tl.minimum(rows, num_rows - 1) * (NUM_INPUTS // 2)
    fetched = ()  # type: tuple[tl.tensor, ...]
    for later in tl.static_range(DEPTH):
        one = fetch(matrix, own, _within(later * STEP + chunks, CHUNKS, True), FORM, NUM_INPUTS)
        fetched = fetched + (one,)  # noqa: RUF005
    table = read_table(matrix, OUTPUTS * STEP)
    fence(EARLY)
    # `x` is read a pass ahead too. That was timed as quicker than reading it when it is needed.
    following = read_words(pairs + _within(x_chunks, CHUNKS, True) * 16, 16)
    total = tl.zeros((WARPS, OUTPUTS, 8), tl.float32)
    LOOPED: tl.constexpr = (PASSES - 1) // DEPTH * DEPTH
    for base in tl.range(0, LOOPED * STEP, DEPTH * STEP, num_stages=1):
        refetched = ()  # type: tuple[tl.tensor, ...]
        for later in tl.static_range(DEPTH):
            now, inputs = base + later * STEP, following
            wanted = _within(now + STEP + x_chunks, CHUNKS, CHUNKS % STEP)
            following = read_words(pairs + wanted * 16, 16)
            ahead = _within(now + DEPTH * STEP + chunks, CHUNKS, CHUNKS % (DEPTH * STEP))
            refetched = refetched + (fetch(matrix, own, ahead, FORM, NUM_INPUTS),)  # noqa: RUF005
            fence(EARLY)
            total = _add(total, fetched[later], table, _paired(inputs, TYPE), FORM)
        fetched = refetched
    for later in tl.static_range(PASSES - LOOPED):
        last = (LOOPED + later) * STEP + x_chunks
        if later > 0:
            following = read_words(pairs + _within(last, CHUNKS, CHUNKS % STEP) * 16, 16)
        paired = _paired(following, TYPE)
        if CHUNKS % STEP:
            paired = tl.where(last[:, None] < CHUNKS, paired, 0.0)
        total = _add(total, fetched[later], table, paired, FORM)
    return tl.sum(total, 0) * unit_of(TYPE)


@triton.jit
def _deal(COUNT: tl.constexpr, WARPS: tl.constexpr):
    """Each lane's row, of `COUNT`, and its chunk in the first pass."""
    lanes = tl.arange(0, COUNT * 4 * WARPS)
    return lanes // (32 * WARPS) * 8 + lanes // 4 % 8, lanes // 32 % WARPS * 4 + lanes % 4


@triton.jit
def _within(chunks, CHUNKS: tl.constexpr, MAY_PASS: tl.constexpr):
    if MAY_PASS:
        chunks = tl.minimum(chunks, CHUNKS - 1)
    return chunks


@triton.jit
def _paired(words, TYPE: tl.constexpr):
    """`[lanes, 32]`, in the order of `expand_for_tile`."""
    columns = ()  # type: tuple[tl.tensor, ...]
    for at in tl.static_range(32):
        columns = columns + (half(words[at // 4 + at % 2 * 8], at // 2 % 2, TYPE),)  # noqa: RUF005
    return join_all(columns)


@triton.jit
def _add(total, fetched, table, x, FORM: tl.constexpr):
    WARPS: tl.constexpr = total.shape[0]
    weights = _operand(expand_for_tile(fetched, table, x.dtype, FORM, 8), WARPS)
    return tl.dot(weights, tl.permute(_operand(hide_origin(x), WARPS), (0, 2, 1)), total)


@triton.jit
def _operand(values, WARPS: tl.constexpr):
    """`[warps, rows, 128]`. After `hide_origin`, this moves nothing."""
    COUNT: tl.constexpr = values.shape[0] // (4 * WARPS)
    values = tl.reshape(values, (COUNT // 8, WARPS, 8, 4, 16, 2))
    return tl.reshape(tl.permute(values, (1, 0, 2, 4, 3, 5)), (WARPS, COUNT, 128))
