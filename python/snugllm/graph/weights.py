"""What a model asks of a checkpoint, and the forms in which weights reach a backend."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from snugllm.arrays import Array, Floats, Ints

FloatType = Literal["float32", "float16", "bfloat16"]
Role = Literal["vector", "linear", "embedding", "head", "encoder"]


@dataclass(frozen=True)
class WeightSpec:
    """One rank's part of one checkpoint tensor.

    A matrix is `[outputs, inputs]`. The stored tensor is first viewed as `[stored_shape[0], -1]`,
    so a convolution reads as a matrix, then transposed if asked, then cut to `rows` and `columns`.
    A vector is flattened, cut to `rows`, and always held in float32.

    Roles: `linear` is a decoder projection, `embedding` the token table (and the head, when tied),
    `head` an untied head, and `encoder` any other matrix.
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


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix is held in memory. Known from config.json alone, so that it can be planned.

    A quantized weight is `(code - zero) * scale`, with a scale and a zero for each run of
    `group_size` columns of a row; the last run may be short. For fp8 it is `e4m3(code) * scale`.
    """

    kind: FloatType | Literal["int8", "int4", "fp8"]
    group_size: int = 0
    """A multiple of 32, or 0 for one group per row."""
    scale_type: Literal["float16", "float32"] = "float32"
    has_zeros: bool = False
    """Without stored zeros, the zero is 8 for int4 and 128 for int8."""
    reordered: bool = False
    """The columns are stored in another order than the inputs: see `WeightReader.column_order`."""

    @property
    def quantized(self) -> bool:
        return self.kind in ("int8", "int4", "fp8")

    def num_groups(self, num_columns: int) -> int:
        return -(-num_columns // self.group_size) if self.group_size else 1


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


class WeightReader(Protocol):
    """Streams one rank's weights to a backend."""

    @property
    def formats(self) -> Mapping[str, WeightFormat]:
        """The format of every matrix, by `WeightSpec.name`."""

    def vector(self, spec: WeightSpec) -> Floats: ...

    def slabs(self, spec: WeightSpec) -> Iterator[Slab]:
        """The matrix from top to bottom, in bounded pieces.

        Every `first_row` is a multiple of 16. A slab's arrays may be reused for the next one.
        """

    def column_order(self, spec: WeightSpec) -> Ints | None:
        """For a reordered format: stored column `j` multiplies input `order[j]`."""
