"""Runs a program op by op. It only queues work: on CUDA nothing here waits for the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from snugllm.arrays import Array
from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.ops import attention, collectives
from snugllm.backends.torch.ops.elementwise import Elementwise
from snugllm.backends.torch.step.paging import Paging
from snugllm.backends.torch.storage import matrix
from snugllm.backends.torch.storage.kv_cache import KVCache
from snugllm.backends.torch.storage.weights import Product, Weights
from snugllm.graph import ops
from snugllm.graph.placement import lifetimes
from snugllm.graph.program import Program
from snugllm.graph.values import Buffer, Value
from snugllm.graph.weights import WeightSpec


@dataclass
class _Run:
    """The state of one run of a program."""

    inputs: Mapping[str, Tensor]
    host_inputs: Mapping[str, Array]
    buffers: dict[Buffer, Tensor] = field(default_factory=dict)

    def __getitem__(self, value: Value) -> Tensor:
        whole = self.buffers[value.buffer]
        if value.width == value.buffer.width:
            return whole
        return whole.narrow(1, value.start, value.width)

    def __setitem__(self, value: Value, tensor: Tensor) -> None:
        self.buffers[value.buffer] = tensor


class Executor:
    def __init__(
        self,
        programs: Sequence[Program],
        weights: Weights,
        caches: Sequence[KVCache],
        device: Device,
        dtype: torch.dtype,
        compiled: bool,
    ) -> None:
        self._weights = weights
        self._caches = caches
        self._device = device
        self._dtype = dtype
        self._elementwise = Elementwise(compiled)
        self._last_uses = {program: _last_uses(program) for program in programs}
        # Rotary tables stay in float32, so that a rotation is rounded only once.
        self._tables = {
            op.table.buffer for each in programs for op in each.ops if isinstance(op, ops.Rope)
        }
        self._write_kv = attention.write_kv
        self._paged_attention = attention.paged_attention
        self._quantized_matmul = matrix.quantized_matmul
        if device.runs_triton:
            from snugllm.backends.torch.kernels import kv_write, paged_attention, quantized_matmul

            self._write_kv = kv_write.write_kv
            self._paged_attention = paged_attention.paged_attention
            self._quantized_matmul = quantized_matmul.quantized_matmul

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
            run[value] = x if value.buffer in self._tables else x.to(self._dtype)
        with self._elementwise.running():
            for op, last_used in zip(program.ops, self._last_uses[program], strict=True):
                self._execute(op, run)
                for buffer in last_used:
                    del run.buffers[buffer]
        return run[program.output] if program.output else None

    def _execute(self, op: ops.Op, run: _Run) -> None:
        if self._skips(op, run):
            return
        each, vector = self._elementwise, self._vector
        match op:
            case ops.Linear():
                out = self._linear(op, run[op.x])
                out = out if op.scale == 1 else out.mul_(op.scale)
                run[op.out] = each.activate(out, op.activation) if op.activation else out
            case ops.GatedLinear():
                run[op.out] = each.gate(self._linear(op, run[op.x]), op.activation)
            case ops.AddNorm():
                weight, bias = self._weights.vectors[op.weight.name], vector(op.bias)
                run[op.total], run[op.out] = each.add_norm(
                    run[op.residual], run[op.x], op.scale, op.kind, weight, bias, op.eps
                )
            case ops.Norm():
                weight, bias = self._weights.vectors[op.weight.name], vector(op.bias)
                run[op.out] = each.norm(run[op.x], op.kind, weight, bias, op.eps)
            case ops.Add():
                run[op.out] = each.add(run[op.residual], run[op.x], op.scale, vector(op.weight))
            case ops.Rope():
                heads = torch.unflatten(run[op.x], 1, (-1, op.head_size)).narrow(
                    2, 0, op.table.width
                )
                heads.copy_(each.rotate(heads, run[op.table]))
            case ops.WriteKV():
                layer = self._caches[op.group].layers[op.layer]
                self._write_kv(layer, run[op.keys], run[op.vals], run.inputs[op.slots.name])
            case ops.PagedAttention():
                layer = self._caches[op.group].layers[op.layer]
                queries, paging = run[op.queries], Paging.of(run.inputs)
                run[op.out] = self._paged_attention(layer, queries, paging, op.group, op.scale)
            case ops.Attention():
                operands = (run[op.queries], run[op.keys], run[op.vals])
                offsets = run.host_inputs[op.segments.name]
                run[op.out] = attention.segment_attention(
                    *operands, offsets, op.head_size, op.scale
                )
            case ops.Embed():
                run[op.out] = self._embed(op, run.inputs[op.ids.name])
            case ops.TakeRows():
                indices = run.inputs[op.indices.name].flatten()
                rows = run[op.x].index_select(0, indices.clamp_min(0))
                run[op.out] = rows.masked_fill_(indices.unsqueeze(1) < 0, 0).view(-1, op.out.width)
            case ops.MeanRows():
                rows = run[op.x].index_select(0, run.inputs[op.indices.name].flatten())
                run[op.out] = rows.view(-1, op.indices.width, op.out.width).mean(1)
            case ops.PutRows():
                indices = run.inputs[op.indices.name].flatten().long()
                run[op.x].index_copy_(0, indices, run[op.rows])
            case ops.AllReduce():
                collectives.all_reduce(run[op.x])
            case ops.AllGather():
                run[op.out] = collectives.all_gather(run[op.x], op.widths)
            case _:
                raise NotImplementedError(f"{op.source}: the torch backend has no {type(op)}")

    def _skips(self, op: ops.Op, run: _Run) -> bool:
        """Whether the op has no rows, as after the last attention of a chunk that samples nothing.

        Its results are then left empty, since kernels and collectives need at least one row.
        """
        if isinstance(op, ops.Embed | ops.TakeRows | ops.MeanRows | ops.PutRows):
            source = run.inputs[op.ids.name if isinstance(op, ops.Embed) else op.indices.name]
        else:
            source = run.buffers[getattr(op, _FIRST_INPUT.get(type(op), "x")).buffer]
        if source.shape[0]:
            return False
        for value in op.values():
            if value.buffer not in run.buffers:
                run[value] = self._device.empty((0, value.width), self._dtype)
        return True

    def _vector(self, spec: WeightSpec | None) -> Tensor | None:
        return None if spec is None else self._weights.vectors[spec.name]

    def _embed(self, op: ops.Embed, ids: Tensor) -> Tensor:
        ids = ids - op.first_id if op.first_id else ids
        held = ids.clamp(0, op.weight.shape[0] - 1)
        rows = self._weights.table(op.weight).look_up(held, self._dtype)
        rows.masked_fill_((held != ids).unsqueeze(1), 0)
        return rows if op.scale == 1 else rows.mul_(op.scale)

    def _linear(self, op: ops.Op, x: Tensor) -> Tensor:
        outs = [self._multiply(x, product) for product in self._weights.products[id(op)]]
        return outs[0] if len(outs) == 1 else torch.cat(outs, 1)

    def _multiply(self, x: Tensor, product: Product) -> Tensor:
        weight = product.matrix
        if product.offloaded:
            weight = weight.map_rows(self._device.upload)
        if weight.order is not None:
            x = x.index_select(1, weight.order)
        if not weight.form.quantized:
            return functional.linear(x, weight.values, product.bias)
        out = self._quantized_matmul(x, weight)
        return out if product.bias is None else out.add_(product.bias)


_FIRST_INPUT: dict[type[ops.Op], str] = {
    ops.WriteKV: "keys",
    ops.PagedAttention: "queries",
    ops.Attention: "queries",
}


def _last_uses(program: Program) -> list[list[Buffer]]:
    """For each op, the buffers that no later op needs."""
    found: list[list[Buffer]] = [[] for _ in program.ops]
    for buffer, (_, last) in lifetimes(program).items():
        if 0 <= last < len(found):
            found[last].append(buffer)
    return found
