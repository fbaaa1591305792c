"""A weight matrix as the torch backend holds it, and its products in plain torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from snugllm.backends.torch.footprint import PLAIN_WEIGHTS
from snugllm.graph.weights import WeightFormat


@dataclass(frozen=True)
class Matrix:
    """Row-major, with a row for each output."""

    form: WeightFormat
    num_inputs: int
    values: Tensor
    """Floats, or uint8 codes. An int4 byte holds an even column low and the next one high."""
    scales: Tensor | None = None
    zeros: Tensor | None = None
    """uint8: whole numbers for int8, sixteenths for int4."""
    order: Tensor | None = None
    """Stored column `j` multiplies input `order[j]`."""

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Matrix:
        """Slices, gathers or moves every tensor that has a row for each output."""
        return replace(
            self,
            values=change(self.values),
            scales=None if self.scales is None else change(self.scales),
            zeros=None if self.zeros is None else change(self.zeros),
        )

    def rows(self, start: int, stop: int) -> Matrix:
        return self.map_rows(lambda part: part[start:stop])

    def look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        rows = self.map_rows(lambda part: part.index_select(0, ids)).expand(dtype)
        if self.order is None:
            return rows
        return torch.empty_like(rows).index_copy_(1, self.order.long(), rows)

    def expand(self, dtype: torch.dtype) -> Tensor:
        """The weights as floats, in their stored order. Meant for a few rows at a time."""
        if self.scales is None:
            return self.values
        kind, coding, codes = self.form.kind, self.form.coding, self.values
        if coding.bits == 4:
            codes = torch.stack((codes & 15, codes >> 4), 2).flatten(1)[:, : self.num_inputs]
        weights = (codes.view(torch.float8_e4m3fn) if kind == "fp8" else codes).float()
        if self.zeros is not None:
            weights.sub_(self._by_column(self.zeros), alpha=1 / coding.zero_steps)
        elif coding.middle_code:
            weights.sub_(coding.middle_code)
        return weights.mul_(self._by_column(self.scales)).to(dtype)

    def _by_column(self, by_group: Tensor) -> Tensor:
        if not self.form.group_size:
            return by_group
        spread = by_group.unsqueeze(2).expand(-1, -1, self.form.group_size)
        return spread.flatten(1)[:, : self.num_inputs]


def quantized_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """Expands a bounded slice of the matrix at a time."""
    num_outputs = len(matrix.values)
    out = x.new_empty((len(x), num_outputs))
    step = max(1, PLAIN_WEIGHTS // matrix.num_inputs)
    for start in range(0, num_outputs, step):
        weights = matrix.rows(start, start + step).expand(x.dtype)
        out[:, start : start + step] = functional.linear(x, weights)
    return out
