"""Routing, and the grouping of rows by expert. No shape depends on what was chosen.

Choice `row * top_k + i` is the `i`th of that row.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from snugllm.backends.torch.storage.matrix import quantized_matmul
from snugllm.backends.torch.storage.weights import Bank
from snugllm.graph.experts import Clamp, Route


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


def clamped_gate(gate_and_up: Tensor, clamp: Clamp) -> Tensor:
    gates, ups = gate_and_up.chunk(2, 1)
    gates.clamp_(max=clamp.limit)
    ups.clamp_(-clamp.limit, clamp.limit).add_(1)
    return (gates * clamp.slope).sigmoid_().mul_(gates).mul_(ups)


class Groups:
    """A step's choices in order of their experts, which are counted from this rank's first."""

    def __init__(self, experts: Tensor, num_held: int) -> None:
        ordered, self.choices = experts.flatten().sort(stable=True)
        edges = torch.arange(num_held + 1, dtype=experts.dtype, device=experts.device)
        self.starts = torch.searchsorted(ordered, edges)
        """Where each held expert's run of `choices` starts, and where the last ends."""
        self.is_crowded = len(ordered) > 16 * num_held
        self.tile_rows = 64 if self.is_crowded else 16

    @cached_property
    def tiles(self) -> tuple[Tensor, Tensor]:
        """Each tile's expert and first place in `choices`. Spare ones name an expert too many."""
        count, num_held, rows = len(self.choices), len(self.starts) - 1, self.tile_rows
        ends = self.starts.diff().add_(rows - 1).floor_divide_(rows).cumsum(0)
        tiles = torch.arange(min(count, count // rows + num_held), device=ends.device)
        experts = torch.searchsorted(ends, tiles, right=True)
        within = tiles - functional.pad(ends, (1, 0)).index_select(0, experts)
        return experts, self.starts.index_select(0, experts) + within * rows


def grouped_matmul(x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
    """Writes the rows of `out` whose choices are of the bank's experts.

    `x` has a row for each choice, or one for each token. This form reads the routing on the host,
    so it is for the CPU.
    """
    starts, num_outputs = groups.starts.tolist(), out.shape[1]
    for expert, slot in enumerate(bank.slots.tolist()):
        if slot < 0 or starts[expert] == starts[expert + 1]:
            continue
        choices = groups.choices[starts[expert] : starts[expert + 1]]
        rows = x.index_select(0, choices // (len(out) // len(x)))
        matrix = bank.matrix.rows(slot * num_outputs, (slot + 1) * num_outputs)
        if matrix.order is not None:
            rows = rows.index_select(1, matrix.order[slot])
        if matrix.form.quantized:
            result = quantized_matmul(rows, replace(matrix, order=None))
        else:
            result = functional.linear(rows, matrix.values)
        out.index_copy_(0, choices, result if bank.bias is None else result.add_(bank.bias[slot]))
