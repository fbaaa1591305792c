"""Makes room in a traced decoder for low-rank adapters, whatever its matrices' formats."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from snugllm.arrays import Floats
from snugllm.graph import ops
from snugllm.graph.model import TOKENS, Model
from snugllm.graph.values import Indices, Value
from snugllm.graph.weights import FloatType, WeightFormat, WeightSpec

SLOTS = "adapter_slots"
"""The input with each token's slot. Slots count from 1, and 0 is no adapter."""
_LANES = 16


@dataclass
class LowRank(ops.Op):
    """Adds each row's adapter to `total`, in place, and then applies the activation."""

    x: Value
    total: Value
    """The product of `x` and some matrices, side by side."""
    sites: tuple[tuple[int, int], ...]
    """For each of those: its number among the model's sites, and its outputs."""
    slots: Indices
    picks: Indices | None
    """Which token each row is, where the rows are only some of them."""
    activation: ops.Activation | None = None

    def result(self) -> Value:
        return self.total

    def temporary_bytes(self, element_bytes: int) -> int:
        return 2 * self.total.width * element_bytes


class Factors(NamedTuple):
    """One rank's part of `scale * up @ down`, which is added to the matrix of a site."""

    site: int
    down: Floats
    up: Floats
    scale: float


class AdapterSource(Protocol):
    """Can be pickled, so that each rank reads its own part."""

    def factors(self, model: Model) -> Iterator[Factors]: ...


@dataclass(frozen=True, eq=False)
class AdapterRoom:
    base: Model
    sites: tuple[WeightSpec, ...]
    """The matrices that an adapter may change."""
    scales: tuple[float, ...]
    """What each site's product is multiplied by, and so its adapter's too."""
    num_slots: int
    max_rank: int
    coarse_base: bool
    """Beside the base's own rounding, that of factors to 8 bits is lost."""

    def element_bytes(self, dtype: FloatType) -> int:
        return 4 if dtype == "float32" else 1 if self.coarse_base else 2

    def slot_bytes(self, dtype: FloatType) -> int:
        """Enough for either backend: the native one pads outputs to panels, and scales bytes."""
        rank, size = self.max_rank, self.element_bytes(dtype)
        scale = 2 if size == 1 else 0
        return sum(
            _padded(rank) * (size * width + scale) + _padded(rows) * (size * rank + scale)
            for rows, width in (spec.shape for spec in self.sites)
        )

    @property
    def json_bytes(self) -> int:
        """The longest that an adapter's config, or the header of its weights, may be."""
        return (64 << 10) + 512 * len(self.sites)

    @property
    def loading_bytes(self) -> int:
        """Two headers being parsed, and two sites' factors as stored, widened and cut."""
        widest = max(sum(spec.stored_shape) for spec in self.sites)
        return 24 * self.json_bytes + 20 * self.max_rank * widest


def with_adapters(
    model: Model, num_slots: int, max_rank: int, formats: Mapping[str, WeightFormat] | None
) -> Model:
    """Each projection of the decoder is followed by `LowRank`, and only then activated.

    `formats` are the base's, on a backend that can hold factors in 8 bits.
    """
    decoder, slots = model.decoder, Indices(SLOTS, TOKENS)
    sites: dict[WeightSpec, int] = {}
    scales: dict[WeightSpec, float] = {}
    rewritten: list[ops.Op] = []
    for op in decoder.ops:
        plain = type(op) in (ops.Linear, ops.GatedLinear)
        if not plain or any(spec.role not in ("linear", "router") for spec in op.matrices):
            rewritten.append(op)
            continue
        assert isinstance(op, ops.Linear | ops.GatedLinear)
        scale = op.scale if isinstance(op, ops.Linear) else 1.0
        product = ops.Linear(op.x, tuple(op.operands(ops.Projection)), scale=scale)
        scales |= dict.fromkeys(op.matrices, scale)
        parts = tuple((sites.setdefault(it, len(sites)), it.shape[0]) for it in op.matrices)
        picks = None if op.x.rows == TOKENS else decoder.index_inputs["output_rows"]
        made: list[ops.Op] = [product]
        if isinstance(op, ops.Linear):
            product.out = op.out
            made.append(LowRank(op.x, op.out, parts, slots, picks, op.activation))
        else:
            gate, up = product.out.split(op.out.width, op.out.width)
            made.append(LowRank(op.x, product.out, parts, slots, picks))
            made.append(ops.Multiply(up, gate, op.activation))
            made[-1].out = op.out
        for each in made:
            each.source = op.source
        rewritten += made
    inputs = {**decoder.index_inputs, SLOTS: slots}
    adapted = replace(decoder, ops=tuple(rewritten), index_inputs=inputs)
    encoders = {name: adapted if it is decoder else it for name, it in model.encoders.items()}
    short = (it for it in sites if formats and formats[it.name].coding.bits < 8)
    coarse = 2 * _count_weights(short) > _count_weights(sites)
    room = AdapterRoom(model, tuple(sites), tuple(scales.values()), num_slots, max_rank, coarse)
    return replace(model, decoder=adapted, encoders=encoders, adapters=room)


def _count_weights(specs: Iterable[WeightSpec]) -> int:
    return sum(spec.shape[0] * spec.shape[1] for spec in specs)


def _padded(count: int) -> int:
    return -(-count // _LANES) * _LANES
