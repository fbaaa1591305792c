"""What a model asks of a checkpoint, and the forms in which weights reach a backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np

from snugllm._native import multiplier_bytes, weight_codings
from snugllm.arrays import Array, Floats, Ints
from snugllm.graph.bits import pack_bits, unpack_bits
from snugllm.record import record

FloatType = Literal["float32", "float16", "bfloat16"]
CodeType = Literal["fp8", "int8", "int6", "int5", "int4", "int3", "int2", "table4"]
ScaleType = Literal["float16", "float32", "exponent"]
"""An exponent is a byte `e` that stands for 2^(e - 128)."""
Role = Literal["vector", "linear", "embedding", "head", "router", "encoder"]


class Coding(NamedTuple):
    """A row of the table of formats, which stands in Rust: see `matrix/format.rs`."""

    bits: int
    quantized: bool
    middle_code: int
    zero_steps: int


CODINGS = {row[0]: Coding(*row[1:]) for row in weight_codings()}


@record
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


@record
class WeightFormat:
    """How a matrix is held in memory. Known from config.json alone, so that it can be planned.

    Each run of `group_size` columns of a row has a scale, and perhaps a zero or an offset. The last
    run may be short. `Format` in `matrix/format.rs` says what weight a code stands for.
    """

    kind: FloatType | CodeType
    group_size: int = 0
    """A multiple of 32, or 0 for one group per row."""
    scale_type: ScaleType = "float32"
    has_zeros: bool = False
    """Without stored zeros, the zero is `coding.middle_code`."""
    reordered: bool = False
    """The columns are stored in another order than the inputs: see `WeightReader.column_order`."""
    has_offsets: bool = False
    subgroup_size: int = 0
    """Columns that share a whole multiplier of their group's scale, and of its offset."""
    table: tuple[int, ...] | None = None
    """The 16 levels of `table4`."""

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
        groups = self.num_groups(num_columns)
        layout = {
            "values": (-(-num_columns * self.coding.bits // 8), "uint8"),
            "scales": (groups, "uint8" if self.scale_type == "exponent" else self.scale_type),
            "zeros": (groups * self.has_zeros, "uint8"),
            "offsets": (groups * self.has_offsets, "float16"),
            "multipliers": (groups * multiplier_bytes(self), "uint8"),
        }
        return {name: part for name, part in layout.items() if part[0]}


@record
class Slab:
    """Consecutive rows of a matrix, in a layout that no kernel dictates. Arrays are contiguous."""

    first_row: int
    values: Array
    """`[rows, inputs]`: float32, float16, bfloat16 bits as uint16, or one uint8 code a weight."""
    scales: Floats | None = None
    """`[rows, groups]`, exactly representable in the format's `scale_type`."""
    zeros: Floats | None = None
    """`[rows, groups]`: from 0 to 255 units of `1 / coding.zero_steps`."""
    offsets: Floats | None = None
    """`[rows, groups]`, exactly representable in float16."""
    multipliers: Array | None = None
    """uint8 `[rows, groups * multiplier_bytes]`, as they are stored."""

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}

    @property
    def value_bytes(self) -> Array:
        return self.values.view(np.uint8)

    def packed(self, form: WeightFormat) -> dict[str, Array]:
        """As torch holds it: codes end to end from the lowest bit of each row."""
        parts = self.arrays
        if form.quantized:
            parts["values"] = pack_bits(self.values, form.coding.bits)
        if form.scale_type == "exponent":
            parts["scales"] = (np.frexp(parts["scales"])[1] + 127).astype(np.uint8)
        if self.zeros is not None:
            parts["zeros"] = np.rint(self.zeros * form.coding.zero_steps).astype(np.uint8)
        return parts

    @staticmethod
    def unpacked(
        first_row: int, parts: Mapping[str, Array], form: WeightFormat, num_columns: int
    ) -> "Slab":
        """The reverse of `packed`."""
        arrays = dict(parts)
        if form.quantized:
            arrays["values"] = unpack_bits(parts["values"], form.coding.bits)[:, :num_columns]
            arrays["scales"] = scale_values(parts["scales"])
        if form.has_zeros:
            arrays["zeros"] = np.divide(parts["zeros"], form.coding.zero_steps, dtype=np.float32)
        if form.has_offsets:
            arrays["offsets"] = parts["offsets"].astype(np.float32)
        return Slab(first_row, **{name: np.ascontiguousarray(it) for name, it in arrays.items()})


def scale_values(stored: Array) -> Floats:
    """Scales of any `ScaleType`, in float32."""
    if stored.dtype == np.uint8:
        stored = np.ldexp(1.0, stored.astype(np.int32) - 128)
    return stored.astype(np.float32)


class Extent(NamedTuple):
    """A run of bytes in a packed file, cut into pieces that each have a CRC-32."""

    file: int
    offset: int
    num_bytes: int
    piece_bytes: int
    checksums: list[int]


class Stored(NamedTuple):
    """Files that hold a rank's matrices in the native kernels' layout."""

    paths: Sequence[Path]
    extents: Sequence[Extent]
    places: Mapping[str, tuple[int, int]]
    """Each matrix's extent, and its first byte there."""
    cure: str
    """What to tell the user if they prove damaged, after calling `on_damage`."""
    on_damage: Callable[[], None] = lambda: None


class HeldPanels(Protocol):
    """A loaded matrix in the native kernels' layout. It outlives its backend, on any thread."""

    def read(self, start: int, most_bytes: int) -> bytes:
        """The next bytes, or none at the end. `start` is where an earlier read stopped, or 0."""


class WeightReader(Protocol):
    """Streams one rank's weights to a backend."""

    formats: Mapping[str, WeightFormat]
    """The format of every matrix, by `WeightSpec.name`."""
    stored: Stored | None = None

    def vector(self, spec: WeightSpec) -> Floats: ...

    def slabs(self, spec: WeightSpec) -> Iterator[Slab]:
        """The matrix from top to bottom, in bounded pieces.

        Every `first_row` is a multiple of 16. A slab's arrays may be reused for the next one.
        """

    def rows(self, spec: WeightSpec) -> Iterator[dict[str, Array]]:
        """The same, as `Slab.packed` gives it."""
        return (slab.packed(self.formats[spec.name]) for slab in self.slabs(spec))

    def column_order(self, spec: WeightSpec) -> Ints | None:
        """For a reordered format: stored column `j` multiplies input `order[j]`."""
