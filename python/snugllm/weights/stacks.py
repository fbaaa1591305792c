"""Presents tensors that stack a layer's experts as if each expert had its own.

So schemes, the quantizer and sharded state know of one layout only.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from snugllm.arrays import Array
from snugllm.graph.weights import ExpertBank
from snugllm.record import record
from snugllm.weights.storage import bad_tensor
from snugllm.weights.tensor_file import NUMPY_TYPES, StoredTensor

# What follows a bank's prefix. A suffix marks a stack's biases, scales or packed codes.
_MEMBER = re.compile(r"(?P<expert>\d+)\..*|(?P<stack>gate_up_proj|down_proj)(?P<suffix>_\w+)?")
_GATE, _UP, _DOWN = range(3)
_BAND_BYTES = 4 << 20
_CURE = "Check that config.json and hf_overrides describe these weights"


class Share(NamedTuple):
    """Which part of a stack one expert's tensor is."""

    bank: ExpertBank
    expert: int
    module: int


@dataclass
class _Band:
    """The rows that were last turned upright. Each row is spread over the whole stored matrix."""

    key: tuple[object, ...] = ()
    rows: range = range(0)
    values: Array = field(default_factory=lambda: np.empty(0))


@record
class _Scattered(StoredTensor):
    """Its rows are the `outputs` of `whole`: rows, or with a `band`, columns."""

    whole: StoredTensor
    outputs: range
    band: _Band | None

    def read_all(self) -> Array:
        return self.read(range(len(self.outputs))).reshape(self.shape)

    def read(self, rows: range, columns: range | None = None, into: Array | None = None) -> Array:
        band, step = self.band, self.outputs.step
        if band is None:
            return self.whole.read(self._span(rows), columns, into)[::step].copy()
        columns = range(self.whole.shape[0]) if columns is None else columns
        key = (self.name, columns)
        if band.key != key or rows.start < band.rows.start or rows.stop > band.rows.stop:
            row_bytes = step * len(columns) * np.dtype(NUMPY_TYPES[self.dtype]).itemsize
            count = max(_BAND_BYTES // row_bytes // len(rows), 1) * len(rows)
            wanted = range(len(self.outputs))[rows.start : rows.start + count]
            band.key, band.values = (), np.empty(0)
            band.values = self.whole.read(columns, self._span(wanted), into)[:, ::step].T.copy()
            band.key, band.rows = key, wanted
        return band.values[rows.start - band.rows.start :][: len(rows)].copy()

    def _span(self, rows: range) -> range:
        return range(self.outputs[rows.start], self.outputs[rows.stop - 1] + 1)


class Stacks:
    def __init__(self, banks: Iterable[ExpertBank]) -> None:
        self._banks = {bank.prefix: bank for bank in banks}
        self._band = _Band()

    def names(self, name: str) -> dict[str, Share | None]:
        """What this rank knows a tensor as. The experts of other ranks are left out."""
        head, marker, rest = name.rpartition("experts.")
        bank = self._banks.get(head + marker)
        if not bank or not (member := _MEMBER.fullmatch(rest)):
            return {name: None}
        if member["expert"]:
            expert = int(member["expert"])
            return {name: None} if expert in bank.held or expert >= bank.num_experts else {}
        ending = "bias" if member["suffix"] == "_bias" else f"weight{member['suffix'] or ''}"
        modules = (_DOWN,) if member["stack"] == "down_proj" else (_GATE, _UP)
        return {
            f"{bank.prefix}{expert}.{bank.modules[module]}.{ending}": Share(bank, expert, module)
            for expert in bank.held
            for module in modules
        }

    def cut(
        self, stack: StoredTensor, share: Share, find: Callable[[str], StoredTensor | None]
    ) -> StoredTensor:
        """`find` gives a stack by its published name."""
        bank, expert, module = share
        if stack.shape[:1] != (bank.num_experts,) or stack.dtype not in NUMPY_TYPES:
            problem = f"is {stack.dtype} {list(stack.shape)}, not {bank.num_experts} experts"
            raise bad_tensor(stack, problem, _CURE)
        shape, item_bytes = stack.shape[1:] or (1,), np.dtype(NUMPY_TYPES[stack.dtype]).itemsize
        name = f"{stack.name} (expert {expert}'s {bank.modules[module]})"
        offset = stack.offset + expert * math.prod(shape) * item_bytes
        whole = replace(stack, name=name, shape=shape, offset=offset)
        transposed = len(shape) == 2 and _is_transposed(bank, find)
        length, *rest = shape[::-1] if transposed else shape
        outputs = range(length)
        # One scale may serve both the gate and the up projection.
        if module != _DOWN and length != 1:
            if not _parts_evenly(bank, length):
                problem = f"has shape {list(stack.shape)}, unfit for experts {bank.width} wide"
                raise bad_tensor(stack, problem, _CURE)
            half = length // 2
            outputs = outputs[module::2] if bank.interleaved else outputs[module * half :][:half]
        shape = (len(outputs), *rest)
        if transposed or outputs.step > 1:
            band = self._band if transposed else None
            return _Scattered(stack.file, name, stack.dtype, shape, offset, whole, outputs, band)
        offset += outputs.start * math.prod(rest) * item_bytes
        return replace(whole, shape=shape, offset=offset)


def _parts_evenly(bank: ExpertBank, length: int) -> bool:
    """Whether `length` rows, or blocks of rows, fall apart between the gate and up outputs."""
    block_rows, rest = divmod(2 * bank.width, length or 1)
    blocks_fit = not bank.interleaved and block_rows.bit_count() == 1 and length % 2 == 0
    return length > 0 and not rest and (block_rows == 1 or blocks_fit)


def _is_transposed(bank: ExpertBank, find: Callable[[str], StoredTensor | None]) -> bool:
    """Whether inputs come before outputs. The two stacks cannot both be square, so one tells."""
    name, shape = "gate_up_proj", (bank.hidden_size, 2 * bank.width)
    if shape[0] == shape[1]:
        name, shape = "down_proj", (bank.width, bank.hidden_size)
    stack = find(bank.prefix + name)
    return stack is not None and stack.shape[1:] == shape
