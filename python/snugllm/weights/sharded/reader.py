"""Streams one rank's weights out of sharded state. It opens no other rank's files."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from snugllm.arrays import Array, Floats, Ints
from snugllm.config import ModelConfig
from snugllm.errors import ModelError
from snugllm.graph.model import Model
from snugllm.graph.weights import Slab, WeightFormat, WeightSpec
from snugllm.weights import storage
from snugllm.weights.progress import Progress
from snugllm.weights.reader import STAGING_BYTES
from snugllm.weights.sharded.manifest import CURE, Entry, Manifest, checksum, parts_of, zero_steps
from snugllm.weights.sources.tensor_file import StoredTensor, TensorFile


def saved_formats(model: Model, entries: Mapping[str, Entry]) -> dict[str, WeightFormat]:
    return {name: form for name in model.weights if (form := entries[name].format)}


@contextmanager
def open_sharded_state(
    model: Model, config: ModelConfig, manifest: Manifest
) -> Iterator[ShardedReader]:
    entries = manifest.entries_for(model, config.name)
    with ExitStack() as stack:
        files = {}
        for name in sorted({entries[each].file for each in model.weights}):
            path, size = config.files.first(name), manifest.file_sizes[name]
            if path is None:
                raise ModelError(f"The shard {name} of {config.name} is missing. {CURE}")
            if (found := path.stat().st_size) != size:
                problem = "truncated" if found < size else "damaged"
                raise ModelError(
                    f"{path} is {problem}: it has {found:,} bytes, not {size:,}. {CURE}"
                )
            files[name] = stack.enter_context(closing(TensorFile(path)))
        formats = saved_formats(model, entries)
        progress = Progress(len(formats), wanted=len(manifest.ranks) == 1)
        with closing(ShardedReader(model, entries, formats, files, progress)) as reader:
            yield reader


class ShardedReader:
    """A `WeightReader`. Every tensor is checked against its CRC as it passes."""

    def __init__(
        self,
        model: Model,
        entries: Mapping[str, Entry],
        formats: Mapping[str, WeightFormat],
        files: Mapping[str, TensorFile],
        progress: Progress,
    ) -> None:
        self.formats = formats
        self._entries = entries
        self._files = files
        self._progress = progress
        self._tensors = {name: self._find(spec) for name, spec in model.weights.items()}
        self._staging = np.frombuffer(mmap.mmap(-1, STAGING_BYTES // 2), np.uint8)

    @property
    def bytes_read(self) -> int:
        return sum(file.bytes_read for file in self._files.values())

    def close(self) -> None:
        self._staging = np.empty(0, np.uint8)
        self._progress.close()

    def vector(self, spec: WeightSpec) -> Floats:
        return self._whole(spec, "values")

    def column_order(self, spec: WeightSpec) -> Ints | None:
        return self._whole(spec, "order") if self.formats[spec.name].reordered else None

    def slabs(self, spec: WeightSpec) -> Iterator[Slab]:
        self._progress.advance()
        form, (num_rows, width) = self.formats[spec.name], spec.shape
        tensors = {part: t for part, t in self._tensors[spec.name].items() if part != "order"}
        sums = dict.fromkeys(tensors, 0)
        for rows in storage.row_batches(range(num_rows), width):
            read = {
                part: tensor.read(rows, into=self._staging if part == "values" else None)
                for part, tensor in tensors.items()
            }
            sums = {part: checksum(read[part], sums[part]) for part in sums}
            if rows.stop == num_rows:
                self._verify(spec, sums)
            values, scales, zeros = read["values"], read.get("scales"), read.get("zeros")
            if form.kind == "int4":
                values = np.ascontiguousarray(storage.unpack(values, 4)[:, :width])
            yield Slab(
                rows.start,
                values,
                None if scales is None else scales.astype(np.float32),
                None if zeros is None else np.divide(zeros, zero_steps(form), dtype=np.float32),
            )

    def _find(self, spec: WeightSpec) -> dict[str, StoredTensor]:
        entry = self._entries[spec.name]
        file, found = self._files[entry.file], {}
        for part, expected in parts_of(spec, entry.format).items():
            tensor = file.tensors.get(name := f"{spec.name}.{part}")
            if tensor is None or (tensor.dtype, tensor.shape) != expected:
                problem = "is missing" if tensor is None else "is not as the manifest describes it"
                raise ModelError(f"{file.path} is damaged: {name} {problem}. {CURE}")
            found[part] = tensor
        return found

    def _whole(self, spec: WeightSpec, part: str) -> Array:
        values = self._tensors[spec.name][part].read_all()
        self._verify(spec, {part: checksum(values)})
        return values

    def _verify(self, spec: WeightSpec, sums: Mapping[str, int]) -> None:
        for part, found in sums.items():
            if found != self._entries[spec.name].crc32.get(part):
                tensor = self._tensors[spec.name][part]
                raise ModelError(
                    f"{tensor.file.path} is damaged: {tensor.name} fails its checksum. {CURE}"
                )
