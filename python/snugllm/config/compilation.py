"""`compilation_config`: what the torch backend compiles, and which CUDA graphs it captures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum, IntEnum
from numbers import Integral
from typing import Any, TypeVar

from snugllm.config.spelling import did_you_mean
from snugllm.errors import ConfigError

# Past this many sequences a step is long enough to hide the cost of launching its kernels.
_LARGEST_DEFAULT_SIZE = 512

_Member = TypeVar("_Member", bound=Enum)


class CompilationMode(IntEnum):
    """How element-wise ops run: as plain torch ops, through torch.compile, or as our kernels."""

    NONE = 0
    STOCK_TORCH_COMPILE = 1
    DYNAMO_TRACE_ONCE = 2
    VLLM_COMPILE = 3


class CUDAGraphMode(Enum):
    """`FULL_DECODE_ONLY` captures decode steps. All but it and `NONE` add other short steps."""

    NONE = 0
    PIECEWISE = 1
    FULL = 2
    FULL_DECODE_ONLY = 3
    FULL_AND_PIECEWISE = 4


@dataclass
class CompilationConfig:
    """A field left as None is chosen for the device. Modes may be given by name or number."""

    mode: CompilationMode | None = None
    cudagraph_mode: CUDAGraphMode | None = None
    cudagraph_capture_sizes: Sequence[int] | None = None
    """The batch sizes to capture. A decode step pads up to the next one."""
    max_cudagraph_capture_size: int | None = None

    def __post_init__(self) -> None:
        self.mode = _member(CompilationMode, "mode", self.mode)
        self.cudagraph_mode = _member(CUDAGraphMode, "cudagraph_mode", self.cudagraph_mode)
        sizes, largest = self.cudagraph_capture_sizes, self.max_cudagraph_capture_size
        if sizes is not None:
            self.cudagraph_capture_sizes = sizes = _checked_sizes(sizes)
            if not sizes and self.cudagraph_mode is not CUDAGraphMode.NONE:
                raise ConfigError(
                    "compilation_config.cudagraph_capture_sizes is empty. List at least one size, "
                    'or turn graphs off with cudagraph_mode="NONE" or enforce_eager=True.'
                )
        if largest is None:
            return
        if not _is_integer(largest) or largest < 0:
            raise ConfigError(
                "compilation_config.max_cudagraph_capture_size must be a whole number, 0 or more, "
                f"not {largest!r}."
            )
        if sizes and sizes[-1] != largest:
            raise ConfigError(
                f"compilation_config.max_cudagraph_capture_size is {largest}, but the largest of "
                f"cudagraph_capture_sizes is {sizes[-1]}. Give only one of the two."
            )


def uses_torch_compile(mode: CompilationMode | None, has_kernels: bool) -> bool:
    return bool(mode) and not (has_kernels and mode is CompilationMode.VLLM_COMPILE)


def parse_compilation_config(value: object) -> CompilationConfig:
    """A checked copy, from a `CompilationConfig`, a dict of its fields, a mode, or None."""
    if value is None:
        return CompilationConfig()
    if isinstance(value, CompilationConfig):
        return replace(value)
    if isinstance(value, Mapping):
        known = [each.name for each in fields(CompilationConfig)]
        for key in value:
            if key not in known:
                cure = did_you_mean("mode" if key == "level" else key, known) or " Remove it."
                raise ConfigError(
                    f"compilation_config does not support {key!r}.{cure} "
                    f"Its fields are {', '.join(known)}."
                )
        return CompilationConfig(**value)
    if _is_integer(value) or isinstance(value, str):
        return CompilationConfig(mode=_member(CompilationMode, "mode", value))
    raise ConfigError(
        "compilation_config must be a CompilationConfig, a dict of its fields or a mode from 0 to "
        f"3, not {value!r}."
    )


def resolve_compilation(
    value: object,
    *,
    enforce_eager: bool,
    device: str,
    max_num_seqs: int,
    max_num_batched_tokens: int,
) -> CompilationConfig:
    """Settles every field of a `compilation_config` argument for one device.

    Off CUDA there are no graphs, and nothing is compiled unless a mode was asked for.
    """
    config = parse_compilation_config(value)
    on_cuda = device.startswith("cuda")
    mode = config.mode
    if mode is None:
        mode = CompilationMode.VLLM_COMPILE if on_cuda else CompilationMode.NONE
    if enforce_eager:
        mode = CompilationMode.NONE
    sizes: list[int] = []
    if on_cuda and not enforce_eager and config.cudagraph_mode is not CUDAGraphMode.NONE:
        sizes = _capture_sizes(config, min(max_num_seqs, max_num_batched_tokens))
    graph_mode = _graph_mode(config) if sizes else CUDAGraphMode.NONE
    return CompilationConfig(mode, graph_mode, sizes, max(sizes, default=0))


def _graph_mode(config: CompilationConfig) -> CUDAGraphMode:
    """Whoever limits the sizes does so to save memory, and gets no graphs beside them unasked."""
    is_limited = config.cudagraph_capture_sizes or config.max_cudagraph_capture_size
    asked = config.cudagraph_mode
    if asked is CUDAGraphMode.FULL_DECODE_ONLY or (asked is None and is_limited):
        return CUDAGraphMode.FULL_DECODE_ONLY
    return CUDAGraphMode.FULL_AND_PIECEWISE


def _capture_sizes(config: CompilationConfig, largest_step: int) -> list[int]:
    """Rising sizes. No decode step exceeds `largest_step`, so a size above it is cut to it."""
    sizes = config.cudagraph_capture_sizes
    if sizes is None:
        ceiling = config.max_cudagraph_capture_size
        ceiling = min(_LARGEST_DEFAULT_SIZE if ceiling is None else ceiling, largest_step)
        ladder = (1, 2, 4, *range(8, 256, 8), *range(256, ceiling, 16))
        sizes = [min(size, ceiling) for size in (*ladder, ceiling)]
    return sorted({min(size, largest_step) for size in sizes} - {0})


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _checked_sizes(sizes: Any) -> list[int]:
    listed = isinstance(sizes, list | tuple | range | set)
    if not listed or not all(_is_integer(size) and size > 0 for size in sizes):
        raise ConfigError(
            "compilation_config.cudagraph_capture_sizes must be a list of whole numbers above 0, "
            f"such as [1, 2, 4, 8], not {sizes!r}."
        )
    return sorted({int(size) for size in sizes})


def _member(kind: type[_Member], name: str, value: object) -> _Member | None:
    if value is None or isinstance(value, kind):
        return value
    for member in kind:
        if isinstance(value, str) and value.strip().upper() in (member.name, str(member.value)):
            return member
        if _is_integer(value) and value == member.value:
            return member
    choices = ", ".join(f"{member.name} ({member.value})" for member in kind)
    raise ConfigError(f"compilation_config.{name} must be one of {choices}, not {value!r}.")
