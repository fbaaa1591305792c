"""Streams one rank's weights out of sharded state. It opens no other rank's files."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing

from snugllm.arrays import Array, Floats, Ints
from snugllm.config import ModelConfig
from snugllm.errors import ModelError
from snugllm.graph.model import Model
from snugllm.graph.weights import Slab, WeightFormat, WeightSpec
from snugllm.weights import storage
from snugllm.weights.sharded.manifest import CURE, Entry, Manifest, checksum, parts_of
from snugllm.weights.sources import Reader, Source, Tensors
from snugllm.weights.tensor_file import StoredTensor, TensorFile


class ShardedSource(Source):
    def __init__(self, config: ModelConfig, manifest: Manifest) -> None:
        self._config, self._manifest = config, manifest
        self.quantization, self.column_alignment = manifest.quantization, manifest.column_alignment

    def formats(self, model: Model) -> dict[str, WeightFormat]:
        entries = self._manifest.entries_for(model, self._config.name)
        return {name: form for name in model.weights if (form := entries[name].format)}

    def open(self, model: Model, num_threads: int, stack: ExitStack) -> Reader:
        config, manifest = self._config, self._manifest
        entries = manifest.entries_for(model, config.name)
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
        tensors = {name: _find(spec, entries[name], files) for name, spec in model.weights.items()}
        return ShardedReader(self.formats(model), tensors, entries)


class ShardedReader(Reader):
    """Every tensor is checked against its CRC as it passes."""

    def __init__(
        self, formats: Mapping[str, WeightFormat], tensors: Tensors, entries: Mapping[str, Entry]
    ) -> None:
        super().__init__(formats, tensors)
        self._entries = entries

    def vector(self, spec: WeightSpec) -> Floats:
        return self._whole(spec, "values")

    def column_order(self, spec: WeightSpec) -> Ints | None:
        return self._whole(spec, "order") if self.formats[spec.name].reordered else None

    def _pieces(self, spec: WeightSpec, form: WeightFormat) -> Iterator[Slab]:
        num_rows, width = spec.shape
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
            yield Slab.unpacked(rows.start, read, form, width)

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


def _find(
    spec: WeightSpec, entry: Entry, files: Mapping[str, TensorFile]
) -> dict[str, StoredTensor]:
    file, found = files[entry.file], {}
    for part, expected in parts_of(spec, entry.format).items():
        tensor = file.tensors.get(name := f"{spec.name}.{part}")
        if tensor is None or (tensor.dtype, tensor.shape) != expected:
            problem = "is missing" if tensor is None else "is not as the manifest describes it"
            raise ModelError(f"{file.path} is damaged: {name} {problem}. {CURE}")
        found[part] = tensor
    return found
