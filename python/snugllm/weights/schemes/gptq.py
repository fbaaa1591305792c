"""`quant_method: gptq`: 4- or 8-bit groups, perhaps reordered, with overrides by module."""

import re

from snugllm.graph.weights import ScaleType, WeightFormat
from snugllm.weights.modules import Module
from snugllm.weights.schemes.column_major import ColumnMajor
from snugllm.weights.schemes.scheme import (
    Scheme,
    Settings,
    UnsupportedError,
    group_size,
    whole_number,
)
from snugllm.weights.storage import Storage


def parse(settings: Settings, scale_type: ScaleType) -> Scheme:
    default = _storage(settings, scale_type)
    # A rule that starts with "-:" leaves its modules in floats. The first that matches wins.
    rules = [
        (
            re.compile(rule.removeprefix("+:").removeprefix("-:")),
            None if rule.startswith("-:") else _storage({**settings, **changes}, scale_type),
        )
        for rule, changes in (settings.get("dynamic") or {}).items()
    ]
    only = [
        str(name)
        for entry in settings.get("modules_in_block_to_quantize") or []
        for name in ([entry] if isinstance(entry, str) else entry)
    ]
    roles = ("linear", "head") if settings.get("lm_head") else ("linear",)

    def assign(module: Module) -> Storage | None:
        if module.kind != "Linear" or module.role not in roles:
            return None
        if only and module.role == "linear" and not any(map(module.within, only)):
            return None
        matching = (each for pattern, each in rules if any(map(pattern.match, module.names)))
        return next(matching, default)

    return Scheme((default, *(each for _, each in rules if each)), assign)


def _storage(settings: Settings, scale_type: ScaleType) -> ColumnMajor:
    bits = whole_number(settings["bits"])
    if bits not in (4, 8):
        raise UnsupportedError(f"{bits}-bit weights")
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise UnsupportedError(f"the {layout} layout")
    if settings.get("pack_dtype", "int32") != "int32":
        raise UnsupportedError(f"codes packed into {settings['pack_dtype']}")
    if settings.get("rotation") or settings.get("adapter"):
        raise UnsupportedError("a rotation or an error-correcting adapter")
    size = group_size(settings.get("group_size"))
    form = WeightFormat(
        "int4" if bits == 4 else "int8",
        size,
        scale_type,
        has_zeros=not settings.get("sym"),
        reordered=bool(size and settings.get("desc_act")),
    )
    return ColumnMajor(form, "gptq" if layout == "gptq" else "gptq_v2")
