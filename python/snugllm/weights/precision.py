"""Chooses each matrix's format for a model that is quantized while it loads."""

import math
from collections.abc import Container, Iterator
from typing import cast

from snugllm.graph import ops
from snugllm.graph.model import Model
from snugllm.graph.weights import CodeType, WeightFormat, WeightSpec
from snugllm.weights.modules import is_projection, multiplied_weights
from snugllm.weights.storage import whole_shape

_INT8 = WeightFormat("int8", 128, "float16")
_FP8 = WeightFormat("fp8")
# A narrower model suffers more from rounding, and its embedding outweighs its scales anyway.
_NARROW_WIDTH = 1024
# By the bits of the projections. With as few as theirs, a small model's head alone would lose as
# much as all its layers together.
_TABLE_BITS = {3: 5, 4: 6, 5: 6, 6: 8}
# The bits that are dealt out where they buy the most: for each weight of a table, and of the rest.
_SPARE_BITS = (2, 0.08)


def _grid(bits: int, group_size: int) -> WeightFormat:
    if bits > 6:
        return _INT8
    return WeightFormat(cast(CodeType, f"int{bits}"), group_size, "float16", has_zeros=True)


METHODS = {
    "int8": _INT8,
    **{f"int{bits}": _grid(bits, 128) for bits in _TABLE_BITS},
    **dict.fromkeys(("fp8", "fp8_per_channel", "fp8_per_tensor"), _FP8),
}
"""The format of a wide decoder's projections."""


def load_time_formats(model: Model, method: str) -> dict[str, WeightFormat]:
    """The matrices that `method` quantizes, alike on every rank.

    Encoders get int8. Routers, convolutions and position tables stay in floats.
    """
    multiplied, usual = multiplied_weights(model), METHODS[method]
    specs = [
        s for s in model.weights.values() if s.role == "embedding" or is_projection(s, multiplied)
    ]
    formats = {spec.name: usual if spec.role == "linear" else _INT8 for spec in specs}
    if not usual.has_zeros:
        return formats
    base = usual.coding.bits
    tables = [spec for spec in specs if spec.role in ("embedding", "head")]
    drafting = _drafting(model)
    dense = [it for it in specs if it.role == "linear" and not it.bank and it.name not in drafting]
    bits = {spec.name: base for spec in specs if spec.role == "linear"}
    bits |= {spec.name: _TABLE_BITS[base] for spec in tables}
    spare = sum(
        each * sum(map(_size, part))
        for each, part in zip(_SPARE_BITS, (tables, dense), strict=True)
    )
    for spec in _by_need(model):
        # After 6 bits come 8.
        if spec.name in bits and bits[spec.name] < 8:
            step = 1 + (bits[spec.name] == 6)
            if step * _size(spec) <= spare:
                bits[spec.name] += step
                spare -= step * _size(spec)
    group_size = 64 if model.hidden_size < _NARROW_WIDTH or base == 3 else 128
    return formats | {name: _grid(each, group_size) for name, each in bits.items()}


def _drafting(model: Model) -> Container[str]:
    """A prediction head has no say in the others' formats, which would change the output."""
    return model.drafter.weights if model.drafter else ()


def _size(spec: WeightSpec) -> int:
    return math.prod(whole_shape(spec))


def _by_need(model: Model) -> Iterator[WeightSpec]:
    """Matrices for a further bit, by what it buys for its bytes. Experts keep one size."""
    drafting, found = _drafting(model), ((op, op.matrices) for op in model.decoder.ops)
    kept = [(op, it) for op, it in found if it and not it[0].bank and it[0].name not in drafting]
    products = [matrices for _, matrices in kept]
    joint = [matrices for matrices in products if len(matrices) == 3]
    shared = [(keys, values) for queries, keys, values in joint if _size(values) < _size(queries)]
    yield from (values for _, _, values in joint)
    yield from (keys for keys, _ in shared)
    # No later layer makes up for errors in the last two products.
    yield from [matrices[-1] for matrices in products[-2:]] * 2
    yield from (values for _, values in shared)
    singles = [matrices[0] for matrices in products if len(matrices) == 1]
    outputs = [spec for spec in singles if whole_shape(spec)[0] == model.hidden_size]
    yield from sorted(_from_the_ends(outputs), key=_size)
    yield from _from_the_ends([op.up.weight for op, _ in kept if isinstance(op, ops.GatedLinear)])


def _from_the_ends(specs: list[WeightSpec]) -> list[WeightSpec]:
    order = sorted(range(len(specs)), key=lambda index: min(index, len(specs) - 1 - index))
    return [specs[index] for index in order]
