# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Launches a kernel so that it starts while the one before it still runs, on GPUs that can.

A decoding step is hundreds of kernels of a few microseconds each. One that starts early hides its
launch, and a product fetches its first weights meanwhile.

Until it has called `await_previous`, a kernel may read only what was copied from the host. It
must not write, and its first program must not return, or else the next kernel's wait could end too
soon.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
withheld: ContextVar[Callable[[object], None] | None] = ContextVar("withheld", default=None)
"""While this is set, `launch` only compiles a kernel, and passes it here."""


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """Triton's interpreter has none."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def is_hopper(device: torch.device) -> bool:
    return capability(device)[0] == 9


def options(device: torch.device) -> dict[str, bool]:
    """For every launch. The default of `enable_fp_fusion` differs between versions of Triton."""
    early = capability(device) >= (9, 0)
    return {"EARLY": early, "launch_pdl": early, "enable_fp_fusion": True}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
    """The first argument is a tensor on the device."""
    settings |= options(arguments[0].device)
    if (note := withheld.get()) is None:
        kernel[grid](*arguments, **settings)
    else:
        note(kernel.warmup(*arguments, grid=grid, **settings))


def count_tiles(size: int, tile: int) -> int:
    """Triton's `cdiv` and `next_power_of_2` take a microsecond each, several times a launch."""
    return -(-size // tile)


def padded(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


@triton.jit
def admit_next(EARLY: tl.constexpr):
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def await_previous(EARLY: tl.constexpr):
    if EARLY:
        gdc_wait()


@triton.jit
def take_turn(EARLY: tl.constexpr):
    """The start of a kernel that has nothing to fetch ahead."""
    admit_next(EARLY)
    await_previous(EARLY)


@triton.jit
def leave(EARLY: tl.constexpr):
    """Comes before the return of a program that has no work, and makes room for later kernels."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        await_previous(EARLY)


@triton.jit
def prefetch(pointers, real, EARLY: tl.constexpr):
    """Brings their lines into the shared cache. This is allowed for any memory, at any time."""
    if EARLY:
        tl.inline_asm_elementwise(
            "{.reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0;}",
            "=r,l,r", [pointers, real.to(tl.int32)], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def fence(EARLY: tl.constexpr):
    """As `await_previous`, and keeps the loads before it there.

    The compiler would save registers by loading weights as they are needed, each in its turn.
    """
    if EARLY:
        gdc_wait()
    else:
        tl.debug_barrier()
