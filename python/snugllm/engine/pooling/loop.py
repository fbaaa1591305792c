"""A pooling engine's step: packs whole inputs up to its size, and runs them."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import numpy as np

from snugllm._native import Scheduler
from snugllm.backends.interface import Backend
from snugllm.engine.pooling.pooler import Pooler
from snugllm.engine.pooling.request import Input, PoolingRequest
from snugllm.engine.request import Delta
from snugllm.errors import RequestError, StepError
from snugllm.graph.model import KVGroup

logger = logging.getLogger(__name__)

_NOT_FINITE = "The model's output is not finite. Start it with dtype='float32'."


def idle_scheduler() -> Scheduler:
    """A pooling engine has no sequences. This one answers for its caches that they are empty."""
    sizes = {"block_size": 2, "max_model_len": 2, "max_num_seqs": 1, "max_num_batched_tokens": 2}
    return Scheduler([KVGroup(1, 1, 1)], [1], **sizes)  # type: ignore[arg-type]


@dataclass(slots=True)
class _Open:
    request: PoolingRequest
    num_done: int = 0


class PoolingLoop:
    """Requests of one priority take turns, so that a long list holds up no other."""

    def __init__(self, backend: Backend, pooler: Pooler, max_tokens: int, max_inputs: int) -> None:
        self._backend, self._pooler = backend, pooler
        self._max_tokens, self._max_inputs = max_tokens, max_inputs
        self._open: dict[str, _Open] = {}
        self.step_tokens = self.prompt_tokens = self.generation_tokens = 0

    @property
    def num_open(self) -> int:
        return len(self._open)

    def has_work(self) -> bool:
        return bool(self._open)

    def add(self, request_id: str, request: PoolingRequest) -> None:
        self._open[request_id] = _Open(request)

    def abort(self, *request_ids: str) -> None:
        for each in request_ids:
            self._open.pop(each, None)

    def drain(self) -> None:
        """No step is ever left in flight."""

    def step(self) -> list[Delta]:
        taken = self._pack()
        inputs = [each for run in taken.values() for each in run]
        slots = [self._open[key].request.adapter_slot for key, run in taken.items() for _ in run]
        self.step_tokens = sum(len(each.token_ids) for each in inputs)
        if not inputs:
            return []
        try:
            results = iter(self._pooler.run(self._backend, inputs, slots))
        except Exception as cause:
            self._backend.recover()
            logger.exception("A step has failed, and its requests with it.")
            self.abort(*taken)
            error = StepError(f"This request was in a step that failed: {cause}. Send it again.")
            return [Delta.failure(key, error) for key in taken]
        self.prompt_tokens += self.step_tokens
        deltas = []
        for key, run in taken.items():
            opened, pooled = self._open.pop(key), [next(results) for _ in run]
            if not all(np.isfinite(each).all() for each in pooled):
                deltas.append(Delta.failure(key, RequestError(_NOT_FINITE)))
                continue
            opened.num_done += len(run)
            finished = opened.num_done == len(opened.request.inputs)
            deltas.append(Delta(key, pooled=pooled, finished=finished))
            if not finished:
                self._open[key] = opened
        return deltas

    def _pack(self) -> dict[str, list[Input]]:
        taken: dict[str, list[Input]] = {}
        room, count = self._max_tokens, 0
        for key, opened in sorted(self._open.items(), key=lambda item: item[1].request.priority):
            inputs = opened.request.inputs
            for index in range(opened.num_done, len(inputs)):
                room, count = room - len(inputs[index].token_ids), count + 1
                if room < 0 or count > self._max_inputs:
                    return taken
                taken.setdefault(key, []).append(inputs[index])
        return taken
