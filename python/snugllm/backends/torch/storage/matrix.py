"""A weight matrix as the torch backend holds it, and its products in plain torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snugllm.backends.torch.footprint import PLAIN_WEIGHTS
from snugllm.graph.weights import WeightFormat


class Parts(NamedTuple):
    """A `Matrix`, as a kernel takes it. Triton's tuples have `values` of their own."""

    elements: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    offsets: Tensor | None
    multipliers: Tensor | None
    table: Tensor | None


@dataclass(frozen=True)
class Matrix:
    """Row-major, with a row for each output."""

    form: WeightFormat
    num_inputs: int
    values: Tensor
    """Floats, or codes. This and the next four are as `Slab.packed` gives them."""
    scales: Tensor | None = None
    zeros: Tensor | None = None
    offsets: Tensor | None = None
    multipliers: Tensor | None = None
    table: Tensor | None = None
    order: Tensor | None = None
    """Stored column `j` multiplies input `order[j]`."""

    @cached_property
    def parts(self) -> Parts:
        return Parts(self.values, *(getattr(self, name) for name in Parts._fields[1:]))

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Matrix:
        """Slices, gathers or moves every tensor that has a row for each output."""
        names = self.form.row_layout(self.num_inputs)
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in names}
        return replace(self, **changed)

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
        form, coding = self.form, self.form.coding
        codes = _unpack(self.values, coding.bits)[:, : self.num_inputs]
        if self.table is not None:
            weights = self.table[codes.int()]
        else:
            weights = (codes.view(torch.float8_e4m3fn) if form.kind == "fp8" else codes).float()
        if self.zeros is not None:
            weights.sub_(self._spread(self.zeros, form.group_size), alpha=1 / coding.zero_steps)
        elif coding.middle_code and self.offsets is None:
            weights.sub_(coding.middle_code)
        scales = self.scales
        if form.scale_type == "exponent":
            scales = torch.exp2(scales.float() - 128)
        weights.mul_(self._by_column(scales, 0))
        if self.offsets is not None:
            weights.add_(self._by_column(self.offsets, 1))
        return weights.to(dtype)

    def _by_column(self, by_group: Tensor, field: int) -> Tensor:
        """Scales, or with `field` 1 offsets, times their multipliers."""
        form, times = self.form, self.multipliers
        if times is None:
            return self._spread(by_group, form.group_size)
        if form.has_offsets:
            times = _unpack(times, form.subgroup_size // 4)[:, field::2]
        else:
            times = times.view(torch.int8)
        products = times.reshape(*by_group.shape, -1) * by_group.float().unsqueeze(2)
        return self._spread(products.flatten(1), form.subgroup_size)

    def _spread(self, by_run: Tensor, size: int) -> Tensor:
        if not size:
            return by_run
        return by_run.unsqueeze(2).expand(-1, -1, size).flatten(1)[:, : self.num_inputs]


def _unpack(packed: Tensor, bits: int) -> Tensor:
    """A uint8 for each code. A row may end in a few more than it holds."""
    if bits == 8:
        return packed
    num_bytes = bits // math.gcd(bits, 8)
    if missing := -packed.shape[1] % num_bytes:
        packed = functional.pad(packed, (0, missing))
    units, codes = packed.reshape(len(packed), -1, num_bytes), []
    for start in range(0, 8 * num_bytes, bits):
        code = units[:, :, start // 8] >> start % 8
        if start % 8 + bits > 8:
            code = code | units[:, :, start // 8 + 1] << 8 - start % 8
        codes.append(code & (1 << bits) - 1)
    return torch.stack(codes, 2).flatten(1)


def quantized_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """Expands a bounded slice of the matrix at a time."""
    num_outputs = len(matrix.values)
    out = x.new_empty((len(x), num_outputs))
    step = max(1, PLAIN_WEIGHTS // matrix.num_inputs)
    for start in range(0, num_outputs, step):
        weights = matrix.rows(start, start + step).expand(x.dtype)
        out[:, start : start + step] = functional.linear(x, weights)
    return out


def product(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    """`x` has its columns in the stored order."""
    if not matrix.form.quantized:
        return functional.linear(x, matrix.values, bias)
    out = quantized_matmul(x, matrix)
    return out if bias is None else out.add_(bias)
