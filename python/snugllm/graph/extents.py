"""How matrices are grouped and cut in a packed file. The writer and the plan both follow this."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from snugllm._native import matrix_bytes
from snugllm.graph import ops
from snugllm.graph.experts import Experts
from snugllm.graph.model import Model
from snugllm.graph.weights import WeightFormat, WeightSpec
from snugllm.record import record

ALIGNMENT = 4096
PANEL_ROWS = 16
# A dense model's pieces. With experts, they are no larger than one, so that any fits any slot.
_PIECE_BYTES = 4 << 20
# A lookup reads a whole piece for one row.
_TABLE_PIECE_BYTES = 32 << 10

Use = Literal["fixed", "dense", "table", "expert"]
"""`fixed` is always in memory, `dense` is multiplied at each step, and `table` only looked up."""


@record
class Group:
    """One extent's matrices: an expert's three, or any other alone."""

    use: Use
    specs: tuple[WeightSpec, ...]
    sizes: tuple[int, ...]
    piece_bytes: int

    @property
    def name(self) -> str:
        return self.specs[0].name

    @property
    def num_bytes(self) -> int:
        return sum(self.sizes)

    @property
    def slot_bytes(self) -> int:
        """A piece that starts inside a block takes one block more."""
        return aligned(self.piece_bytes) + ALIGNMENT * (self.piece_bytes < self.num_bytes)


class Paging(NamedTuple):
    """Which weights stay on disk."""

    groups: frozenset[str]
    """By `Group.name`."""
    disk_bytes: int
    pool_bytes: int
    """For the slots that they are read into."""
    swept_bytes: int = 0
    """What a long step reads: the experts and dense layers that the slots cannot hold."""
    borrows: bool = False
    """Whether experts also get slots in the part of the KV cache that is idle."""
    arena_bytes: int = 0
    """The room of the longest step, which they borrow too while steps are short."""
    spare_bytes: int = 0
    """The part of `pool_bytes` that they give up while the worker of structured outputs runs."""


def aligned(num_bytes: int) -> int:
    return -(-num_bytes // ALIGNMENT) * ALIGNMENT


def panel_bytes(form: WeightFormat, num_rows: int, num_columns: int) -> int:
    """Of a matrix, without any column order."""
    order_bytes = 4 * num_columns * form.reordered
    return matrix_bytes(form, (num_rows, num_columns)) - order_bytes


def group_matrices(model: Model, formats: Mapping[str, WeightFormat]) -> list[Group]:
    """Every matrix once. Those that are likeliest to be in memory come first."""
    uses: dict[WeightSpec, Use] = {}
    experts: list[Sequence[WeightSpec]] = []
    for op in (op for program in model.programs for op in program.ops):
        if isinstance(op, Experts):
            experts += [[each.weight for each in expert] for expert in op.experts]
            continue
        for spec in (each for each in op.operands(WeightSpec) if each.role != "vector"):
            use: Use = "table" if isinstance(op, ops.Embed) else "fixed"
            if isinstance(op, ops.Linear | ops.GatedLinear) and spec.role != "router":
                use = "dense"
            uses[spec] = min(use, uses.get(spec, use), key=_ORDER.index)

    def size(spec: WeightSpec, num_rows: int = 0) -> int:
        return panel_bytes(formats[spec.name], num_rows or spec.shape[0], spec.shape[1])

    sized = [(tuple(specs), tuple(map(size, specs))) for specs in experts]
    most = max((sum(sizes) for _, sizes in sized), default=_PIECE_BYTES)
    groups = []
    for spec in sorted(uses, key=lambda spec: _ORDER.index(uses[spec])):
        panel = size(spec, PANEL_ROWS)
        wanted = min(most, _TABLE_PIECE_BYTES) if uses[spec] == "table" else most
        piece = min(max(wanted // panel, 1) * panel, size(spec))
        groups.append(Group(uses[spec], (spec,), (size(spec),), piece))
    return groups + [Group("expert", specs, sizes, sum(sizes)) for specs, sizes in sized]


_ORDER = ("fixed", "dense", "table")
