"""Opens packed weights. The native backend takes their files as they are; torch takes rows."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from snugllm._native import crc32, unpack_panels
from snugllm.arrays import Array, Floats, Ints
from snugllm.config import ModelConfig
from snugllm.errors import ModelError
from snugllm.graph.extents import PANEL_ROWS, panel_bytes
from snugllm.graph.model import Model
from snugllm.graph.weights import Slab, Stored, WeightFormat, WeightSpec
from snugllm.weights import storage
from snugllm.weights.packed.manifest import CURE, Manifest, Rank, order_name
from snugllm.weights.sources import Reader, Source
from snugllm.weights.tensor_file import RawFile

_NUMPY_TYPES = {"bfloat16": "uint16"}
_BATCH_BYTES = 2 << 20
_REOPENING = "A running engine takes a new folder only when it wakes or restarts."


class PackedSource(Source):
    def __init__(self, config: ModelConfig, manifest: Manifest) -> None:
        self._config, self._manifest = config, manifest
        self.quantization, self.column_alignment = manifest.quantization, manifest.column_alignment
        self.expert_parallel = manifest.expert_parallel

    def formats(self, model: Model) -> dict[str, WeightFormat]:
        return _formats(model, self._manifest.rank_for(model, self._config.name))

    def open(self, model: Model, num_threads: int, stack: ExitStack) -> Reader:
        rank, title = self._manifest.rank_for(model, self._config.name), self._config.name
        return PackedReader(model, rank, self._config.files.first, title, stack)


class PackedReader(Reader):
    """It opens no other rank's files, and checks every piece. Threads may read at once."""

    def __init__(
        self,
        model: Model,
        rank: Rank,
        find: Callable[[str], Path | None],
        title: str,
        stack: ExitStack,
    ) -> None:
        super().__init__(_formats(model, rank), {})
        self._rank, self._seeking = rank, threading.Lock()
        self._held: dict[int, tuple[tuple[int, int], Array]] = {}
        """Each thread's last piece."""
        paths = [_checked(find(name), name, size, title) for name, size in rank.file_sizes.items()]
        self._files = [stack.enter_context(closing(RawFile(path))) for path in paths]
        places = {name: rank.weights[name][:2] for name in self.formats}
        self.stored = Stored(paths, rank.extents, places, f"{CURE} {_REOPENING}")

    @property
    def files(self) -> list[RawFile]:
        return self._files

    def stamp(self, exact: bool = False) -> object:
        return hash(tuple(each for extent in self._rank.extents for each in extent.checksums))

    def vector(self, spec: WeightSpec) -> Floats:
        return self._read(spec.name, 0, 4 * spec.shape[0]).view("<f4")

    def column_order(self, spec: WeightSpec) -> Ints | None:
        if not self.formats[spec.name].reordered:
            return None
        return self._read(order_name(spec), 0, 4 * spec.shape[1]).view("<i4")

    def rows(self, spec: WeightSpec) -> Iterator[dict[str, Array]]:
        self.on_matrix()
        form = self.formats[spec.name]
        batches = storage.row_batches(
            range(spec.shape[0]), spec.shape[1], 8 * _BATCH_BYTES // form.coding.bits
        )
        return (self._unpack(spec, form, rows) for rows in batches)

    def _pieces(self, spec: WeightSpec, form: WeightFormat) -> Iterator[Slab]:
        for rows in storage.row_batches(range(spec.shape[0]), spec.shape[1]):
            yield Slab.unpacked(rows.start, self._unpack(spec, form, rows), form, spec.shape[1])

    def _unpack(self, spec: WeightSpec, form: WeightFormat, rows: range) -> dict[str, Array]:
        count, width, padded = len(rows), spec.shape[1], len(rows) + -len(rows) % PANEL_ROWS
        start, end = (panel_bytes(form, each, width) for each in (rows.start, rows.stop))
        parts = unpack_panels(form, (count, width), self._read(spec.name, start, end - start))
        layout = zip(form.row_layout(width).items(), filter(len, parts), strict=True)
        return {
            name: part.view(_NUMPY_TYPES.get(kind, kind)).reshape(padded, -1)[:count, :size]
            for (name, (size, kind)), part in layout
        }

    def _read(self, name: str, start: int, num_bytes: int) -> Array:
        entry, out, done = self._rank.weights[name], np.empty(num_bytes, np.uint8), 0
        extent = self._rank.extents[entry.extent]
        if entry.start + start + num_bytes > extent.num_bytes:
            raise ModelError(f"The manifest gives {name} too few bytes. {CURE}")
        while done < num_bytes:
            index, within = divmod(entry.start + start + done, extent.piece_bytes)
            part = self._piece(entry.extent, index)[within : within + num_bytes - done]
            out[done : done + len(part)], done = part, done + len(part)
        return out

    def _piece(self, number: int, index: int) -> Array:
        place, data = self._held.get(thread := threading.get_ident(), (None, np.empty(0)))
        if place != (number, index):
            extent = self._rank.extents[number]
            file, start = self._files[extent.file], index * extent.piece_bytes
            data = np.empty(min(extent.piece_bytes, extent.num_bytes - start), np.uint8)
            with self._seeking:
                file.read_into(extent.offset + start, data.data)
            if [crc32(data, 0)] != extent.checksums[index : index + 1]:
                raise ModelError(
                    f"{file.path} is damaged: the piece at byte {extent.offset + start} fails its "
                    f"checksum. {CURE}"
                )
            self._held[thread] = (number, index), data
        return data


def _formats(model: Model, rank: Rank) -> dict[str, WeightFormat]:
    return {name: form for name in model.weights if (form := rank.weights[name].format)}


def _checked(path: Path | None, name: str, size: int, title: str) -> Path:
    if path is None or not path.is_file():
        raise ModelError(f"The file {name} of {title} is missing. {CURE}")
    if (found := path.stat().st_size) != size:
        problem = "truncated" if found < size else "damaged"
        raise ModelError(f"{path} is {problem}: it has {found:,} bytes, not {size:,}. {CURE}")
    return path
