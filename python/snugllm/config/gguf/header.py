"""Parses a GGUF file's header. The file is untrusted, so nothing is allocated on its word alone."""

from __future__ import annotations

import math
import struct
from collections.abc import Container
from typing import IO, Any, NamedTuple

import numpy as np

from snugllm.errors import ModelError
from snugllm.record import record

MAGIC = b"GGUF"
# The largest published vocabularies make headers of 16 MiB, and models have 2,000 tensors.
_MOST_BYTES = 128 << 20
_MOST_ENTRIES = 1 << 16
_MOST_ITEMS = 1 << 22
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(enumerate(("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?"))) | {
    10: "<u8",
    11: "<i8",
    12: "<f8",
}
_LENGTH = struct.Struct("<Q")
# A token may be part of a character. A string this long that is no text has a wrong length, and
# mending it would take eight times its bytes.
_LONG = 4096


class BlockType(NamedTuple):
    name: str
    num_weights: int
    num_bytes: int


TYPES = {
    0: BlockType("F32", 1, 4),
    1: BlockType("F16", 1, 2),
    2: BlockType("Q4_0", 32, 18),
    3: BlockType("Q4_1", 32, 20),
    6: BlockType("Q5_0", 32, 22),
    7: BlockType("Q5_1", 32, 24),
    8: BlockType("Q8_0", 32, 34),
    10: BlockType("Q2_K", 256, 84),
    11: BlockType("Q3_K", 256, 110),
    12: BlockType("Q4_K", 256, 144),
    13: BlockType("Q5_K", 256, 176),
    14: BlockType("Q6_K", 256, 210),
    16: BlockType("IQ2_XXS", 256, 66),
    17: BlockType("IQ2_XS", 256, 74),
    18: BlockType("IQ3_XXS", 256, 98),
    19: BlockType("IQ1_S", 256, 50),
    20: BlockType("IQ4_NL", 32, 18),
    21: BlockType("IQ3_S", 256, 110),
    22: BlockType("IQ2_S", 256, 82),
    23: BlockType("IQ4_XS", 256, 136),
    29: BlockType("IQ1_M", 256, 56),
    30: BlockType("BF16", 1, 2),
    34: BlockType("TQ1_0", 256, 54),
    35: BlockType("TQ2_0", 256, 66),
    39: BlockType("MXFP4", 32, 17),
}
_UNREAD_TYPES = {
    **{9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0"},
}


@record
class TensorEntry:
    name: str
    type: BlockType
    shape: tuple[int, ...]
    """In torch's order, so that a row comes last."""
    offset: int
    """From the start of the file."""

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) // self.type.num_weights * self.type.num_bytes


@record
class Header:
    values: dict[str, Any]
    """An array is a list of strings or a numpy array."""
    tensors: dict[str, TensorEntry]
    values_end: int
    """Where the table of tensors begins."""
    file_bytes: int


def read_header(file: IO[bytes], title: str, skipped: Container[str] = ()) -> Header:
    """`file` must be buffered. A `skipped` list of strings comes back as a range."""
    size = file.seek(0, 2)
    file.seek(0)
    return _Parser(file, size, title).header(skipped)


class _Parser:
    def __init__(self, file: IO[bytes], size: int, title: str) -> None:
        self._file, self._size, self._title = file, size, title
        self._end = min(size, _MOST_BYTES)

    def header(self, skipped: Container[str]) -> Header:
        self._check_opening(self._file.read(8))
        num_tensors, num_values = (self._count(_MOST_ENTRIES, "entries") for _ in range(2))
        values: dict[str, Any] = {}
        for _ in range(num_values):
            key = self._new_name(values)
            values[key] = self._value(key, key in skipped)
        values_end = self._file.tell()
        found: dict[str, tuple[BlockType, tuple[int, ...], int]] = {}
        for _ in range(num_tensors):
            name = self._new_name(found)
            found[name] = self._tensor(name)
        alignment = values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("general.alignment is no power of two")
        start = -(-self._file.tell() // alignment) * alignment
        tensors = {
            name: TensorEntry(name, kind, shape, start + offset)
            for name, (kind, shape, offset) in found.items()
        }
        self._check_extents(sorted(tensors.values(), key=lambda each: each.offset))
        return Header(values, tensors, values_end, self._size)

    def _check_opening(self, opening: bytes) -> None:
        version = int.from_bytes(opening[4:], "little")
        if opening == b"version ":
            problem = "is a Git LFS pointer, not the model. Run `git lfs pull`"
        elif len(opening) < 8 and MAGIC.startswith(opening[:4]):
            raise self._truncated("")
        elif not opening.startswith(MAGIC):
            problem = "is not a GGUF file. Check what was downloaded"
        elif version and not version & 0xFFFF:
            problem = "is big-endian. Use the usual, little-endian file"
        elif version not in (2, 3):
            problem = f"has GGUF version {version}, and snugllm reads 2 and 3. Convert it again"
        else:
            return
        raise ModelError(f"{self._title} {problem}.")

    def _check_extents(self, tensors: list[TensorEntry]) -> None:
        end = 0
        for tensor in tensors:
            if tensor.offset < end:
                raise self._damaged(f"the tensor {tensor.name[:100]!r} overlaps another")
            end = tensor.offset + tensor.num_bytes
        if end > self._size:
            raise self._truncated(f" of its {end:,}")

    def _tensor(self, name: str) -> tuple[BlockType, tuple[int, ...], int]:
        rank = self._number("<u4")
        if not 1 <= rank <= 4:
            raise self._damaged(f"the tensor {name[:100]!r} has {rank} dimensions")
        shape = tuple(self._numbers("<u8", rank).tolist())[::-1]
        number, offset = self._number("<u4"), self._number("<u8")
        if (kind := TYPES.get(number)) is None:
            raise ModelError(
                f"The tensor {name[:100]!r} in {self._title} has the type "
                f"{_UNREAD_TYPES.get(number, f'number {number}')}, which snugllm does not read. "
                "Use another quantization of the model, such as Q4_K_M."
            )
        if 0 in shape or shape[-1] % kind.num_weights:
            raise self._damaged(f"{name[:100]!r} is {list(shape)}, not whole {kind.name} blocks")
        return kind, shape, offset

    def _value(self, key: str, skip: bool) -> Any:
        kind = self._number("<u4")
        if kind == _STRING:
            return self._strings(1)[0]
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _ARRAY:
            kind, count = self._number("<u4"), self._count(_MOST_ITEMS, "items in one array")
            if kind == _STRING:
                strings = self._strings(count, skip)
                return range(count) if skip else strings
            if kind in _NUMBERS:
                return self._numbers(_NUMBERS[kind], count)
        raise self._damaged(f"{key[:100]!r} has a value of type {kind}")

    def _new_name(self, known: Container[str]) -> str:
        (name,) = self._strings(1)
        if name in known:
            raise self._damaged(f"it has {name[:100]!r} twice")
        return name

    def _strings(self, count: int, skip: bool = False) -> list[str]:
        # A vocabulary has hundreds of thousands, so this loop keeps its own account of the room.
        read, unpack, room = self._file.read, _LENGTH.unpack, self._end - self._file.tell()
        strings = []
        try:
            for _ in range(count):
                (length,) = unpack(read(8))
                if (room := room - 8 - length) < 0:
                    raise self._overrun()
                text = read(length)
                if not skip:
                    strings.append(text.decode(errors="replace" if length < _LONG else "strict"))
        except UnicodeDecodeError:
            raise self._damaged("a long string is not UTF-8") from None
        except struct.error:
            raise self._overrun() from None
        return strings

    def _count(self, most: int, what: str) -> int:
        if (count := int(self._number("<u8"))) > most:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def _number(self, dtype: str) -> Any:
        return self._numbers(dtype, 1)[0].item()

    def _numbers(self, dtype: str, count: int) -> Any:
        size = np.dtype(dtype).itemsize * count
        if size > self._end - self._file.tell() or len(data := self._file.read(size)) < size:
            raise self._overrun()
        return np.frombuffer(data, dtype)

    def _overrun(self) -> ModelError:
        if self._size > self._end:
            return self._damaged(f"its header runs past the limit of {_MOST_BYTES >> 20} MiB")
        return self._truncated("")

    def _truncated(self, whole: str) -> ModelError:
        where = "" if whole else ", and ends inside its header"
        return ModelError(
            f"{self._title} is truncated: it has {self._size:,}{whole} bytes{where}. "
            "The download was probably cut short. Delete it and fetch it again."
        )

    def _damaged(self, problem: str) -> ModelError:
        return ModelError(f"{self._title} is damaged: {problem}. Delete it and fetch it again.")
