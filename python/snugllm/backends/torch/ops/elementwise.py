"""The element-wise ops, as pure functions that torch.compile can fuse into one kernel each."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from snugllm.graph.ops import Activation

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A function is compiled for each width and option that it meets, at one row and at several.
_MOST_VARIANTS = 256


def norm(x: Tensor, centred: bool, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    runs = torch.unflatten(x.float(), 1, (-1, weight.shape[0]))
    if centred:
        runs = functional.layer_norm(runs, weight.shape, weight, None, eps)
    else:
        runs = functional.rms_norm(runs, weight.shape, weight, eps)
    return (runs if bias is None else runs + bias).flatten(1).to(x.dtype)


def unit_norm(x: Tensor, width: int, eps: float) -> Tensor:
    runs = torch.unflatten(x.float(), 1, (-1, width))
    return functional.rms_norm(runs, [width], None, eps).flatten(1).to(x.dtype)


def add(residual: Tensor, x: Tensor, scale: float, weight: Tensor | None) -> Tensor:
    if weight is None:
        return torch.add(residual, x, alpha=scale)
    return torch.add(residual, x * weight, alpha=scale).to(x.dtype)


def add_norm(
    residual: Tensor,
    x: Tensor,
    scale: float,
    centred: bool,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    total = add(residual, x, scale, None)
    return total, norm(total, centred, weight, bias, eps)


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return functional.silu(x)
    if activation == "sigmoid":
        return torch.sigmoid(x)
    if activation == "tanh":
        return torch.tanh(x)
    if activation == "relu2":
        return functional.relu(x).square()
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def gate(gate_and_up: Tensor, activation: Activation) -> Tensor:
    gates, ups = gate_and_up.chunk(2, 1)
    return activate(gates, activation) * ups


def multiply(x: Tensor, factor: Tensor, activation: Activation | None) -> Tensor:
    return x * (activate(factor, activation) if activation else factor)


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """Takes and returns `[rows, heads, table width]`."""
    cosines, sines = table.unsqueeze(1).chunk(2, 2)
    low, high = heads.chunk(2, 2)
    halves = (low * cosines - high * sines, high * cosines + low * sines)
    return torch.cat([half.to(heads.dtype) for half in halves], 2)


class Elementwise:
    """The functions above, compiled or not. Call them within `running`."""

    def __init__(self, compiled: bool) -> None:
        self._compiled = compiled
        self.norm = self._prepare(norm)
        self.unit_norm = self._prepare(unit_norm)
        self.add = self._prepare(add)
        self.add_norm = self._prepare(add_norm)
        self.activate = self._prepare(activate)
        self.gate = self._prepare(gate)
        self.multiply = self._prepare(multiply)
        self.rotate = self._prepare(rotate)

    def running(self) -> AbstractContextManager[object]:
        if not self._compiled:
            return nullcontext()
        return cast(
            AbstractContextManager[object],
            torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS),
        )

    def _prepare(self, function: _Function) -> _Function:
        if not self._compiled:
            return function
        # Only the row count is symbolic: a norm over a known width is a much better kernel.
        # Compiling on this thread spares a pool of worker processes, each with torch loaded.
        compiled = torch.compile(function, dynamic=False, options={"compile_threads": 1})

        def call(*arguments: object) -> object:
            for argument in arguments:
                if isinstance(argument, Tensor) and argument.dim() > 1:
                    torch._dynamo.maybe_mark_dynamic(argument, 0)
            return compiled(*arguments)

        return cast(_Function, call)
