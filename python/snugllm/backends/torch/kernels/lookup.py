# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Reads tokens' rows from a table of any format."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.kernels.launching import launch, take_turn
from snugllm.backends.torch.kernels.unpacking import UNIT, expand, fetch, join_all, read_table
from snugllm.backends.torch.storage.matrix import Matrix

_LANES = 32


def embed(ids: Tensor, table: Matrix, first_id: int, scale: float, dtype: torch.dtype) -> Tensor:
    """Has the signature of `products.embed`."""
    width = table.num_inputs
    out = ids.new_empty((len(ids), width), dtype=dtype)
    launch(
        _embed, (len(ids), launching.count_tiles(width, 32 * _LANES)), out, ids, table.parts,
        table.order, first_id, len(table.values), float(scale), table.form, width, _LANES,
        num_warps=1,
    )  # fmt: skip
    return out


@triton.jit
def _embed(
    out,
    ids,
    matrix,
    order,
    first_id,
    num_ids,
    scale,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    row, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    token = tl.load(ids + row) - first_id
    held = tl.minimum(tl.maximum(token, 0), num_ids - 1).to(tl.int64)
    columns = chunks[:, None] * 32 + tl.arange(0, 32)[None, :]
    real = columns < WIDTH
    if FORM.quantized:
        fetched = fetch(matrix, held, tl.minimum(chunks, (WIDTH - 1) // 32), FORM, WIDTH)
        values = join_all(expand(fetched, read_table(matrix, LANES), FORM)) * UNIT
    else:
        values = tl.load(matrix.elements + held * WIDTH + columns, mask=real).to(tl.float32)
    if order is not None:
        columns = tl.load(order + columns, mask=real)
    values = tl.where(held == token, values * scale, 0.0)
    tl.store(out + row * WIDTH + columns, values.to(out.dtype.element_ty), mask=real)
