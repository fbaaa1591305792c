# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Norms, with the residual's add. The signatures are `ops/elementwise.py`'s."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.kernels.launching import admit_next, await_previous, launch

# A program takes several narrow runs, up to this many values.
_MOST_VALUES = 1024


def norm(x: Tensor, centred: bool, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return _launch(x, weight.shape[0], eps, centred, weight, bias)


def unit_norm(x: Tensor, width: int, eps: float) -> Tensor:
    return _launch(x, width, eps)


def add_norm(
    residual: Tensor,
    x: Tensor,
    scale: float,
    centred: bool,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    added = (total, residual, residual.stride(0), float(scale))
    return total, _launch(x, weight.shape[0], eps, centred, weight, bias, added)


def _launch(
    x: Tensor,
    width: int,
    eps: float,
    centred: bool = False,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    added: tuple[Tensor, Tensor, int, float] | None = None,
) -> Tensor:
    out, num_runs, padded = x.new_empty(x.shape), x.shape[1] // width, launching.padded(width)
    runs = min(launching.padded(num_runs), max(1, _MOST_VALUES // padded))
    launch(
        _norm, (x.shape[0], launching.count_tiles(num_runs, runs)),
        out, x, weight, bias, added, x.stride(0), float(eps), centred, num_runs, width, runs,
        padded, num_warps=min(16, max(1, runs * padded // 256)),
    )  # fmt: skip
    return out


@triton.jit
def _norm(
    out,
    x,
    weight,
    bias,
    added,
    x_stride,
    eps,
    CENTRED: tl.constexpr,
    NUM_RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
):
    admit_next(EARLY)
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    runs = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]
    columns, real = runs * WIDTH + within, (runs < NUM_RUNS) & (within < WIDTH)
    targets = row * NUM_RUNS * WIDTH + columns
    gains = 1.0
    if weight is not None:
        gains = tl.load(weight + within, mask=within < WIDTH)
    await_previous(EARLY)
    values = tl.load(x + row * x_stride + columns, mask=real, other=0.0)
    if added is not None:
        total, residual, residual_stride, scale = added
        before = tl.load(residual + row * residual_stride + columns, mask=real, other=0.0)
        values = (before.to(tl.float32) + values.to(tl.float32) * scale).to(values.dtype)
        tl.store(total + targets, values, mask=real)
    values = values.to(tl.float32)
    if CENTRED:
        values = tl.where(real, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps) * gains
    if bias is not None:
        values += tl.load(bias + within, mask=within < WIDTH)
    tl.store(out + targets, values.to(out.dtype.element_ty), mask=real)
