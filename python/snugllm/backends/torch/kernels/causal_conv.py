# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""A recurrent layer's short filter. A program takes some columns of one sequence."""

import triton
import triton.language as tl
from torch import Tensor

from snugllm.backends.torch.kernels import launching
from snugllm.backends.torch.kernels.activations import activated
from snugllm.backends.torch.kernels.launching import admit_next, await_previous, launch
from snugllm.backends.torch.step.recurrence import Recurrence
from snugllm.graph.ops import Activation


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
    states: Tensor,
    recurrence: Recurrence,
) -> Tensor:
    out, width, taps = x.new_empty(x.shape), x.shape[1], weight.shape[1]
    num_sequences = len(recurrence.starts) - 1
    rows, columns = (1, 256) if num_sequences == len(x) else (64, 32)
    launch(
        _causal_conv,
        (num_sequences, launching.count_tiles(width, columns)),
        out,
        x,
        weight,
        bias,
        states,
        recurrence.starts,
        recurrence.sources,
        recurrence.writes,
        x.stride(0),
        states.stride(0),
        ACTIVATION=activation,
        WIDTH=width,
        TAPS=taps,
        WEIGHT_STRIDE=weight.expand(width, taps).stride(0),
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8,
    )
    return out


@triton.jit
def _causal_conv(
    out,
    x,
    weight,
    bias,
    states,
    starts,
    sources,
    writes,
    x_stride,
    slot_stride,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):
    admit_next(EARLY)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    source = tl.load(sources + first, mask=first < end).to(tl.int64)
    taps = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(TAPS):
        taps = taps + (tl.load(weight + columns * WEIGHT_STRIDE + tap, mask=columns < WIDTH),)  # noqa: RUF005
    await_previous(EARLY)
    for base in range(first, end, ROWS):
        rows = (base + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        real = (rows < end) & (columns < WIDTH)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        window = ()  # type: tuple[tl.tensor, ...]
        for tap in tl.static_range(TAPS):
            seen = rows - (TAPS - 1 - tap)
            values = tl.load(x + seen * x_stride + columns, mask=real & (seen >= first), other=0.0)
            stored = states + source * slot_stride + (seen - first + TAPS - 1) * WIDTH + columns
            is_stored = real & (seen < tl.where(source < 0, -TAPS, first))
            values = values.to(tl.float32) + tl.load(stored, mask=is_stored, other=0.0)
            total += values * taps[tap]
            window = window + (values,)  # noqa: RUF005
        if bias is not None:
            total += tl.load(bias + columns, mask=columns < WIDTH)
        result = activated(total, ACTIVATION).to(out.dtype.element_ty)
        tl.store(out + rows * WIDTH + columns, result, mask=real)
        slots = tl.load(writes + rows, mask=rows < end, other=-1).to(tl.int64)
        # A sequence may write the slot that it read.
        tl.debug_barrier()
        for tap in tl.static_range(1, TAPS):
            targets = states + slots * slot_stride + (tap - 1) * WIDTH + columns
            tl.store(targets, window[tap], mask=real & (slots >= 0))
