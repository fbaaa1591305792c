"""Streams a model's weights onto a device, and arranges them for the ops that use them."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from snugllm.arrays import Array
from snugllm.backends.torch import layout
from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.storage.matrix import Matrix
from snugllm.graph.experts import Experts
from snugllm.graph.extents import Group, group_matrices
from snugllm.graph.model import Model
from snugllm.graph.ops import Projection
from snugllm.graph.weights import FloatType, WeightReader, WeightSpec


@dataclass(frozen=True)
class Product:
    """One matrix product of a linear op. There are several only where formats differ."""

    matrix: Matrix
    bias: Tensor | None
    offloaded: bool


@dataclass(frozen=True)
class Bank(Product):
    """One product's matrices, of those of a layer's experts that share a format, one below another.

    The bias and the matrix's order have a row for each.
    """

    slots: Tensor
    """For each of this rank's experts, its place here, or -1."""


class Weights:
    def __init__(
        self,
        model: Model,
        reader: WeightReader,
        device: Device,
        dtype: FloatType,
        offload_bytes: int,
    ) -> None:
        self._device = device
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._places: dict[str, tuple[Product, int]] = {}
        self._tables: dict[tuple[int, ...], Tensor] = {}
        self.vectors: dict[str, Tensor] = {}
        self.products: dict[int, list[Product]] = {}
        """By the `id` of an op."""
        self.banks: dict[int, list[list[Bank]]] = {}
        """By the `id` of an `Experts`: those of each of `layout.expert_products`."""
        self.num_bytes = 0
        """On the device."""
        stacks = layout.stacks(model, reader.formats, dtype, offload_bytes)
        # One block, because torch's allocator would round each matrix up by as much as 2 MiB.
        resident = (size for each in stacks if not each.offloaded for size in each.part_bytes)
        self._unused = device.empty((sum(map(_aligned, resident)),), torch.uint8)
        for stack in stacks:
            self._place(stack, reader)
        # In a packed file's order, so that no piece of it is read twice.
        groups, fill = group_matrices(model, reader.formats), partial(self._fill, reader)
        if reader.stored and device.num_starters > 1:
            with ThreadPoolExecutor(device.num_starters, "snugllm-load") as pool:
                list(pool.map(fill, groups))
        else:
            list(map(fill, groups))
        for op in (op for program in model.programs for op in program.ops):
            if isinstance(op, Experts):
                self.banks[id(op)] = [
                    self._banks(it, reader) for it in layout.expert_products(op, reader.formats)
                ]
                continue
            projections = op.operands(Projection)
            self.products[id(op)] = self._products(projections, reader)
            fused = [each.bias for each in projections]
            for spec in op.operands(WeightSpec):
                if spec.role == "vector" and spec not in fused and spec.name not in self.vectors:
                    self.vectors[spec.name] = self._keep(reader.vector(spec), torch.float32)

    def optional(self, vector: WeightSpec | None) -> Tensor | None:
        return self.vectors[vector.name] if vector else None

    def table(self, spec: WeightSpec) -> Matrix:
        whole, start = self._places[spec.name]
        return whole.matrix.rows(start, start + spec.shape[0])

    def _keep(self, array: Array, dtype: torch.dtype) -> Tensor:
        self.num_bytes += array.size * dtype.itemsize
        return _tensor(array).to(self._device.where, dtype, copy=True)

    def _cut(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        taken, self._unused = self._unused.tensor_split([_aligned(size)])
        return taken.narrow(0, 0, size).view(dtype).view(shape)

    def _table(self, levels: tuple[int, ...]) -> Tensor:
        if levels not in self._tables:
            self._tables[levels] = torch.tensor(levels, device=self._device.where).float()
        return self._tables[levels]

    def _place(self, stack: layout.Stack, reader: WeightReader) -> None:
        num_outputs, num_inputs = stack.shape
        allocate = self._device.offloaded if stack.offloaded else self._cut
        parts = {
            name: allocate((num_outputs, width), getattr(torch, kind))
            for name, (width, kind) in stack.form.row_layout(num_inputs).items()
        }
        self.num_bytes += 0 if stack.offloaded else stack.num_bytes
        order = None
        if stack.form.reordered:
            orders = np.array([reader.column_order(spec) for spec in stack.specs])
            order = self._keep(orders if stack.specs[0].bank else orders[0], torch.int32)
        table = self._table(stack.form.table) if stack.form.table else None
        matrix = Matrix(stack.form, num_inputs, table=table, order=order, **parts)
        whole = Product(matrix, None, stack.offloaded)
        start = 0
        for spec in stack.specs:
            self._places[spec.name] = (whole, start)
            start += spec.shape[0]

    def _fill(self, reader: WeightReader, group: Group) -> None:
        with self._device.active():
            for spec in group.specs:
                whole, start = self._places[spec.name]
                for parts in reader.rows(spec):
                    for name, rows in parts.items():
                        # A blocking copy, because the reader may reuse the arrays.
                        getattr(whole.matrix, name).narrow(0, start, len(rows)).copy_(_tensor(rows))
                    start += len(parts["values"])

    def _banks(self, parts: Sequence[Sequence[Projection]], reader: WeightReader) -> list[Bank]:
        members: dict[int, list[int]] = {}
        for expert, part in enumerate(parts):
            members.setdefault(id(self._places[part[0].weight.name][0]), []).append(expert)
        banks = []
        for experts in members.values():
            whole, _ = self._places[parts[experts[0]][0].weight.name]
            slots = np.full(len(parts), -1, np.int32)
            slots[experts] = range(len(experts))
            bias = None
            if biases := [np.array(reader.vector(b)) for i in experts for _, b in parts[i] if b]:
                bias = self._keep(np.concatenate(biases).reshape(len(experts), -1), self._dtype)
            banks.append(Bank(whole.matrix, bias, whole.offloaded, self._keep(slots, torch.int32)))
        return banks

    def _products(self, projections: Sequence[Projection], reader: WeightReader) -> list[Product]:
        """Joins the weights that lie next to each other in one stack."""
        runs: list[list[Projection]] = []
        end: tuple[int, int] | None = None
        for each in projections:
            whole, start = self._places[each.weight.name]
            if end != (id(whole), start):
                runs.append([])
            runs[-1].append(each)
            end = (id(whole), start + each.weight.shape[0])
        products = []
        for run in runs:
            whole, start = self._places[run[0].weight.name]
            matrix = whole.matrix.rows(start, start + sum(each.weight.shape[0] for each in run))
            bias = None
            if any(each.bias for each in run):
                pieces = [np.array(reader.vector(b)) if b else np.zeros(w.shape[0]) for w, b in run]
                bias = self._keep(np.concatenate(pieces), self._dtype)
            products.append(Product(matrix, bias, whole.offloaded))
        return products


def _aligned(num_bytes: int) -> int:
    """To a line of the GPU's cache."""
    return num_bytes + -num_bytes % 128


def _tensor(array: Array) -> Tensor:
    """Shares the array's memory where torch can. uint16 stands for bfloat16."""
    array = np.require(array, requirements=["C", "W", "A"])
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
