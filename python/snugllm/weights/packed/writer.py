"""Writes one rank's weights as extents, a slab at a time."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from snugllm._native import crc32, pack_panels
from snugllm.graph.extents import Group, aligned, group_matrices
from snugllm.graph.model import Model
from snugllm.graph.weights import Extent, WeightFormat, WeightReader, WeightSpec
from snugllm.weights.packed.manifest import Entry, Rank, cut_of, order_name

MAX_FILE_BYTES = 5 << 30
_VECTOR_EXTENT_BYTES = 256 << 10
# Written pages count against a container's limit until they are on the disk.
_UNSYNCED_BYTES = 32 << 20

Vector = tuple[str, list[object], bytes]
"""Its name, its cut and its values."""
Panels = Callable[[WeightSpec], Iterable[bytes]]
"""A matrix in the kernels' layout, in parts of any size."""


def file_name(rank: int, part: int) -> str:
    return f"rank-{rank}-part-{part}.weights"


def panels_from(reader: WeightReader) -> Panels:
    def panels(spec: WeightSpec) -> Iterator[bytes]:
        for slab in reader.slabs(spec):
            yield pack_panels(reader.formats[spec.name], slab.values.shape, slab)

    return panels


class RankWriter:
    """An extent is never split over files, so one that exceeds the limit gets its own."""

    def __init__(
        self, folder: Path, rank: int, max_file_bytes: int = MAX_FILE_BYTES, forgets: bool = False
    ) -> None:
        """If it `forgets`, the page cache keeps nothing of what it writes."""
        self._folder, self._number = folder, rank
        self._max_file_bytes, self._forgets = max_file_bytes, forgets
        self._file: BinaryIO | None = None
        self._unsynced_bytes = 0
        self._rank = Rank({}, [], {})

    def add_vectors(self, vectors: Iterable[Vector]) -> None:
        """Many share an extent."""
        held = bytearray()
        for name, cut, data in vectors:
            if held and len(held) + len(data) > min(_VECTOR_EXTENT_BYTES, self._max_file_bytes):
                self._add_extent(len(held), len(held), [bytes(held)])
                held.clear()
            self._rank.weights[name] = Entry(len(self._rank.extents), len(held), None, cut)
            held += data
        if held:
            self._add_extent(len(held), len(held), [bytes(held)])

    def add_matrices(
        self, model: Model, formats: Mapping[str, WeightFormat], panels: Panels
    ) -> None:
        for group in group_matrices(model, formats):
            self._note(group, formats)
            parts = (part for spec in group.specs for part in panels(spec))
            self._add_extent(group.num_bytes, group.piece_bytes, parts)

    def finish(self) -> Rank:
        self._sync()
        self.close()
        return self._rank

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # Whatever is unwritten has been given up.
                self._file.close()
        self._file = None

    def _note(self, group: Group, formats: Mapping[str, WeightFormat]) -> None:
        start = 0
        for spec, size in zip(group.specs, group.sizes, strict=True):
            entry = Entry(len(self._rank.extents), start, formats[spec.name], cut_of(spec))
            self._rank.weights[spec.name], start = entry, start + size

    def _add_extent(self, num_bytes: int, piece_bytes: int, parts: Iterable[bytes]) -> None:
        file, sizes = self._file_for(aligned(num_bytes)), self._rank.file_sizes
        offset, checksums, done = file.tell(), [0] * -(-num_bytes // piece_bytes), 0
        for part in parts:
            file.write(part)
            rest = np.frombuffer(part, np.uint8)
            while len(rest):
                piece, within = divmod(done, piece_bytes)
                head, rest = rest[: piece_bytes - within], rest[piece_bytes - within :]
                checksums[piece], done = crc32(head, checksums[piece]), done + len(head)
            self._unsynced_bytes += len(part)
            if self._unsynced_bytes > _UNSYNCED_BYTES:
                self._sync()
        assert done == num_bytes, "the parts do not fill their extent"
        file.write(bytes(aligned(done) - done))
        sizes[file_name(self._number, len(sizes) - 1)] = file.tell()
        self._rank.extents.append(Extent(len(sizes) - 1, offset, num_bytes, piece_bytes, checksums))

    def _file_for(self, num_bytes: int) -> BinaryIO:
        if self._file is None or self._file.tell() + num_bytes > self._max_file_bytes:
            self.finish()
            name = file_name(self._number, len(self._rank.file_sizes))
            self._file = open(self._folder / name, "wb")  # noqa: SIM115
            self._rank.file_sizes[name] = 0
        return self._file

    def _sync(self) -> None:
        self._unsynced_bytes = 0
        if self._file:
            self._file.flush()
            os.fsync(self._file.fileno())
            if self._forgets and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def vectors_from(reader: WeightReader, model: Model) -> Iterator[Vector]:
    """And column orders."""
    for name, spec in model.weights.items():
        if spec.role == "vector":
            yield name, cut_of(spec), reader.vector(spec).astype("<f4").tobytes()
        elif reader.formats[name].reordered:
            order = reader.column_order(spec)
            order = np.arange(spec.shape[1], dtype=np.int32) if order is None else order
            yield order_name(spec), [], order.astype("<i4").tobytes()
