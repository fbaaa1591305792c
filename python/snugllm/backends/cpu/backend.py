"""The native backend: loads a model into the executor, and hands its steps to Rust."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from snugllm._native import Batch, Executor, Sampler, Scheduler, Stepper, StoreError
from snugllm.arrays import Array, Floats, Ints
from snugllm.backends.cpu.debug import OpLog, debugging
from snugllm.backends.cpu.loading import create_executor, explain_damage, load_weights
from snugllm.backends.cpu.runner import Runner
from snugllm.backends.cpu.spare_slots import SpareSlots
from snugllm.backends.interface import (
    BackendSettings,
    Collectives,
    SamplerSettings,
    Step,
    StepResult,
)
from snugllm.errors import EngineError
from snugllm.graph.model import Model
from snugllm.graph.program import Program
from snugllm.graph.stages import find_encoder
from snugllm.graph.weights import HeldPanels, Stored, WeightFormat, WeightReader

if TYPE_CHECKING:
    from snugllm._native import Stepped
    from snugllm.graph.adapters import AdapterSource

logger = logging.getLogger(__name__)


class CpuBackend:
    """Implements `snugllm.backends.interface.Backend`."""

    overlaps = False

    def __init__(
        self,
        model: Model,
        settings: BackendSettings,
        collectives: Collectives | None = None,
        *,
        samples: bool = True,
    ) -> None:
        """Without `samples`, a rank only contributes its columns of the logits."""
        self._samples = samples
        self._model = model
        self._settings = settings
        self._collectives = collectives
        self._sampler = Sampler(model.vocab_size)
        self._log = OpLog() if debugging() else None
        self._executor: Executor | None = None
        self._runners: dict[Program, Runner] = {}
        self._runner: Callable[[Program], Runner] | None = None
        self._stepper: Stepper | None = None
        self._drafting_stepper: Stepper | None = None
        self._ids: dict[str, int] = {}
        self._stored: Stored | None = None
        self._warned_of_pinning = False
        self._past_traffic: Sequence[int] = (0, 0, 0, 0)
        self.spare_slots = SpareSlots(settings.paging.spare_bytes if settings.paging else 0)

    def load(self, weights: WeightReader) -> None:
        self.unload()
        executor = create_executor(self._model, self._settings, weights)
        if executor.pinning_refused and not self._warned_of_pinning:
            self._warned_of_pinning = True
            logger.warning(
                "Pinning threads to cores %s is not permitted here, so they run unpinned. "
                "VLLM_CPU_OMP_THREADS_BIND=nobind silences this.",
                ",".join(map(str, self._settings.cores or ())),
            )
        ids = load_weights(executor, self._model.weights.values(), weights, self._settings.paging)
        self._ids = ids
        self._stored = weights.stored and weights.stored._replace(extents=(), places={})
        self._runner = partial(
            Runner, executor, weight_ids=ids, collectives=self._collectives, log=self._log
        )
        self._runners = {program: self._runner(program) for program in self._model.programs}
        self._executor = executor
        self.spare_slots.lend_to(executor.pager())
        if self._model.pools:
            return
        model, sampler = self._model, self._sampler if self._samples else None
        decoder, head = self._runners[model.decoder], self._runners[model.head]
        self._stepper = Stepper(model, executor, sampler, decoder, head, self._settings.logits_rows)
        if model.drafter:
            drafting, drafter = replace(model, decoder=model.drafter), self._runners[model.drafter]
            self._drafting_stepper = Stepper(drafting, executor, sampler, drafter, head, 1)

    def unload(self) -> None:
        self.trim()
        self.spare_slots.lend_to(None)
        self._past_traffic = self.traffic()
        self._runners, self._runner = {}, None
        self._executor = self._stepper = self._drafting_stepper = None

    def load_adapter(self, slot: int, adapter: AdapterSource) -> None:
        room, dtype = self._model.adapters, self._settings.dtype
        assert room and self._executor
        sizes = len(room.sites), room.slot_bytes(dtype), room.element_bytes(dtype)
        self._executor.load_adapter(slot, adapter.factors(self._model), *sizes)

    def held_format(self, form: WeightFormat) -> WeightFormat:
        return form

    def panels(self) -> dict[str, HeldPanels]:
        assert self._executor is not None
        matrices = (name for name, spec in self._model.weights.items() if spec.role != "vector")
        return {name: self._executor.panels(self._ids[name]) for name in matrices}

    def traffic(self) -> Sequence[int]:
        """`Executor.traffic`, added up over every load."""
        present = self._executor.traffic() if self._executor else (0, 0, 0, 0)
        return [sum(each) for each in zip(self._past_traffic, present, strict=True)]

    def add_sequence(self, sequence: int, settings: SamplerSettings) -> None:
        self._sampler.add(sequence, settings)

    def remove_sequence(self, sequence: int) -> None:
        self._sampler.remove(sequence)

    def encode(self, encoder: str, inputs: Mapping[str, Array]) -> Floats | None:
        program = find_encoder(self._model, encoder)
        if self._executor is None:
            self._require_loaded()
        if self._runner and program not in self._runners:
            self._runners[program] = self._runner(program)
        try:
            output = self._runners[program].run(inputs)
        except StoreError as error:
            self._explain(error)
            raise
        return output if program.output else None

    def step(
        self, scheduler: Scheduler, adapter_slots: dict[int, int], now: float
    ) -> Stepped | Batch | None:
        """Schedules, runs and updates in one call: see `Stepper.step`."""
        try:
            return self._require_loaded().step(scheduler, adapter_slots, now)
        except (ValueError, StoreError) as error:
            self._explain(error)
            raise

    def submit(self, step: Step) -> Callable[[], StepResult]:
        try:
            stepper = self._drafting_stepper if step.drafts else None
            result = StepResult(*(stepper or self._require_loaded()).run(step))
        except (ValueError, StoreError) as error:
            self._explain(error)
            raise
        return lambda: result

    def recover(self) -> None:
        self.trim()

    def release_blocks(self, group: int, blocks: Ints) -> None:
        if self._executor:
            self._executor.release_blocks(group, blocks)

    def release_states(self, slots: Ints) -> None:
        if self._executor:
            self._executor.release_states(slots)

    def trim(self) -> None:
        self._sampler.trim()
        if self._executor:
            self._executor.trim()
        for stepper in filter(None, (self._stepper, self._drafting_stepper)):
            stepper.trim()

    def rest(self) -> None:
        """Puts its threads to sleep until the next step, so that others can have their cores."""
        if self._executor:
            self._executor.rest()

    def memory_usage(self) -> Mapping[str, int]:
        weights, kv_cache, arena = self._executor.usage() if self._executor else (0, 0, 0)
        activations = arena + (self._stepper.logits_bytes if self._stepper else 0)
        return {
            "weights_bytes": weights,
            "kv_cache_bytes": kv_cache,
            "activation_bytes": activations,
        }

    def close(self) -> None:
        if self._log:
            self._log.report()
        self.unload()

    def _require_loaded(self) -> Stepper:
        if self._stepper is None:
            raise EngineError("The model's weights are not loaded.")
        return self._stepper

    def _explain(self, error: ValueError | StoreError) -> None:
        if isinstance(error, StoreError):
            assert self._stored is not None
            raise explain_damage(self._stored, error) from None
        for runner in self._runners.values():
            if error.args[2:] == (runner.id,):
                runner.locate(error)
