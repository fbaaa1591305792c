"""The torch backend: loads a model, and queues each step on the device."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from snugllm.arrays import Array, Floats, Ints
from snugllm.backends.interface import BackendSettings, SamplerSettings, Step, StepResult
from snugllm.backends.torch import footprint, layout
from snugllm.backends.torch.devices import Device, open_device
from snugllm.backends.torch.ops import collectives
from snugllm.backends.torch.ops.executor import Executor
from snugllm.backends.torch.rehearsal import rehearse
from snugllm.backends.torch.sampling.history import History
from snugllm.backends.torch.sampling.readout import Readout
from snugllm.backends.torch.step.arrays import awaited_tokens, decoder_arrays
from snugllm.backends.torch.step.graphs import Graphs
from snugllm.backends.torch.step.packing import Packing, upload
from snugllm.backends.torch.step.paging import TABLES
from snugllm.backends.torch.step.rooms import rooms
from snugllm.backends.torch.storage.adapters import Adapters
from snugllm.backends.torch.storage.kv_cache import KVCache
from snugllm.backends.torch.storage.panels import DevicePanels
from snugllm.backends.torch.storage.states import StateSlots
from snugllm.backends.torch.storage.weights import Weights
from snugllm.config.compilation import CompilationConfig, CompilationMode
from snugllm.errors import ConfigError, EngineError
from snugllm.graph.adapters import AdapterSource
from snugllm.graph.model import Model
from snugllm.graph.program import Program
from snugllm.graph.weights import HeldPanels, WeightFormat, WeightReader

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY = (
    "{device} ran out of memory while {doing}. Another process may have taken some, or the plan's "
    "estimates are too low for this model. Lower gpu_memory_utilization, memory_budget or "
    "max_num_batched_tokens, or set enforce_eager=True."
)


@dataclass
class _Loaded:
    weights: Weights
    caches: list[KVCache]
    states: StateSlots
    executor: Executor
    tokens: Tensor
    """The last step's samples, on the device."""
    graphs: Graphs | None = None
    readout: Readout | None = None


class TorchBackend:
    """A `Backend`. The ranks of a sharded model must all be given the same calls, in order.

    Only the first rank samples: the others' results have its tokens, and no logprobs.
    """

    def __init__(
        self, model: Model, settings: BackendSettings, device: Device | None = None
    ) -> None:
        self._model = model
        self._settings = settings
        self._device = device or open_device(settings)
        self._sharded = collectives.is_sharded(model)
        self._histories: dict[int, History] = {}
        self._loaded: _Loaded | None = None
        self._others_bytes = 0
        self._working_bytes = footprint.working_bytes(model, settings)

    @property
    def overlaps(self) -> bool:
        return self._device.asynchronous

    def load(self, weights: WeightReader) -> None:
        self.unload()
        try:
            with self._working("loading", ConfigError):
                self._others_bytes = self._device.reserved_bytes()
                self._loaded = self._load(weights)
        except BaseException:
            self._device.release()
            raise

    def unload(self) -> None:
        if self._loaded:
            with self._device.active():
                try:
                    if self._loaded.readout:
                        self._loaded.readout.result()
                finally:
                    self._loaded = None
                self._device.release()

    def held_format(self, form: WeightFormat) -> WeightFormat:
        return layout.held_format(form, self._settings.dtype)

    def panels(self) -> dict[str, HeldPanels]:
        weights, specs = self._require_loaded().weights, self._model.weights.values()
        return {it.name: DevicePanels(weights, it) for it in specs if it.role != "vector"}

    def load_adapter(self, slot: int, adapter: AdapterSource) -> None:
        adapters = self._require_loaded().executor.adapters
        assert adapters
        with self._working("loading an adapter"):
            adapters.load(slot, adapter.factors(self._model))

    def add_sequence(self, sequence: int, settings: SamplerSettings) -> None:
        self._histories[sequence] = History(settings, self._model.vocab_size)

    def remove_sequence(self, sequence: int) -> None:
        self._histories.pop(sequence, None)

    def encode(self, encoder: str, inputs: Mapping[str, Array]) -> Floats | None:
        loaded, program = self._require_loaded(), self._model.encoders[encoder]
        declared = program.inputs
        arrays = {name: inputs[name] for name in declared}
        num_rows = {each.rows.name: len(inputs[name]) for name, each in declared.items()}
        needed_bytes = footprint.activation_bytes(program, num_rows, self._settings.dtype)
        for group, cache in enumerate(loaded.caches):
            if f"slots.{group}" in arrays:
                cache.note_written(arrays[f"slots.{group}"])
        with self._working("encoding media"):
            self._device.reserve(max(self._working_bytes, needed_bytes))
            out = loaded.executor.run(program, upload(arrays, self._device), arrays)
            return None if out is None else out.cpu().float().contiguous().numpy()

    def submit(self, step: Step) -> Callable[[], StepResult]:
        loaded, model, settings = self._require_loaded(), self._model, self._settings
        if loaded.readout:
            # A history can lack only its newest token, from the last step.
            loaded.readout.read_before()
        histories = None
        if not self._sharded or collectives.is_first_rank():
            histories = [self._histories[each] for each in step.batch.sample_sequences]
        readout = Readout(step, histories, model.vocab_size, settings.logits_rows, self._device)
        room = loaded.graphs.room_for(step) if loaded.graphs else None
        arrays = decoder_arrays(model, settings, step, room)
        outside = readout.arrays | awaited_tokens(arrays)
        arrays |= outside
        for cache, slots in zip(loaded.caches, step.batch.slots, strict=True):
            cache.note_written(slots)
        if model.state_floats:
            loaded.states.note_written(step.batch.state_writes)

        with self._working("running a step"):
            self._device.reserve(self._working_bytes)
            packing = Packing(arrays)
            words = packing.upload(arrays, self._device)
            uploaded = packing.views(words, ["token_ids", *outside] if room else None)
            if "awaited" in uploaded:
                places, sources = uploaded["awaited"].unbind()
                uploaded["token_ids"].index_add_(0, places, loaded.tokens.index_select(0, sources))
            if loaded.graphs and room:
                hidden = loaded.graphs.replay(room, words.narrow(0, 0, packing.end_of(TABLES)))
            else:
                program = model.drafter if step.drafts and model.drafter else model.decoder
                hidden = _output(loaded.executor, program, uploaded)
            head = partial(self._head, loaded.executor)
            loaded.tokens = readout.launch(hidden, head, uploaded, loaded.tokens, self._sharded)
        readout.before, loaded.readout = loaded.readout, readout
        return readout.result

    def recover(self) -> None:
        loaded = self._require_loaded()
        loaded.readout = None
        with self._working("recovering from a failed step"):
            # This waits for the device, and so raises if a kernel's fault has poisoned it.
            loaded.tokens.new_zeros(1).cpu()
            self._device.trim()

    def release_blocks(self, group: int, blocks: Ints) -> None:
        if self._loaded:
            self._loaded.caches[group].release(blocks)

    def release_states(self, slots: Ints) -> None:
        if self._loaded:
            self._loaded.states.release(slots)

    def trim(self) -> None:
        with self._device.active():
            self._device.trim()

    def memory_usage(self) -> Mapping[str, int]:
        """On CUDA, `activation_bytes` is all else that torch's allocator took since loading."""
        weights_bytes = kv_bytes = rest = 0
        if loaded := self._loaded:
            weights_bytes = loaded.weights.num_bytes
            kv_bytes = sum(cache.num_bytes for cache in loaded.caches) + loaded.states.num_bytes
            rest = self._device.reserved_bytes() - self._others_bytes - weights_bytes - kv_bytes
        return {
            "weights_bytes": weights_bytes,
            "kv_cache_bytes": kv_bytes,
            "activation_bytes": max(rest, 0),
        }

    def close(self) -> None:
        self._histories.clear()
        self.unload()

    def _load(self, reader: WeightReader) -> _Loaded:
        model, settings, device = self._model, self._settings, self._device
        compilation = settings.compilation or CompilationConfig()
        weights = Weights(model, reader, device, settings.dtype, settings.offload_bytes)
        caches = [
            KVCache(group, num_blocks, settings, device)
            for group, num_blocks in zip(model.kv_groups, settings.num_blocks, strict=True)
        ]
        dtype, mode = getattr(torch, settings.dtype), compilation.mode or CompilationMode.NONE
        states = StateSlots(settings.state_slots, model.state_floats, device)
        executor = Executor(model.programs, weights, caches, states, device, dtype, mode)
        if model.adapters:
            executor.adapters = Adapters(model.adapters, model.decoder, device, dtype)
            weights.num_bytes += executor.adapters.num_bytes
        loaded = _Loaded(weights, caches, states, executor, device.empty((0,), torch.int32))
        if device.compiles and not model.pools:
            logger.info("Compiling kernels for %s. Later starts find them cached.", device.where)
            rehearse(model, settings, executor, device)
        if captured := rooms(settings):
            logger.info("Capturing whole steps as %d CUDA graphs.", len(captured))
            decode = partial(_output, executor, model.decoder)
            loaded.graphs = Graphs(model, settings, captured, device, decode)
        # Shows now that the working space is there. The thread that runs steps takes it again.
        device.reserve(self._working_bytes)
        device.trim()
        return loaded

    def _head(self, executor: Executor, hidden: Tensor) -> Tensor:
        return _output(executor, self._model.head, {"hidden": hidden})

    def _require_loaded(self) -> _Loaded:
        if self._loaded is None:
            raise EngineError("The model is not loaded. If the engine is asleep, call wake_up().")
        return self._loaded

    @contextmanager
    def _working(self, doing: str, failure: type[Exception] = EngineError) -> Iterator[None]:
        try:
            with self._device.active():
                yield
        except torch.OutOfMemoryError as error:
            raise failure(_OUT_OF_MEMORY.format(device=self._device.where, doing=doing)) from error


def _output(executor: Executor, program: Program, inputs: Mapping[str, Tensor]) -> Tensor:
    out = executor.run(program, inputs)
    assert out is not None
    return out
