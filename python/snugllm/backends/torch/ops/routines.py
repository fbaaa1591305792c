"""Chooses what does each op's work: plain torch, torch.compile or a Triton kernel."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from snugllm.backends.torch.ops import attention, elementwise, experts, products, recurrent
from snugllm.config.compilation import CompilationMode, uses_torch_compile

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A function is compiled for each width and option that it meets, at one row and at several.
_MOST_VARIANTS = 256


class Routines:
    """Call them within `running`."""

    def __init__(self, runs_triton: bool, mode: CompilationMode) -> None:
        self._compiled = uses_torch_compile(mode, runs_triton)
        self.norm = self._prepare(elementwise.norm)
        self.unit_norm = self._prepare(elementwise.unit_norm)
        self.add = self._prepare(elementwise.add)
        self.add_norm = self._prepare(elementwise.add_norm)
        self.activate = self._prepare(elementwise.activate)
        self.gate = self._prepare(elementwise.gate)
        self.multiply = self._prepare(elementwise.multiply)
        self.rope = self._prepare(elementwise.rope)
        self.embed = products.embed
        self.project = products.project
        self.groups = experts.Groups
        self.write_kv = attention.write_kv
        self.paged_attention = attention.paged_attention
        self.route = experts.route
        self.grouped_matmul = experts.grouped_matmul
        self.mix = experts.mix
        self.causal_conv = recurrent.causal_conv
        self.gated_delta = recurrent.gated_delta
        if runs_triton:
            self._take_kernels()
        self.fuses = runs_triton and bool(mode) and not self._compiled
        if self.fuses:
            self._take_elementwise_kernels()

    def running(self) -> AbstractContextManager[object]:
        if not self._compiled:
            return nullcontext()
        return cast(
            AbstractContextManager[object],
            torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS),
        )

    def _take_kernels(self) -> None:
        from snugllm.backends.torch.kernels import (
            causal_conv,
            gated_delta,
            grouped_matmul,
            kv_write,
            lookup,
            paged_attention,
            product,
            routing,
        )

        self.embed = lookup.embed
        self.project = product.project
        self.groups = routing.Groups
        self.write_kv = kv_write.write_kv
        self.paged_attention = paged_attention.paged_attention
        self.route = routing.route
        self.grouped_matmul = grouped_matmul.grouped_matmul
        self.mix = routing.mix
        self.causal_conv = causal_conv.causal_conv
        self.gated_delta = gated_delta.gated_delta

    def _take_elementwise_kernels(self) -> None:
        """They take a fraction of the host's time that a compiled function does."""
        from snugllm.backends.torch.kernels import activations, heads, norms, rope

        self.norm, self.unit_norm, self.add_norm = norms.norm, norms.unit_norm, norms.add_norm
        self.activate, self.gate = activations.activate, activations.gate
        self.multiply = activations.multiply
        self.rope, self.prepare_heads = rope.rope, heads.prepare_heads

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
