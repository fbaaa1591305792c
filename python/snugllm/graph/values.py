"""What ops read and write: matrices of constant width and symbolic height."""

from __future__ import annotations

from dataclasses import dataclass

from snugllm.record import record


@record
class Rows:
    """A row count that is known only when the program runs, from the inputs that have it."""

    name: str
    within: Rows | None = None
    """A count that this one never exceeds. Buffers of the two then share arena space."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """A packed `[rows, width]` block of activations."""

    rows: Rows
    width: int


@record
class Value:
    """A run of a buffer's columns."""

    buffer: Buffer
    start: int
    width: int

    @property
    def rows(self) -> Rows:
        return self.buffer.rows

    def columns(self, start: int, width: int) -> Value:
        if not 0 <= start <= start + width <= self.width:
            raise ValueError(f"columns {start}..{start + width} lie outside width {self.width}")
        return Value(self.buffer, self.start + start, width)

    def split(self, *widths: int) -> tuple[Value, ...]:
        return tuple(self.columns(sum(widths[:i]), width) for i, width in enumerate(widths))


@record
class Indices:
    """An int32 input built on the host: `[rows, width]`, or `[rows]` when the width is 1."""

    name: str
    rows: Rows
    width: int = 1
