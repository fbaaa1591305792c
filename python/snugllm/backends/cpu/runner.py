"""Runs one program on the executor, from named arrays."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from snugllm._native import Executor
from snugllm.arrays import Array, Floats
from snugllm.backends.cpu.debug import OpLog
from snugllm.backends.cpu.lowering import Lowered
from snugllm.backends.interface import Batch, Collectives
from snugllm.graph import ops
from snugllm.graph.program import Program


class Runner:
    def __init__(
        self,
        executor: Executor,
        program: Program,
        weight_ids: Mapping[str, int],
        collectives: Collectives | None = None,
        log: OpLog | None = None,
    ) -> None:
        lowered = Lowered(program, weight_ids)
        self._executor = executor
        self._program = program
        # Not a bound method, whose cycle would keep the executor alive after an unload.
        self.exchange = partial(_exchange, program, collectives) if collectives else None
        self.observe = log.observer(program) if log else None
        self.measuring_inputs = lowered.measuring_inputs
        self._output_rows = (
            lowered.row_names.index(program.output.rows.name) if program.output else 0
        )
        try:
            self.id = executor.add_program(lowered)
        except ValueError as error:
            self.locate(error)
            raise

    def run(
        self, inputs: Mapping[str, Array], batch: Batch | None = None, out: Floats | None = None
    ) -> Floats:
        """The output, written to `out` if given. It is empty if the program has none."""
        program, output = self._program, self._program.output
        counts = [len(inputs[name]) for name in self.measuring_inputs]
        if out is None:
            shape = (counts[self._output_rows], output.buffer.width) if output else (0, 0)
            out = np.empty(shape, np.float32)
        floats = [np.ascontiguousarray(inputs[name], np.float32) for name in program.float_inputs]
        indices = [np.ascontiguousarray(inputs[name], np.int32) for name in program.index_inputs]
        try:
            self._executor.run(
                self.id, counts, floats, indices, batch, out, self.exchange, self.observe
            )
        except ValueError as error:
            self.locate(error)
            raise
        return out[:, output.start : output.start + output.width] if output else out

    def locate(self, error: ValueError) -> None:
        """Rewrites the executor's op number as the line of model code that made the op."""
        match error.args:
            case (str(reason), int(index), *_):
                op = self._program.ops[index]
                error.args = (f"{type(op).__name__} at {op.source}: {reason}",)


def _exchange(program: Program, collectives: Collectives, index: int, flat: Floats) -> Floats:
    op = program.ops[index]
    assert isinstance(op, ops.AllReduce | ops.AllGather)
    x = flat.reshape(-1, op.x.width)
    if isinstance(op, ops.AllReduce):
        return np.ascontiguousarray(collectives.all_reduce(x))
    return np.ascontiguousarray(collectives.all_gather(x, op.widths))
