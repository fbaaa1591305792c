"""Reads rectangles of tensors from a safetensors file.

The safetensors library maps the file, and every page read through a map counts as resident beside
the packed copy. Plain reads into one small buffer do not, and they fetch a rank's slice alone.
"""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from snugllm.arrays import Array
from snugllm.errors import ModelError
from snugllm.record import record

NUMPY_TYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "F8_E4M3": "u1",
    "I64": "<i8",
    "I32": "<i4",
    "I8": "i1",
    "U8": "u1",
}
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the weights. Run `git lfs pull`",
    b"GGUF": "is a GGUF file. Give the file itself as the model",
    b"PK\x03\x04": "holds pickled weights, which are never loaded. Convert them to safetensors",
}


@record
class StoredTensor:
    """One tensor of a file, seen as a matrix of `shape[0]` rows."""

    file: RawFile
    name: str
    dtype: str
    """As safetensors spells it. BF16 is read as uint16 and F8_E4M3 as uint8."""
    shape: tuple[int, ...]
    offset: int

    def read_all(self) -> Array:
        values = np.empty(math.prod(self.shape), NUMPY_TYPES[self.dtype])
        self.file.read_into(self.offset, values.view(np.uint8).data)
        return values.reshape(self.shape)

    def read(self, rows: range, columns: range | None = None, into: Array | None = None) -> Array:
        """Reads only the bytes asked for, into the front of the uint8 array `into` if it fits."""
        width = math.prod(self.shape[1:])
        columns = range(width) if columns is None else columns
        dtype = np.dtype(NUMPY_TYPES[self.dtype])
        run_bytes, row_bytes = len(columns) * dtype.itemsize, width * dtype.itemsize
        size = len(rows) * run_bytes
        buffer = into[:size] if into is not None and size <= len(into) else np.empty(size, np.uint8)
        start = self.offset + rows.start * row_bytes + columns.start * dtype.itemsize
        view = buffer.data
        if run_bytes == row_bytes:
            self.file.read_into(start, view)
        else:
            for i in range(len(rows)):
                self.file.read_into(start + i * row_bytes, view[i * run_bytes :][:run_bytes])
        return buffer.view(dtype).reshape(len(rows), len(columns))


class RawFile:
    """An open file of weights, whose failures are explained."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.bytes_read = 0
        try:
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._unreadable(error) from error

    def close(self) -> None:
        self._file.close()

    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def read_into(self, offset: int, view: memoryview) -> None:
        try:
            self._file.seek(offset)
            while view:
                count = self._file.readinto(view)
                if not count:
                    raise self._damaged("was cut short while it was being read")
                self.bytes_read += count
                view = view[count:]
        except OSError as error:
            raise self._unreadable(error) from error

    def _damaged(self, problem: str) -> ModelError:
        # In the hub cache the path is a link, and deleting that alone would keep the bad copy.
        target = f" (and {self.path.resolve()})" if self.path.is_symlink() else ""
        return ModelError(f"{self.path} {problem}. Delete it{target} and fetch it again.")

    def _unreadable(self, error: OSError) -> ModelError:
        return ModelError(
            f"Cannot read {self.path}: {error.strerror}. Check the file and its permissions."
        )


class TensorFile(RawFile):
    """A safetensors file whose header has been checked against its size."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self.tensors = self._read_header()
        except BaseException:
            self.close()
            raise

    def _read_header(self) -> dict[str, StoredTensor]:
        size = self.status().st_size
        opening = self._file.read(32)
        header_bytes = int.from_bytes(opening[:8], "little")
        if size < 8 or header_bytes > min(size - 8, _MAX_HEADER_BYTES):
            for signature, problem in _OTHER_FORMATS.items():
                if opening.startswith(signature):
                    raise ModelError(f"{self.path} {problem}.")
            raise self._damaged(f"is truncated or is not a safetensors file ({size:,} bytes)")
        text = bytearray(header_bytes)
        self.read_into(8, memoryview(text))
        start = 8 + header_bytes
        try:
            entries = json.loads(text)
            entries.pop("__metadata__", None)
            tensors = {name: self._parse(name, entry, start) for name, entry in entries.items()}
            end = start + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self._damaged(f"has a damaged header ({error})") from error
        if size < end:
            raise self._damaged(f"is truncated: it has {size:,} of its {end:,} bytes")
        return tensors

    def _parse(self, name: str, entry: dict[str, Any], start: int) -> StoredTensor:
        dtype, shape, (first, last) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if not all(isinstance(each, int) and each >= 0 for each in (*shape, first, last)):
            raise ValueError(f"{name} has an impossible shape or offset")
        known = NUMPY_TYPES.get(dtype)
        if known and last - first != math.prod(shape) * np.dtype(known).itemsize:
            raise ValueError(f"the size of {name} does not match its shape")
        return StoredTensor(self, name, dtype, shape, start + first)
