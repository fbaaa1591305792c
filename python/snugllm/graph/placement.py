"""Places a program's buffers in one arena, reusing space by liveness.

Buffers with the same row count share a region. Within it each gets a run of "columns", so its
offset is `column * rows`: one placement serves every batch size, and small steps touch few pages.
The output is written straight to an array of the caller's, and is not in the arena.
"""

from collections.abc import Mapping

from snugllm.graph.program import Program
from snugllm.graph.values import Buffer, Rows
from snugllm.record import record

# Runs start on a cache line at every row count.
_ALIGNMENT = 16


@record
class Placement:
    columns: Mapping[Buffer, int]
    """Where each buffer starts within its region."""
    region_widths: Mapping[str, int]
    """Elements per row, by the name of the region's row count."""

    def arena_bytes(self, num_rows: Mapping[str, int], element_bytes: int = 4) -> int:
        widths = self.region_widths
        return element_bytes * sum(width * num_rows[name] for name, width in widths.items())


def region(rows: Rows) -> str:
    return region(rows.within) if rows.within else rows.name


def lifetimes(program: Program) -> dict[Buffer, tuple[int, int]]:
    """The first and last op that need each buffer. Inputs begin at -1."""
    spans = {value.buffer: (-1, -1) for value in program.float_inputs.values()}
    for index, op in enumerate(program.ops):
        for value in op.values():
            spans[value.buffer] = (spans.get(value.buffer, (index,))[0], index)
    if program.output:
        spans[program.output.buffer] = (spans[program.output.buffer][0], len(program.ops))
    return spans


def place(program: Program) -> Placement:
    """Gives each buffer, widest first, the lowest run that is free for its whole life."""
    spans = lifetimes(program)
    if program.output:
        del spans[program.output.buffer]
    columns: dict[Buffer, int] = {}
    widths: dict[str, int] = {}
    taken: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for buffer in sorted(spans, key=lambda each: -each.width):
        name = region(buffer.rows)
        first, last = spans[buffer]
        moments = [taken.setdefault((name, op), []) for op in range(first, last + 1)]
        width = -(-buffer.width // _ALIGNMENT) * _ALIGNMENT
        column = 0
        for start, end in sorted({run for runs in moments for run in runs}):
            if column + width <= start:
                break
            column = max(column, end)
        for runs in moments:
            runs.append((column, column + width))
        columns[buffer] = column
        widths[name] = max(widths.get(name, 0), column + width)
    return Placement(columns, widths)
