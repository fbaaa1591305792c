"""Makes several ranks look like one backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from snugllm.arrays import Array, Floats, Ints
from snugllm.backends.interface import SamplerSettings, Step, StepResult
from snugllm.distributed.messages import Call, Job, portable
from snugllm.distributed.supervisor import Supervisor
from snugllm.errors import ModelError
from snugllm.graph.adapters import AdapterSource
from snugllm.graph.weights import WeightReader
from snugllm.heap import resident_bytes

_USAGE = ("weights_bytes", "kv_cache_bytes", "activation_bytes")


class RankGroup:
    """A `Backend`. Every rank runs every step, and rank 0 alone samples and answers."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.overlaps = False
        self._supervisor = supervisor
        self._links = supervisor.crew.links
        self._all = range(len(self._links))

    @property
    def pids(self) -> list[int]:
        return [link.pid for link in self._links]

    def join(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._supervisor.post(job.rank, Call("prepare", (job,)))
        self._supervisor.collect(self._all, timed=False)
        self.overlaps = self._ask_all("join")[0]
        self._supervisor.starting = False

    def load(self, weights: WeightReader | None = None) -> None:
        """Each rank opens its own weights."""
        self._ask_all("load", timed=False)

    def unload(self) -> None:
        if self._supervisor.failure is None:
            self._ask_all("unload")

    def load_adapter(self, slot: int, adapter: AdapterSource) -> None:
        """Each rank reads its own part. All have answered before any refusal is raised."""
        for refusal in filter(None, self._ask_all("load_adapter", slot, adapter)):
            raise ModelError(refusal)

    def add_sequence(self, sequence: int, settings: SamplerSettings) -> None:
        self._supervisor.post(0, Call("add_sequence", (sequence, settings)))
        self._answer()

    def remove_sequence(self, sequence: int) -> None:
        self._supervisor.post(0, Call("remove_sequence", (sequence,), answered=False))

    def encode(self, encoder: str, inputs: Mapping[str, Array]) -> Floats | None:
        for rank in self._all:
            self._supervisor.post(rank, Call("encode", (encoder, inputs), answered=rank == 0))
        return cast("Floats | None", self._answer())

    def submit(self, step: Step) -> Callable[[], StepResult]:
        step = portable(step)
        unmasked = Call("submit", (replace(step, token_masks={}),), answered=False)
        for rank in self._all[1:]:
            self._supervisor.post(rank, unmasked)
        if not self.overlaps:
            self._supervisor.post(0, Call("run", (step,)))
            result = self._answer()
            return lambda: result
        self._supervisor.post(0, Call("submit", (step,), answered=False))

        @functools.cache
        def wait() -> StepResult:
            self._supervisor.post(0, Call("oldest_result"))
            return cast(StepResult, self._answer())

        return wait

    def recover(self) -> None:
        """A step that fails on a rank ends them all, since the rest wait for it in a collective."""
        self._ask_all("recover")

    def release_blocks(self, group: int, blocks: Ints) -> None:
        for rank in self._all:
            self._supervisor.post(rank, Call("release_blocks", (group, blocks), answered=False))

    def release_states(self, slots: Ints) -> None:
        for rank in self._all:
            self._supervisor.post(rank, Call("release_states", (slots,), answered=False))

    def trim(self) -> None:
        if self._supervisor.failure is None:
            self._ask_all("trim")

    def memory_usage(self) -> Mapping[str, int]:
        """The largest rank's, as in the plan. `rss_bytes` sums the driver and its local ranks."""
        ranks = self.usage_by_rank() if self._supervisor.failure is None else []
        usage = {name: max((each[name] for each in ranks), default=0) for name in _USAGE}
        local = ranks if self._supervisor.crew.is_local else []
        return usage | {"rss_bytes": resident_bytes() + sum(each["rss_bytes"] for each in local)}

    def usage_by_rank(self) -> list[dict[str, int]]:
        """`memory_usage` of each rank, with the `bytes_read` by its last load."""
        return self._ask_all("usage")

    def close(self) -> None:
        self._supervisor.close()

    def _ask_all(self, method: str, *arguments: object, timed: bool = True) -> list[Any]:
        for rank in self._all:
            self._supervisor.post(rank, Call(method, arguments))
        return self._supervisor.collect(self._all, timed=timed and not self._supervisor.starting)

    def _answer(self) -> Any:
        return self._supervisor.collect([0])[0]
