"""What a model asks of a checkpoint, and the forms in which weights reach a backend."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from snugllm._native import weight_codings
from snugllm.arrays import Array, Floats, Ints

FloatType = Literal["float32", "float16", "bfloat16"]
ScaleType = Literal["float16", "float32"]
Role = Literal["vector", "linear", "embedding", "head", "router", "encoder"]


class Coding(NamedTuple):
    """A row of the table of formats, which stands in Rust: see `matrix/format.rs`."""

    bits: int
    quantized: bool
    middle_code: int
    zero_steps: int


CODINGS = {row[0]: Coding(*row[1:]) for row in weight_codings()}


@dataclass(frozen=True)
class ExpertBank:
    """One layer's experts. Each matrix is named `{prefix}{expert}.{module}.weight`.

    A checkpoint may instead stack them, as `{prefix}gate_up_proj` and `{prefix}down_proj`.
    """

    prefix: str
    """Ends in `experts.`."""
    modules: tuple[str, str, str]
    """Gate, up and down."""
    num_experts: int
    held: range
    """Those of which this rank reads a part."""
    width: int
    hidden_size: int
    interleaved: bool = False
    """In a stack, gate and up outputs alternate."""


@dataclass(frozen=True, slots=True)
class WeightSpec:
    """One rank's part of one checkpoint tensor.

    A matrix is `[outputs, inputs]`. The stored tensor is first viewed as `[stored_shape[0], -1]`,
    so a convolution reads as a matrix, then transposed if asked, then cut to `rows` and `columns`.
    A vector is flattened, cut to `rows`, and always held in float32.

    Roles: `linear` is a decoder projection, `embedding` the token table (and the head, when tied),
    `head` an untied head, `router` what scores experts, and `encoder` any other matrix.
    """

    name: str
    """Unique in the model. Equal to `tensor` unless several specs cut up one tensor."""
    tensor: str
    """The name in the published checkpoint."""
    stored_shape: tuple[int, ...]
    role: Role
    shape: tuple[int, ...]
    """After cutting: `(outputs, inputs)`, or `(length,)` for a vector."""
    rows: tuple[range, ...] | None = None
    """Runs of rows to keep, in order. None keeps all."""
    columns: range | None = None
    transposed: bool = False
    channels_last: bool = False
    """A stored `[outputs, channels, taps]` kernel is read as `[outputs, taps, channels]`."""
    offset: float = 0.0
    """Added to a vector once it is float32: Gemma's norms multiply by 1 + weight."""
    bank: ExpertBank | None = None
    """For an expert's matrix."""


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix is held in memory. Known from config.json alone, so that it can be planned.

    A quantized weight is `(code - zero) * scale`, with a scale and a zero for each run of
    `group_size` columns of a row; the last run may be short. For fp8 it is `e4m3(code) * scale`.
    """

    kind: FloatType | Literal["int8", "int4", "fp8"]
    group_size: int = 0
    """A multiple of 32, or 0 for one group per row."""
    scale_type: ScaleType = "float32"
    has_zeros: bool = False
    """Without stored zeros, the zero is `coding.middle_code`."""
    reordered: bool = False
    """The columns are stored in another order than the inputs: see `WeightReader.column_order`."""

    @property
    def quantized(self) -> bool:
        return CODINGS[self.kind].quantized

    @property
    def coding(self) -> Coding:
        return CODINGS[self.kind]

    def num_groups(self, num_columns: int) -> int:
        return -(-num_columns // self.group_size) if self.group_size else 1

    def row_layout(self, num_columns: int) -> dict[str, tuple[int, str]]:
        """The width and element type of each array that `Slab.packed` leads to."""
        if not self.quantized:
            return {"values": (num_columns, self.kind)}
        num_bytes, groups = -(-num_columns * self.coding.bits // 8), self.num_groups(num_columns)
        layout = {"values": (num_bytes, "uint8"), "scales": (groups, self.scale_type)}
        return layout | {"zeros": (groups, "uint8")} if self.has_zeros else layout


@dataclass(frozen=True)
class Slab:
    """Consecutive rows of a matrix, in a layout that no kernel dictates. Arrays are contiguous."""

    first_row: int
    values: Array
    """`[rows, inputs]`: float32, float16, bfloat16 bits as uint16, or one uint8 code a weight."""
    scales: Floats | None = None
    """`[rows, groups]`, exactly representable in the format's `scale_type`."""
    zeros: Floats | None = None
    """`[rows, groups]`: whole numbers 0..255 for int8, sixteenths 0..255/16 for int4."""

    def packed(self, form: WeightFormat) -> dict[str, Array]:
        """As torch and sharded state hold it: a zero in a byte, or two 4-bit codes, first low."""
        parts = {"values": self.values}
        if form.coding.bits == 4:
            parts["values"] = self.values[:, ::2].copy()
            parts["values"][:, : self.values.shape[1] // 2] |= self.values[:, 1::2] << 4
        if self.scales is not None:
            parts["scales"] = self.scales
        if self.zeros is not None:
            parts["zeros"] = np.rint(self.zeros * form.coding.zero_steps).astype(np.uint8)
        return parts


class WeightReader(Protocol):
    """Streams one rank's weights to a backend."""

    formats: Mapping[str, WeightFormat]
    """The format of every matrix, by `WeightSpec.name`."""

    def vector(self, spec: WeightSpec) -> Floats: ...

    def slabs(self, spec: WeightSpec) -> Iterator[Slab]:
        """The matrix from top to bottom, in bounded pieces.

        Every `first_row` is a multiple of 16. A slab's arrays may be reused for the next one.
        """

    def column_order(self, spec: WeightSpec) -> Ints | None:
        """For a reordered format: stored column `j` multiplies input `order[j]`."""
