"""Decides which weights stay on disk when they do not all fit, and how the room is shared."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from snugllm.config.sizes import format_size
from snugllm.graph.extents import ALIGNMENT, Group, Paging
from snugllm.graph.model import Model
from snugllm.memory.disk import Disk
from snugllm.memory.estimate import Sizes
from snugllm.memory.fitting import Fitter
from snugllm.memory.pricing.costs import Costs
from snugllm.memory.pricing.footprints import NativeFootprint
from snugllm.memory.pricing.kv_pools import Pools
from snugllm.memory.pricing.runtime import MIB

LARGE_TABLE_BYTES = 32 << 20
# What the sizes that were left unset may take of the room. The rest holds weights.
_CONTEXT_SHARE = 1 / 4
# Weights that would fit are paged too, if an unset context would be shorter than this beside them.
USEFUL_CONTEXT_TOKENS = 4096
# Each step of a prompt reads nearly all that is on disk, so steps may take this share of the room.
_STEP_SHARE = 1 / 8
# A request that arrives waits for the step in hand.
LONGEST_STEP_TOKENS = 2048
# Enough that reads run ahead of the products.
_STREAMING_SLOTS = 8


def may_be_paged(group: Group, streams: bool = False) -> bool:
    is_large_table = group.use == "table" and group.num_bytes >= LARGE_TABLE_BYTES
    return group.use == "expert" or is_large_table or (streams and group.use != "fixed")


def least_slots(model: Model, paged: Sequence[Group]) -> int:
    streams = any(each.use == "dense" for each in paged)
    return max([_STREAMING_SLOTS if streams else 2, *(op.top_k for op in model.mixtures)])


class PagingFitter(Fitter):
    """Sets `costs.paging`: first to the least that runs, and in `fit` to what has room."""

    def __init__(self, costs: Costs) -> None:
        super().__init__(costs)
        self.disk = Disk(costs)
        self._must_page = self._needed(self.least()) > costs.target.limit_bytes
        if self._must_page and not self._obstacle:
            costs.paging = self._least_paging
        self._resident_length = 0
        """The context that was left beside every weight, if they are paged to lengthen it."""

    def start_bytes(self) -> int:
        """The smallest budget that runs, with whatever paging is allowed."""
        least = self.least()
        with self._supposing(None if self._obstacle else self._least_paging):
            needed = self._needed(least)
        # The encoders' cache grows with the budget.
        if self.costs.media(least.max_model_len) and needed > (self._args.memory_budget or needed):
            return max(needed, self._under(memory_budget=needed).start_bytes())
        return needed

    def fit(self) -> Sizes:
        if self.costs.paging and not self.problem(self.least()):
            return self._fit_paged()
        sizes = super().fit()
        if not self._is_cramped(sizes):
            return sizes
        # No context is worth the streaming of dense layers.
        other = self._under(weight_paging="auto") if self._args.weight_paging == "all" else self
        if other._least_paging and self.disk.pages_freely():
            if (paged := other._fit_paged()).max_model_len > sizes.max_model_len:
                self.costs.paging, self._resident_length = other.costs.paging, sizes.max_model_len
                return paged
            self.costs.paging = None
        return sizes

    def _under(self, **changes: object) -> PagingFitter:
        costs, args = self.costs, self._args.replace(**changes)
        return PagingFitter(Costs(args, costs.config, costs.site, costs.serving, costs.traces))

    def _is_cramped(self, sizes: Sizes) -> bool:
        longest = self.preferred.max_model_len if self.preferred else 0
        return sizes.max_model_len < min(USEFUL_CONTEXT_TOKENS, longest) and not self.problem(sizes)

    def _fit_paged(self) -> Sizes:
        costs, least = self.costs, self.least()
        target, costs.paging = costs.target, self._least_paging
        room = target.limit_bytes - self._needed(least)
        useful = sum(each.num_bytes for each in self._groups if each.use != "table")
        share = min(int(room * (1 - _CONTEXT_SHARE)), useful)
        # Structured outputs take from that share, unless what only loading used is still free.
        grammar = self._grammar_share(least)
        costs.target = replace(target, limit_bytes=target.limit_bytes - share)
        try:
            sizes = self._fit_beside(least, max(grammar - share, 0))
        finally:
            costs.target = target
        free = max(int(self._spare(sizes)), 0)
        own = max(min(free, int(self._running_spare(sizes)) - grammar), 0)
        longer = self._lengthen_step(sizes, min(room * _STEP_SHARE, own))
        paging = self._paging(own - self._added_bytes(sizes, longer), free - own)
        footprint = costs.footprints[0]
        assert isinstance(footprint, NativeFootprint)
        costs.paging = paging._replace(arena_bytes=footprint.arena_bytes(costs.settings(longer, 0)))
        return longer

    def problem(self, sizes: Sizes) -> str | None:
        problem = super().problem(sizes)
        return (
            f"{problem} {self._obstacle}"
            if problem and self._must_page and self._obstacle
            else problem
        )

    def notes(self) -> Iterator[str]:
        if (paging := self.costs.paging) is None:
            return
        uses = {each.use for each in self._groups if each.name in paging.groups}
        names = (("expert", "experts"), ("table", "lookup tables"), ("dense", "dense layers"))
        yield (
            f"{format_size(paging.disk_bytes)} of {' and '.join(n for u, n in names if u in uses)} "
            f"stay on disk, and are read as needed into {format_size(paging.pool_bytes)} of slots."
            + " Experts also use the room of the KV cache and of activations while that is idle."
            * paging.borrows
            + f" Structured outputs take {format_size(paging.spare_bytes)} of slots while in use."
            * bool(paging.spare_bytes)
        )
        if self._resident_length:
            yield (
                f"Every weight would fit beside a context of {self._resident_length:,} tokens. "
                'For that, set weight_paging="none".'
            )
        yield from self.disk.notes()

    def _needed(self, sizes: Sizes) -> int:
        return self.costs.target.needed_bytes(self.costs.estimates(sizes))

    @contextmanager
    def _supposing(self, paging: Paging | None) -> Iterator[None]:
        before, self.costs.paging = self.costs.paging, paging
        try:
            yield
        finally:
            self.costs.paging = before

    def _grammar_lack(self) -> int:
        """A limit that is raised so far that nothing is paged must hold them beside it all."""
        with self._supposing(None):
            resident = super()._grammar_lack()
            to_resident = self._needed(self.least()) - self.costs.target.limit_bytes
        with self._supposing(self.costs.paging and self._least_paging):
            paged = super()._grammar_lack()
        # The advice is in whole MiB.
        return paged if paged + MIB < to_resident else max(resident, to_resident)

    def _lengthen_step(self, sizes: Sizes, most_bytes: float) -> Sizes:
        """Doubles a step that was left unset. A lookup table costs the same in any step."""
        if self.costs.args.max_num_batched_tokens or all(it.use == "table" for it in self._groups):
            return sizes
        best, longest = sizes, min(LONGEST_STEP_TOKENS, sizes.max_num_seqs * sizes.max_model_len)
        while best.max_num_batched_tokens < longest:
            tokens = min(2 * best.max_num_batched_tokens, longest)
            longer = replace(sizes, max_num_batched_tokens=tokens)
            # A sliding window's blocks must hold the step too.
            least = Pools(self.costs, longer).at(0).num_blocks
            longer = replace(longer, num_blocks=tuple(map(max, least, sizes.num_blocks)))
            if not self._under_ceiling(longer) or self._added_bytes(sizes, longer) > most_bytes:
                break
            best = longer
        return best

    def _added_bytes(self, before: Sizes, after: Sizes) -> int:
        return int(self._running_spare(before) - self._running_spare(after))

    @cached_property
    def _groups(self) -> list[Group]:
        """Those that may stay on disk."""
        args, footprint = self.costs.args, self.costs.footprints[0]
        is_alone = args.tensor_parallel_size == 1 and args.distributed_executor_backend != "ray"
        if (
            args.weight_paging == "none"
            or not is_alone
            or not isinstance(footprint, NativeFootprint)
        ):
            return []
        return [it for it in footprint.groups if may_be_paged(it, args.weight_paging == "all")]

    @cached_property
    def _least_paging(self) -> Paging | None:
        """None if it would save nothing."""
        paging = self._paging(0) if self._groups else None
        return paging if paging and paging.pool_bytes < paging.disk_bytes else None

    def _paging(self, room_bytes: int, grammar_bytes: int = 0) -> Paging:
        """The dense layers that every token reads get the room first, the smallest first."""
        groups, kept, stepped = self._groups, set(), self.costs.model.step_matrix_names
        dense = (each for each in groups if each.use == "dense")
        for each in sorted(dense, key=lambda it: (it.name not in stepped, it.num_bytes)):
            if each.num_bytes + ALIGNMENT <= room_bytes:
                kept.add(each.name)
                room_bytes -= each.num_bytes + ALIGNMENT
        # A plan that pages has something to page.
        paged = [each for each in groups if each.name not in kept] or groups[-1:]
        fewest = least_slots(self.costs.model, groups)
        slot_bytes = max(each.slot_bytes for each in groups)
        num_experts = sum(each.use == "expert" for each in paged)
        num_slots = fewest + min(room_bytes // slot_bytes, num_experts)
        disk_bytes = sum(each.num_bytes for each in paged)
        # Without a budget, the limit is all the RAM that other programs might want.
        borrows = bool(num_experts and self.costs.target.budget_bytes) and sys.platform == "linux"
        names = frozenset(each.name for each in paged)
        unheld = fewest + num_experts - num_slots
        spare_bytes = borrows * min(grammar_bytes // slot_bytes, unheld) * slot_bytes
        pool_bytes = num_slots * slot_bytes + spare_bytes
        swept_bytes = max(sum(it.num_bytes for it in paged if it.name in stepped) - pool_bytes, 0)
        return Paging(names, disk_bytes, pool_bytes, swept_bytes, borrows, spare_bytes=spare_bytes)

    @property
    def _obstacle(self) -> str | None:
        return self.disk.obstacle if self._least_paging else None
