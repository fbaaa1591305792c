"""One rank's backend, with the methods that the driver may call."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

from snugllm.arrays import Array, Floats, Ints
from snugllm.backends import create_backend
from snugllm.backends.cpu import CpuBackend
from snugllm.backends.interface import Backend, SamplerSettings, Step, StepResult
from snugllm.config import load_model_config
from snugllm.distributed.messages import Job, Noticeboard
from snugllm.distributed.shared_memory import share_memory
from snugllm.errors import ModelError
from snugllm.graph.adapters import AdapterSource
from snugllm.heap import keep_torch_tight, resident_bytes, trim_heap
from snugllm.weights import open_weights

if TYPE_CHECKING:
    from snugllm.distributed.rendezvous import Rendezvous


class Rank:
    _backend: Backend

    def __init__(self, job: Job, board: Noticeboard) -> None:
        self.progress = 0
        """Counts steps and collectives, alike on all ranks. The lowest is holding up the rest."""
        self._job = job
        self._board = board
        self._rendezvous: Rendezvous | None = None
        self._in_flight: deque[Callable[[], StepResult]] = deque()
        self._bytes_read = 0
        self._stamp: object = None
        self._opened = ExitStack()

    def may_refuse(self, method: str) -> bool:
        """Whether a failure of this call leaves no other rank waiting in a collective."""
        return method == "add_sequence" or (method == "load" and self._job.settings.device == "cpu")

    def prepare(self) -> None:
        """All that can be done alone."""
        job = self._job
        self._config = load_model_config(job.args)
        keep_torch_tight(job.args.memory_budget, job.settings.backend, job.settings.device)
        if job.args.tensor_parallel_size == 1:
            return
        from snugllm.distributed.rendezvous import Rendezvous

        self._rendezvous = Rendezvous(job, self._board)

    def notice(self, key: str, value: bytes) -> None:
        self._board.notices[key] = value

    def join(self) -> bool:
        """Meets the other ranks. Returns whether the backend overlaps steps."""
        job = self._job
        if self._rendezvous:
            self._rendezvous.meet()
        if self._rendezvous and job.settings.backend == "native":
            from snugllm.distributed.gloo import GlooCollectives

            gloo = GlooCollectives(self._advance)
            collectives = share_memory(job, self._board, gloo, self._advance, self._opened)
            self._backend = CpuBackend(job.model, job.settings, collectives, samples=job.rank == 0)
        else:
            self._backend = create_backend(job.model, job.settings)
        return self._backend.overlaps

    def load(self) -> None:
        job = self._job
        with open_weights(job.model, self._config, job.args, job.settings.num_threads) as weights:
            self._stamp = weights.require_stamp(self._stamp, self._config.name)
            self._backend.load(weights)
            # The native backend reads packed matrices by itself.
            stored = weights.stored if job.settings.backend == "native" else None
            taken = {stored.places[name][0] for name in weights.formats} if stored else set()
            self._bytes_read = weights.bytes_read + sum(
                stored.extents[i].num_bytes for i in taken if stored
            )
        trim_heap()

    def unload(self) -> None:
        self._backend.unload()
        trim_heap()

    def load_adapter(self, slot: int, adapter: AdapterSource) -> str | None:
        """Why not, if its files are at fault."""
        try:
            self._backend.load_adapter(slot, adapter)
        except ModelError as error:
            return str(error)
        return None

    def add_sequence(self, sequence: int, settings: SamplerSettings) -> None:
        self._backend.add_sequence(sequence, settings)

    def remove_sequence(self, sequence: int) -> None:
        self._backend.remove_sequence(sequence)

    def encode(self, encoder: str, inputs: Mapping[str, Array]) -> Floats | None:
        self._advance()
        output = self._backend.encode(encoder, inputs)
        self._advance()
        return output

    def submit(self, step: Step) -> None:
        self._advance()
        wait = self._backend.submit(step)
        self._advance()
        if self._job.rank == 0:
            self._in_flight.append(wait)

    def oldest_result(self) -> StepResult:
        return self._in_flight.popleft()()

    def run(self, step: Step) -> StepResult:
        self.submit(step)
        return self.oldest_result()

    def recover(self) -> None:
        self._in_flight.clear()
        self._backend.recover()

    def release_blocks(self, group: int, blocks: Ints) -> None:
        self._backend.release_blocks(group, blocks)

    def release_states(self, slots: Ints) -> None:
        self._backend.release_states(slots)

    def trim(self) -> None:
        self._backend.trim()
        trim_heap()

    def usage(self) -> dict[str, int]:
        held = self._backend.memory_usage()
        return {**held, "rss_bytes": resident_bytes(), "bytes_read": self._bytes_read}

    def close(self) -> None:
        # CUDA graphs hold NCCL work, so they must go before the process group does.
        self._backend.close()
        self._opened.close()
        if self._rendezvous:
            self._rendezvous.leave()

    def _advance(self) -> None:
        self.progress += 1
