"""What a checkpoint's quantization_config comes down to."""

from collections.abc import Callable, Mapping
from typing import Any

from snugllm.record import record
from snugllm.weights.modules import Module
from snugllm.weights.storage import Storage

Settings = Mapping[str, Any]


class UnsupportedError(Exception):
    """Its message names the part of a scheme that cannot be read."""


@record
class Scheme:
    storages: tuple[Storage, ...]
    """Every layout that `assign` may return."""
    assign: Callable[[Module], Storage | None]
    """How a module is stored, or None if it is left in floats."""
    method: str = ""


def whole_number(value: Any) -> int:
    """Also takes `32.0` and `"32"`, as tools and editors write them."""
    if not float(value).is_integer():
        raise ValueError(f"{value} is not a whole number")
    return int(float(value))


def group_size(value: Any) -> int:
    """A config's group size as `WeightFormat` spells it."""
    size = -1 if value is None else whole_number(value)
    if size != -1 and (size <= 0 or size % 32):
        raise UnsupportedError(f"groups of {size} columns (not a multiple of 32)")
    return max(size, 0)


def block_shape(value: Any) -> tuple[int, int]:
    """The rows and columns that share a scale, from `[128, 128]` or `"128x128"`."""
    rows, columns = map(whole_number, value.split("x") if isinstance(value, str) else value)
    if rows <= 0:
        raise UnsupportedError(f"blocks of {rows} rows")
    return rows, group_size(columns)


def all_but(storage: Storage, skipped: list[str], roles: tuple[str, ...]) -> Scheme:
    """One layout for the linear layers of some roles, but for those in the `skipped` modules."""
    if not all(isinstance(entry, str) for entry in skipped):
        raise TypeError(f"{skipped} is not a list of module names")

    def assign(module: Module) -> Storage | None:
        wanted = module.kind == "Linear" and module.role in roles
        return storage if wanted and not any(map(module.within, skipped)) else None

    return Scheme((storage,), assign)
