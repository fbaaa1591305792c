"""What every kind of source gives. Its config and tokenizer files come through `ModelConfig`."""

import mmap
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Protocol

import numpy as np

from snugllm.errors import ModelError
from snugllm.graph.model import Model
from snugllm.graph.weights import Slab, WeightFormat, WeightReader, WeightSpec
from snugllm.weights.storage import renumber
from snugllm.weights.tensor_file import RawFile, StoredTensor

STAGING_BYTES = 16 << 20
"""The most that loading holds beside the weights: half for reads, half for decoding them."""
Tensors = Mapping[str, Mapping[str, StoredTensor]]
"""What stores each weight: by `WeightSpec.name`, then by purpose."""


class Reader(WeightReader):
    """An open source. It reads one matrix at a time."""

    def __init__(self, formats: Mapping[str, WeightFormat], tensors: Tensors) -> None:
        self.formats, self._tensors = formats, tensors
        self.on_matrix: Callable[[], object] = lambda: None
        # Mapped rather than allocated: only the pages in use count, and all go back to the OS.
        self._staging = np.frombuffer(mmap.mmap(-1, STAGING_BYTES // 2), np.uint8)

    @property
    def files(self) -> Sequence[RawFile]:
        files = (tensor.file for each in self._tensors.values() for tensor in each.values())
        return list(dict.fromkeys(files))

    @property
    def bytes_read(self) -> int:
        """From disk so far, headers included."""
        return sum(file.bytes_read for file in self.files)

    def stamp(self, exact: bool = False) -> object:
        """Differs once the files have. An `exact` one also differs if they were only moved."""
        states = (file.status() for file in self.files)
        return [
            (it.st_size, it.st_mtime_ns, exact and (it.st_ino, it.st_ctime_ns)) for it in states
        ]

    def require_stamp(self, earlier: object, title: str) -> object:
        """The stamp, which must be the `earlier` one if there was any."""
        if (stamp := self.stamp()) != earlier and earlier is not None:
            raise ModelError(
                f"The weights of {title} have changed on disk since they were loaded. Put the "
                "earlier files back, or create a new engine."
            )
        return stamp

    def close(self) -> None:
        """Lets go of buffers and threads, even if a caller keeps the reader."""
        self._staging = np.empty(0, np.uint8)

    def slabs(self, spec: WeightSpec) -> Iterator[Slab]:
        self.on_matrix()
        return renumber(self._pieces(spec, self.formats[spec.name]))

    @abstractmethod
    def _pieces(self, spec: WeightSpec, form: WeightFormat) -> Iterator[Slab]:
        """The kept rows in order, any number at a time."""


class Source(Protocol):
    """All but `open` is known without the weights, so that a model can be planned first."""

    quantization: str | None
    """The name of the method by which the weights are, or will be, quantized."""
    column_alignment: int | None
    """Where ranks may cut a matrix between inputs: see `Shard.column_alignment`."""
    expert_parallel: bool = False
    """They are saved for ranks that hold whole experts."""

    def formats(self, model: Model) -> dict[str, WeightFormat]:
        """The format of every matrix, by `WeightSpec.name`."""

    def open(self, model: Model, num_threads: int, stack: ExitStack) -> Reader:
        """Downloads what is needed, and accounts for every tensor. `stack` closes the files."""
