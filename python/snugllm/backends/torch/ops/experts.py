"""Routing, and the grouping of rows by expert. No shape depends on what was chosen.

Choice `row * top_k + i` is the `i`th of that row.
"""

from functools import cached_property

import torch
from torch import Tensor

from snugllm.backends.torch.storage.matrix import product
from snugllm.backends.torch.storage.weights import Bank
from snugllm.graph.experts import Route


def route(op: Route, logits: Tensor, bias: Tensor | None, expert_scales: Tensor | None) -> Tensor:
    logits = logits.float()
    scores = logits.softmax(1) if op.scoring == "softmax" else logits.sigmoid()
    experts = (logits if bias is None else scores + bias).topk(op.top_k).indices
    weights = scores.gather(1, experts)
    if op.renormalise:
        weights /= weights.sum(1, keepdim=True) + op.eps
    if op.scale != 1:
        weights *= op.scale
    if expert_scales is not None:
        weights *= expert_scales.take(experts)
    return torch.cat((weights, experts.float()), 1)


def mix(outs: Tensor, weights: Tensor) -> Tensor:
    """From `[rows, top_k, width]` and `[rows, top_k]`."""
    return weights.to(outs.dtype).unsqueeze(1).bmm(outs).squeeze(1)


class Groups:
    """A step's choices by expert. They are sorted only for a kernel that asks."""

    def __init__(self, chosen: Tensor, first: int, num_held: int) -> None:
        """`chosen` is `[rows, top_k]`. This rank holds `num_held` experts, from `first` on."""
        self.chosen, self.first, self.num_held = chosen, first, num_held
        self.is_crowded = chosen.numel() > 16 * num_held

    @cached_property
    def runs(self) -> tuple[Tensor, Tensor]:
        """The choices in order; where each held expert's run of them starts, and the last ends."""
        ordered, choices = self.chosen.int().flatten().sort(stable=True)
        last = self.first + self.num_held
        edges = torch.arange(self.first, last + 1, dtype=ordered.dtype, device=ordered.device)
        return choices, torch.searchsorted(ordered, edges)


def grouped_matmul(x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
    """Writes the rows of `out` whose choices are of the bank's experts.

    `x` has a row for each choice, or one for each token. This form reads the routing on the host,
    so it is for the CPU.
    """
    ordered, starts, num_outputs = groups.runs[0], groups.runs[1].tolist(), out.shape[1]
    for expert, slot in enumerate(bank.slots.tolist()):
        if slot < 0 or starts[expert] == starts[expert + 1]:
            continue
        choices = ordered[starts[expert] : starts[expert + 1]]
        rows = x.index_select(0, choices // (len(out) // len(x)))
        matrix = bank.matrix.rows(slot * num_outputs, (slot + 1) * num_outputs)
        if matrix.order is not None:
            rows = rows.index_select(1, matrix.order[slot])
        bias = None if bank.bias is None else bank.bias[slot]
        out.index_copy_(0, choices, product(rows, matrix, bias))
