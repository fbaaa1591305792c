"""`quant_method: awq`: 4-bit groups with zero points."""

from snugllm.graph.weights import ScaleType, WeightFormat
from snugllm.weights.schemes.column_major import ColumnMajor
from snugllm.weights.schemes.scheme import (
    Scheme,
    Settings,
    UnsupportedError,
    all_but,
    group_size,
    whole_number,
)


def parse(settings: Settings, scale_type: ScaleType) -> Scheme:
    bits = whole_number(settings.get("bits", settings.get("w_bit", 4)))
    if bits != 4:
        raise UnsupportedError(f"{bits}-bit weights")
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if version != "gemm":
        raise UnsupportedError(f"the {version} layout (only gemm is read)")
    size = group_size(settings.get("group_size", settings.get("q_group_size", 128)))
    form = WeightFormat("int4", size, scale_type, has_zeros=True)
    skipped = settings.get("modules_to_not_convert") or []
    return all_but(ColumnMajor(form, "awq"), skipped, ("linear",))
