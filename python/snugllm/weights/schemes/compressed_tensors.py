"""`quant_method: compressed-tensors`: groups of modules, each with a scheme of its own."""

import re
from collections.abc import Callable

from snugllm.graph.weights import WeightFormat
from snugllm.weights.modules import Module
from snugllm.weights.schemes.row_major import RowMajor
from snugllm.weights.schemes.scheme import (
    Scheme,
    Settings,
    UnsupportedError,
    block_shape,
    group_size,
    whole_number,
)
from snugllm.weights.storage import Storage

_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")


def parse(settings: Settings) -> Scheme:
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise UnsupportedError(f"{sparsity} sparsity")
    if (settings.get("transform_config") or {}).get("config_groups"):
        raise UnsupportedError("weight transforms (transform_config)")
    targets = {
        target: _storage(group, settings.get("format"))
        for group in (settings.get("config_groups") or {}).values()
        for target in group["targets"]
    }
    # The most specific target wins: a name, then a pattern, then a class.
    ranked = sorted(
        targets, key=lambda each: (each in ("Linear", "Embedding"), "re:" in each, each)
    )
    rules = [(_matcher(target), None) for target in settings.get("ignore") or []]
    rules_in_order = [*rules, *((_matcher(target), targets[target]) for target in ranked)]

    def assign(module: Module) -> Storage | None:
        if module.kind == "other":
            return None
        return next((storage for matches, storage in rules_in_order if matches(module)), None)

    return Scheme(tuple(dict.fromkeys(each for each in targets.values() if each)), assign)


def _matcher(target: str) -> Callable[[Module], bool]:
    if target.startswith("re:"):
        pattern = re.compile(target.removeprefix("re:"))
        return lambda module: any(map(pattern.match, module.names))
    return lambda module: target == module.kind or target in module.names


def _storage(group: Settings, default_format: str | None) -> RowMajor | None:
    weights = group.get("weights")
    if not weights:
        return None
    layout = group.get("format") or default_format
    if layout not in _FORMATS:
        raise UnsupportedError(f"the {layout} format")
    number, bits = weights.get("type", "int"), whole_number(weights.get("num_bits", 8))
    if (number, bits) not in (("int", 4), ("int", 8), ("float", 8)):
        raise UnsupportedError(f"{bits}-bit {number} weights")
    symmetric = weights.get("symmetric", True)
    if number == "float" and (not symmetric or layout == "pack-quantized"):
        raise UnsupportedError("asymmetric or packed float weights")
    rows_per_scale, size = _scale_block(weights)
    form = WeightFormat(
        "fp8" if number == "float" else "int4" if bits == 4 else "int8",
        size,
        has_zeros=not symmetric,
        reordered=bool(size) and weights.get("actorder") in ("group", "dynamic", True),
    )
    return RowMajor(form, layout == "pack-quantized", rows_per_scale)


def _scale_block(weights: Settings) -> tuple[int, int]:
    """The rows and columns that share a scale, with 0 for all."""
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = weights.get("strategy") or implied
    if strategy == "tensor":
        return 0, 0
    if strategy in ("channel", "group"):
        return 1, group_size(size) if strategy == "group" else 0
    if strategy != "block":
        raise UnsupportedError(f"the {strategy} strategy")
    return block_shape(weights["block_structure"])
