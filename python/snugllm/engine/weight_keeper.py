"""Gives a backend its weights: from the cache where it can, and at each load the same ones."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

from snugllm.config.sharded import PACKED
from snugllm.config.sizes import format_size
from snugllm.errors import ConfigError, ModelError
from snugllm.graph.footprint import weight_bytes
from snugllm.weights import find_source, open_weights
from snugllm.weights.packed import keys
from snugllm.weights.packed.cache import FOLDER_SETTING, Held, WeightCache, is_in_memory
from snugllm.weights.packed.manifest import Manifest, read_manifest
from snugllm.weights.packed.reader import PackedReader
from snugllm.weights.packed.writer import Panels, RankWriter, panels_from, vectors_from

if TYPE_CHECKING:
    from snugllm.backends.interface import BackendSettings, LocalBackend
    from snugllm.config import EngineArgs, ModelConfig
    from snugllm.graph.model import Model
    from snugllm.graph.weights import WeightFormat, WeightSpec
    from snugllm.weights.sources import Reader

logger = logging.getLogger(__name__)

# A smaller model loads from its source in no time.
SMALLEST_CACHED_BYTES = 32 << 20
_PART_BYTES = 2 << 20
# The wait before an entry is filled, and between its parts while the engine has work.
_FIRST_PAUSE_SECONDS, _PAUSE_SECONDS = 0.5, 0.1


class WeightKeeper:
    def __init__(
        self, model: Model, config: ModelConfig, args: EngineArgs, settings: BackendSettings
    ) -> None:
        self._model, self._config = model.as_traced, config
        self._args, self._settings = args, settings
        self._stamp: object = None
        self._entry: Held | None = None
        self._filler: threading.Thread | None = None
        self._hurry = threading.Event()
        self.engine_is_busy = False

    def load(self, backend: LocalBackend) -> None:
        if self._entry and self._entry.is_held and self._load_entry(backend):
            return
        self._entry = None
        with open_weights(
            self._model, self._config, self._args, self._settings.num_threads
        ) as reader:
            self._stamp = reader.require_stamp(self._stamp, self._config.name)
            if self._is_cached(reader):
                self._load_through_cache(backend, reader)
            else:
                backend.load(reader)

    @property
    def has_lost_entry(self) -> bool:
        """The entry in use has proved damaged, so the next load takes the source."""
        return self._entry is not None and not self._entry.is_held

    def require_same_source(self) -> None:
        """Raises if its files have changed since they were first opened."""
        with open_weights(self._model, self._config, self._args, 1) as reader:
            self._stamp = reader.require_stamp(self._stamp, self._config.name)

    def finish(self) -> None:
        """Completes an entry that is being filled, which until then keeps the weights in memory."""
        self._hurry.set()
        if self._filler and self._filler is not threading.current_thread():
            self._filler.join()
        self._filler = None

    def close(self) -> None:
        self.finish()
        if self._entry:
            self._entry.close()
        self._entry = None

    def _is_cached(self, reader: Reader) -> bool:
        if reader.stored or not self._args.weight_cache:
            return False
        is_worth_it = (
            self._args.load_format != "dummy" and self._size(reader) >= SMALLEST_CACHED_BYTES
        )
        if is_worth_it and self._settings.backend == "torch":
            # It cannot map an entry: floats load as quickly from their source, and in RAM an entry
            # would be a second copy.
            is_quantized = any(each.quantized for each in reader.formats.values())
            return is_quantized and not is_in_memory(WeightCache().folder)
        return is_worth_it or self._settings.paging is not None

    def _size(self, reader: Reader) -> int:
        weights = self._model.weights.items()
        return sum(weight_bytes(spec, reader.formats.get(name)) for name, spec in weights)

    def _load_through_cache(self, backend: LocalBackend, reader: Reader) -> None:
        cache, is_paged = WeightCache(), self._settings.paging is not None
        planned = find_source(self._config, self._args).formats(self._model)
        key = keys.model_key(self._model, planned, self._config, self._args, self._settings.backend)
        name = keys.entry_name(key, reader.stamp(exact=True))
        self._entry = cache.find(name)
        if self._entry and self._load_entry(backend):
            return
        # An entry in RAM must be the weights' only copy.
        if is_paged or is_in_memory(cache.folder):
            self._pack(cache, name, reader, is_paged)
            if self._entry and self._load_entry(backend):
                return
            if is_paged:
                raise _no_cache(cache, f"it has no room for {format_size(self._size(reader))}")
            return backend.load(reader)
        stamp = reader.stamp(exact=True)
        backend.load(reader)
        if reader.stamp(exact=True) == stamp:
            self._fill_behind(cache, name, reader, backend)

    def _load_entry(self, backend: LocalBackend) -> bool:
        """A damaged entry is removed, so that the source takes its place."""
        assert self._entry is not None
        entry = self._entry
        try:
            rank = read_manifest(entry.path / PACKED).rank_for(self._model, str(entry.path))
            with ExitStack() as stack:
                reader = PackedReader(
                    self._model, rank, entry.path.joinpath, str(entry.path), stack
                )
                assert reader.stored is not None
                cure = "It is removed from the weight cache, and will be packed again."
                reader.stored = reader.stored._replace(cure=cure, on_damage=entry.discard)
                backend.load(stack.enter_context(closing(reader)))
        except ModelError as error:
            logger.warning("An entry of the weight cache is damaged, and is made anew: %s", error)
            entry.discard()
            self._entry = None
        return self._entry is not None

    def _pack(self, cache: WeightCache, name: str, reader: Reader, is_paged: bool) -> None:
        held = None
        try:
            held = cache.begin(name, self._size(reader), is_needed=is_paged)
            if held:
                logger.info("Packing the weights into %s. Only this start waits.", cache.folder)
                stamp = reader.stamp(exact=True)
                with closing(RankWriter(held.path, 0, forgets=is_paged)) as writer:
                    writer.add_vectors(vectors_from(reader, self._model))
                    self._complete(held, writer, reader.formats, panels_from(reader))
                if reader.stamp(exact=True) != stamp:
                    raise ModelError(f"{self._config.name} changed while it was read. Start again.")
        except BaseException as error:
            if held:
                held.discard()
            if not isinstance(error, OSError):
                raise
            if is_paged:
                raise _no_cache(cache, error.strerror or str(error)) from None
        else:
            self._entry = held or cache.find(name)

    def _complete(
        self, held: Held, writer: RankWriter, formats: Mapping[str, WeightFormat], panels: Panels
    ) -> None:
        writer.add_matrices(self._model, formats, panels)
        config, method = self._config, self._args.quantization
        manifest = Manifest(config.name, config.dtype, method, 1, False, [writer.finish()])
        manifest.write(held.path / PACKED)
        held.publish()

    def _fill_behind(
        self, cache: WeightCache, name: str, reader: Reader, backend: LocalBackend
    ) -> None:
        """Copies the backend's own matrices, on a thread that the interpreter waits for."""
        in_memory, num_bytes = backend.panels(), self._size(reader)
        formats = {name: backend.held_format(form) for name, form in reader.formats.items()}
        vectors = list(vectors_from(reader, self._model))

        def panels(spec: WeightSpec) -> Iterator[bytes]:
            start = 0
            while part := in_memory[spec.name].read(start, _PART_BYTES):
                if self.engine_is_busy and threading.main_thread().is_alive():
                    self._hurry.wait(_PAUSE_SECONDS)
                start += len(part)
                yield part

        def fill() -> None:
            held = None
            self._hurry.wait(_FIRST_PAUSE_SECONDS)
            try:
                if held := cache.begin(name, num_bytes, is_needed=False):
                    with closing(RankWriter(held.path, 0)) as writer:
                        writer.add_vectors(vectors)
                        self._complete(held, writer, formats, panels)
                    self._entry = held
            except OSError as error:
                logger.info("The weight cache in %s was not filled: %s.", cache.folder, error)
                if held:
                    held.discard()
            finally:
                in_memory.clear()

        self._hurry.clear()
        filler = threading.Thread(target=fill, name="snugllm-cache", daemon=False)
        with suppress(RuntimeError):  # There is no room for a thread.
            filler.start()
            self._filler = filler


def _no_cache(cache: WeightCache, reason: str) -> ConfigError:
    return ConfigError(
        f"Paged weights are packed into {cache.folder}, but {reason}. Make room there, or set "
        f"{FOLDER_SETTING} to another folder."
    )
