"""Drives a step: the decoder, then the head and the sampler over slices of rows."""

import logging
import mmap
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from snugllm._native import Executor, Sampler
from snugllm.arrays import Array, Floats, Ints
from snugllm.backends.cpu.debug import OpLog, debugging
from snugllm.backends.cpu.loading import create_executor, load_weights
from snugllm.backends.cpu.runner import Runner
from snugllm.backends.inputs import decoder_inputs
from snugllm.backends.interface import (
    BackendSettings,
    Collectives,
    SamplerSettings,
    Step,
    StepResult,
    TokenLogprobs,
)
from snugllm.errors import EngineError
from snugllm.graph.model import Model
from snugllm.graph.program import Program
from snugllm.graph.weights import WeightReader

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
        self._logits: Floats | None = None
        self._most_logits_rows = 0
        self._warned_of_pinning = False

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
        ids = load_weights(executor, self._model.weights.values(), weights)
        self._runners = {
            program: Runner(executor, program, ids, self._collectives, self._log)
            for program in self._model.programs
        }
        self._executor = executor

    def unload(self) -> None:
        self.trim()
        self._runners = {}
        self._executor = None

    def add_sequence(self, sequence: int, settings: SamplerSettings) -> None:
        self._sampler.add(sequence, settings)

    def remove_sequence(self, sequence: int) -> None:
        self._sampler.remove(sequence)

    def encode(self, encoder: str, inputs: Mapping[str, Array]) -> Floats | None:
        program = self._model.encoders[encoder]
        output = self._runner(program).run(inputs)
        return output if program.output else None

    def submit(self, step: Step) -> Callable[[], StepResult]:
        decoder = self._runner(self._model.decoder)
        hidden = decoder.run(decoder_inputs(self._model, step), step.batch)
        sequences = step.batch.sample_sequences
        token_ids: list[int] = []
        logprobs: dict[int, TokenLogprobs] = {}
        for first, end, logits in self._logit_slices(hidden[: len(sequences)]):
            masks = {
                row - first: mask for row, mask in step.token_masks.items() if first <= row < end
            }
            tokens, found = self._sampler.sample(
                logits, sequences[first:end], masks, self._executor
            )
            token_ids += tokens
            logprobs.update((first + row, entry) for row, entry in found.items())
        scores: list[TokenLogprobs] = []
        if scoring := step.scoring:
            for first, end, logits in self._logit_slices(hidden[len(sequences) :]):
                wanted = scoring.targets[first:end], scoring.num_logprobs[first:end]
                scores += self._sampler.score(logits, *wanted, self._executor)
        result = StepResult(token_ids, logprobs, scores)
        return lambda: result

    def release_blocks(self, group: int, blocks: Ints) -> None:
        if self._executor:
            self._executor.release_blocks(group, blocks)

    def trim(self) -> None:
        self._logits, self._most_logits_rows = None, 0
        self._sampler.trim()
        if self._executor:
            self._executor.trim()

    def memory_usage(self) -> Mapping[str, int]:
        weights, kv_cache, arena = self._executor.usage() if self._executor else (0, 0, 0)
        activations = arena + 4 * self._most_logits_rows * self._model.vocab_size
        return {
            "weights_bytes": weights,
            "kv_cache_bytes": kv_cache,
            "activation_bytes": activations,
        }

    def close(self) -> None:
        if self._log:
            self._log.report()
        self.unload()

    def _runner(self, program: Program) -> Runner:
        if not self._executor:
            raise EngineError("The model's weights are not loaded.")
        return self._runners[program]

    def _logit_slices(self, hidden: Floats) -> Iterator[tuple[int, int, Floats]]:
        """Bounds and logits for each run of rows. Each overwrites the one before."""
        most_rows, vocab_size = self._settings.logits_rows, self._model.vocab_size
        if self._logits is None:
            # A mapping of its own is committed on use and goes back to the OS whole.
            pages = mmap.mmap(-1, 4 * most_rows * vocab_size, access=mmap.ACCESS_COPY)
            self._logits = np.frombuffer(pages, np.float32).reshape(most_rows, vocab_size)
        head = self._runner(self._model.head)
        for first in range(0, len(hidden), most_rows):
            rows = hidden[first : first + most_rows]
            self._most_logits_rows = max(self._most_logits_rows, len(rows))
            logits = head.run({"hidden": rows}, out=self._logits[: len(rows)])
            if self._samples:
                yield first, first + len(rows), logits
