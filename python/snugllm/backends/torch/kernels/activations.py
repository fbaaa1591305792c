# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Activations, alone or as gates. The signatures are `ops/elementwise.py`'s."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.kernels.launching import launch, take_turn
from snugllm.graph.experts import Clamp
from snugllm.graph.ops import Activation

_COLUMNS = 1024


def activate(x: Tensor, activation: Activation) -> Tensor:
    return _launch(x, None, activation)


def gate(gate_and_up: Tensor, activation: Activation, clamp: Clamp | None = None) -> Tensor:
    gates, ups = gate_and_up.chunk(2, 1)
    return _launch(gates, ups, activation, clamp)


def multiply(x: Tensor, factor: Tensor, activation: Activation | None) -> Tensor:
    return _launch(factor, x, activation)


def _launch(
    gates: Tensor, ups: Tensor | None, activation: Activation | None, clamp: Clamp | None = None
) -> Tensor:
    widest = gates if ups is None else ups
    out, (num_rows, width) = widest.new_empty(widest.shape), widest.shape
    limits = (float(clamp.limit), float(clamp.slope)) if clamp else None
    launch(
        _gate, (num_rows, launching.count_tiles(width, _COLUMNS)),
        out, gates, ups, limits, gates.stride(0), widest.stride(0), activation,
        int(gates.shape[1] > 1), width, _COLUMNS,
    )  # fmt: skip
    return out


@triton.jit
def _gate(
    out,
    gates,
    ups,
    limits,
    gate_stride,
    up_stride,
    ACTIVATION: tl.constexpr,
    GATE_STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):
    take_turn(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < WIDTH
    gate = tl.load(gates + row * gate_stride + columns * GATE_STEP, mask=real).to(tl.float32)
    up = 1.0
    if ups is not None:
        up = tl.load(ups + row * up_stride + columns, mask=real).to(tl.float32)
    if limits is None:
        result = activated(gate, ACTIVATION) * up
    else:
        limit, slope = limits
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
        result = gate * tl.sigmoid(gate * slope) * (up + 1)
    tl.store(out + row * WIDTH + columns, result.to(out.dtype.element_ty), mask=real)


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        tl.static_assert(ACTIVATION is None)
    return x
