"""The element-wise ops in plain torch, as functions that torch.compile can fuse."""

import torch
from torch import Tensor
from torch.nn import functional

from snugllm.graph.experts import Clamp
from snugllm.graph.ops import Activation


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


def gate(gate_and_up: Tensor, activation: Activation, clamp: Clamp | None = None) -> Tensor:
    gates, ups = gate_and_up.chunk(2, 1)
    if clamp is None:
        return activate(gates, activation) * ups
    gates = gates.clamp(max=clamp.limit)
    gates = (gates * clamp.slope).sigmoid_().mul_(gates)
    return gates.mul_(ups.clamp(-clamp.limit, clamp.limit).add_(1))


def multiply(x: Tensor, factor: Tensor, activation: Activation | None) -> Tensor:
    return x * (activate(factor, activation) if activation else factor)


def rope(heads: Tensor, table: Tensor) -> None:
    """Rotates `[rows, heads, table width]` in place."""
    cosines, sines = table.unsqueeze(1).chunk(2, 2)
    low, high = heads.chunk(2, 2)
    halves = (low * cosines - high * sines, high * cosines + low * sines)
    heads.copy_(torch.cat([half.to(heads.dtype) for half in halves], 2))
