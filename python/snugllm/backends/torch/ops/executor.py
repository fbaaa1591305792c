"""Runs a program op by op. It only queues work: on CUDA nothing here waits for the device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from snugllm.arrays import Array
from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.ops import attention, collectives
from snugllm.backends.torch.ops.experts import Groups
from snugllm.backends.torch.ops.fusion import PrepareHeads, fused
from snugllm.backends.torch.ops.routines import Routines
from snugllm.backends.torch.step.paging import Paging
from snugllm.backends.torch.step.recurrence import Recurrence
from snugllm.backends.torch.storage.adapters import Adapters
from snugllm.backends.torch.storage.kv_cache import KVCache
from snugllm.backends.torch.storage.states import StateSlots
from snugllm.backends.torch.storage.weights import Bank, Product, Weights
from snugllm.config.compilation import CompilationMode
from snugllm.graph import ops
from snugllm.graph.adapters import LowRank
from snugllm.graph.experts import Experts, Route
from snugllm.graph.placement import lifetimes
from snugllm.graph.program import Program
from snugllm.graph.recurrent import CausalConv, GatedDelta
from snugllm.graph.values import Buffer, Indices, Value

_Product = TypeVar("_Product", bound=Product)


class _Run:
    """The state of one run of a program."""

    def __init__(self, inputs: Mapping[str, Tensor], host_inputs: Mapping[str, Array]) -> None:
        self.inputs = inputs
        self.host_inputs = host_inputs
        self.buffers: dict[Buffer, Tensor] = {}

    def __getitem__(self, operand: Value | Indices) -> Tensor:
        if isinstance(operand, Indices):
            return self.inputs[operand.name]
        whole = self.buffers[operand.buffer]
        if operand.width == operand.buffer.width:
            return whole
        return whole.narrow(1, operand.start, operand.width)


class Executor:
    """An op runs as the method of its name, which returns the result unless it works in place."""

    def __init__(
        self,
        programs: Sequence[Program],
        weights: Weights,
        caches: Sequence[KVCache],
        states: StateSlots,
        device: Device,
        dtype: torch.dtype,
        mode: CompilationMode,
    ) -> None:
        self.adapters: Adapters | None = None
        self._weights = weights
        self._caches = caches
        self._states = states
        self._device = device
        self._dtype = dtype
        self._do = Routines(device.runs_triton, mode)
        self._schedules = {
            it: list(_schedule(fused(it) if self._do.fuses else it)) for it in programs
        }
        taps = {op.taps for it in programs for op in it.ops if isinstance(op, CausalConv)}
        self._delays = {each: torch.eye(1, each).to(device.where) for each in taps}
        """The weights of a filter that has none."""
        self._unrounded = {x.buffer for each in programs for op in each.ops for x in op.unrounded()}

    def run(
        self,
        program: Program,
        inputs: Mapping[str, Tensor],
        host_inputs: Mapping[str, Array] | None = None,
    ) -> Tensor | None:
        """Paged attention needs `Paging`'s arrays in `inputs`; an encoder's needs `host_inputs`."""
        run = _Run(inputs, host_inputs or {})
        for name, value in program.float_inputs.items():
            x = inputs[name].view(len(inputs[name]), value.width)
            run.buffers[value.buffer] = x if value.buffer in self._unrounded else x.to(self._dtype)
        # Kernels and collectives need at least one row, so an op with none is skipped: all those
        # after the last attention of a chunk that samples nothing, for one.
        empty = {each.rows.name for name, each in program.inputs.items() if not len(inputs[name])}
        with self._do.running():
            for op, row_counts, last_used in self._schedules[program]:
                if not empty.isdisjoint(row_counts):
                    for new in {value.buffer for value in op.values()} - run.buffers.keys():
                        run.buffers[new] = self._device.empty((0, new.width), self._dtype)
                elif (out := getattr(self, op.name)(op, run)) is not None:
                    run.buffers[op.out.buffer] = out
                    del out
                for buffer in last_used:
                    del run.buffers[buffer]
        return run[program.output] if program.output else None

    def embed(self, op: ops.Embed, run: _Run) -> Tensor:
        table = self._weights.table(op.matrix)
        return self._do.embed(run[op.ids], table, op.first_id, op.scale, self._dtype)

    def linear(self, op: ops.Linear, run: _Run) -> Tensor:
        out = self._project(op, run[op.x])
        out = out if op.scale == 1 else out.mul_(op.scale)
        return self._do.activate(out, op.activation) if op.activation else out

    def gated_linear(self, op: ops.GatedLinear, run: _Run) -> Tensor:
        return self._do.gate(self._project(op, run[op.x]), op.activation)

    def route(self, op: Route, run: _Run) -> Tensor:
        vectors = map(self._weights.optional, (op.bias, op.expert_scales))
        return self._do.route(op, run[op.logits], *vectors)

    def experts(self, op: Experts, run: _Run) -> Tensor:
        x, (weights, chosen) = run[op.x], run[op.routes].chunk(2, 1)
        groups = self._do.groups(chosen, op.first_expert, len(op.experts))
        *widening, downs = self._weights.banks[id(op)]
        inner = x.new_empty((chosen.numel(), 2 * op.inner_width))
        for banks, part in zip(widening, inner.chunk(len(widening), 1), strict=True):
            self._multiply_grouped(x, banks, groups, part)
        del part
        inner = self._do.gate(inner, op.activation, op.clamp)
        outs = x.new_empty((*chosen.shape, op.x.width))
        if len(op.experts) < op.num_experts:
            outs.zero_()
        self._multiply_grouped(inner, downs, groups, outs.flatten(0, 1))
        return self._do.mix(outs, weights)

    def low_rank(self, op: LowRank, run: _Run) -> Tensor | None:
        assert self.adapters
        slots = run[op.slots].index_select(0, run[op.picks]) if op.picks else run[op.slots]
        self.adapters.add(op, run[op.x], slots, run[op.total])
        return self._do.activate(run[op.total], op.activation) if op.activation else None

    def norm(self, op: ops.Norm, run: _Run) -> Tensor:
        weight, bias = self._weights.vectors[op.weight.name], self._weights.optional(op.bias)
        return self._do.norm(run[op.x], op.centred, weight, bias, op.eps)

    def add_norm(self, op: ops.AddNorm, run: _Run) -> Tensor:
        weight, bias = self._weights.vectors[op.weight.name], self._weights.optional(op.bias)
        run.buffers[op.total.buffer], out = self._do.add_norm(
            run[op.residual], run[op.x], op.scale, op.centred, weight, bias, op.eps
        )
        return out

    def add(self, op: ops.Add, run: _Run) -> Tensor:
        weight = self._weights.optional(op.weight)
        return self._do.add(run[op.residual], run[op.x], op.scale, weight)

    def multiply(self, op: ops.Multiply, run: _Run) -> Tensor:
        return self._do.multiply(run[op.x], run[op.factor], op.activation)

    def unit_norm(self, op: ops.UnitNorm, run: _Run) -> Tensor:
        return self._do.unit_norm(run[op.x], op.width, op.eps)

    def scale(self, op: ops.Scale, run: _Run) -> None:
        run[op.x].mul_(self._weights.vectors[op.factor.name])

    def soft_cap(self, op: ops.SoftCap, run: _Run) -> None:
        run[op.x].copy_(run[op.x].float().div_(op.cap).tanh_().mul_(op.cap))

    def rope(self, op: ops.Rope, run: _Run) -> None:
        heads = torch.unflatten(run[op.x], 1, (-1, op.head_size)).narrow(2, 0, op.table.width)
        self._do.rope(heads, run[op.table])

    def write_kv(self, op: ops.WriteKV, run: _Run) -> None:
        layer = self._caches[op.group].layers[op.layer]
        self._do.write_kv(layer, run[op.keys], run[op.vals], run[op.slots])

    def prepare_heads(self, op: PrepareHeads, run: _Run) -> None:
        layer = self._caches[op.group].layers[op.layer]
        queries, keys = (run[each] for each in op.sources)
        gains = tuple(self._weights.vectors[each.name] for each in op.gains)
        heads = self._do.prepare_heads(
            layer, queries, keys, run[op.vals], run[op.slots], run[op.table], gains, op.eps
        )
        if gains:
            run.buffers |= zip((each.buffer for each in op.targets), heads, strict=True)

    def paged_attention(self, op: ops.PagedAttention, run: _Run) -> Tensor:
        layer, paging = self._caches[op.group].layers[op.layer], Paging.of(run.inputs)
        queries, sinks = run[op.queries], self._weights.optional(op.sinks)
        if op.rows:
            # The kernels take whole sequences, so the other rows get queries of zeros.
            blank = queries.new_zeros((len(paging.positions), op.queries.width))
            queries = blank.index_copy_(0, run[op.rows].long(), queries)
        out = self._do.paged_attention(layer, queries, paging, op.group, op.scale, sinks)
        return out.index_select(0, run[op.rows]) if op.rows else out

    def attention(self, op: ops.Attention, run: _Run) -> Tensor:
        qkv = (run[op.queries], run[op.keys], run[op.vals])
        offsets = run.host_inputs[op.segments.name]
        return attention.segment_attention(*qkv, offsets, op.head_size, op.scale, op.reach)

    def causal_conv(self, op: CausalConv, run: _Run) -> Tensor:
        if op.weight:
            weight = self._weights.vectors[op.weight.name].view(-1, op.taps)
        else:
            weight = self._delays[op.taps]
        states = self._states.part(op.state.offset, op.taps - 1, op.x.width)
        bias, recurrence = self._weights.optional(op.bias), Recurrence.of(run.inputs)
        return self._do.causal_conv(run[op.x], weight, bias, op.activation, states, recurrence)

    def gated_delta(self, op: GatedDelta, run: _Run) -> Tensor:
        heads, recurrence = op.heads, Recurrence.of(run.inputs)
        shape = (heads.num_value_heads, heads.key_size, heads.value_size)
        states = self._states.part(op.state.offset, *shape)
        rates, bias = (self._weights.vectors[each.name] for each in (op.log_rates, op.step_bias))
        return self._do.gated_delta(
            run[op.x], run[op.gates], rates, bias, heads, states, recurrence
        )

    def take_rows(self, op: ops.TakeRows, run: _Run) -> Tensor:
        indices = run[op.indices].flatten()
        rows = run[op.x].index_select(0, indices.clamp_min(0))
        return rows.masked_fill_(indices.unsqueeze(1) < 0, 0).view(-1, op.out.width)

    def join_columns(self, op: ops.JoinColumns, run: _Run) -> Tensor:
        return torch.cat([run[each] for each in op.parts], 1)

    def mean_rows(self, op: ops.MeanRows, run: _Run) -> Tensor:
        rows = run[op.x].index_select(0, run[op.indices].flatten())
        return rows.view(-1, op.indices.width, op.out.width).mean(1)

    def put_rows(self, op: ops.PutRows, run: _Run) -> None:
        run[op.x].index_copy_(0, run[op.indices].flatten().long(), run[op.rows])

    def all_reduce(self, op: ops.AllReduce, run: _Run) -> None:
        collectives.all_reduce(run[op.x])

    def all_gather(self, op: ops.AllGather, run: _Run) -> Tensor:
        return collectives.all_gather(run[op.x], op.widths)

    def _project(self, op: ops.Op, x: Tensor) -> Tensor:
        products = self._weights.products[id(op)]
        if not any(each.offloaded for each in products):
            return self._do.project(x, products)
        outs = [self._do.project(x, [self._on_device(each)]) for each in products]
        return outs[0] if len(outs) == 1 else torch.cat(outs, 1)

    def _multiply_grouped(self, x: Tensor, banks: list[Bank], groups: Groups, out: Tensor) -> None:
        for bank in banks:
            # The kernel reads pinned memory where it lies, and so fetches only the chosen experts.
            # With many rows it would fetch each several times, and one copy of all is less.
            self._do.grouped_matmul(
                x, self._on_device(bank) if groups.is_crowded else bank, groups, out
            )

    def _on_device(self, product: _Product) -> _Product:
        if not product.offloaded:
            return product
        return replace(product, matrix=product.matrix.map_rows(self._device.upload))


def _schedule(program: Program) -> Iterator[tuple[ops.Op, set[str], set[Buffer]]]:
    """Each op, with its operands' row counts and the buffers that no later op needs."""
    spans = lifetimes(program)
    for index, op in enumerate(program.ops):
        rows = {x.rows.name for kind in (op.values(), op.operands(Indices)) for x in kind}
        yield op, rows, {x.buffer for x in op.values() if spans[x.buffer][1] == index}
