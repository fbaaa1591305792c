"""Guesses, from the weights alone, which input columns of a matrix meet large activations.

A column's rounding error is multiplied by its activation, and a few channels are tens of times
larger than the rest. No text is at hand while loading, but training leaves three traces of them:

- After a norm, the value and up projections have small weights where the activations are large.
- A gated MLP's channel is large if the gate and up rows that make it are.
- The head's input is large where the last norm's gain is.

The exponents were fitted to the activations of SmolLM2. Importance only chooses among grids that
span nearly the whole group, so a wrong guess costs little. A column's result is the same on every
rank that holds it.
"""

from typing import Protocol

import numpy as np

from snugllm.arrays import Array, Floats
from snugllm.graph import ops
from snugllm.graph.experts import Experts
from snugllm.graph.model import Model
from snugllm.graph.values import Buffer
from snugllm.graph.weights import WeightSpec
from snugllm.weights import storage
from snugllm.weights.floats import widen
from snugllm.weights.storage import StoredMatrix

_SAMPLED_ROWS = 512
# Within a group. Any wider a range, and the search's float32 sums lose the lesser columns.
_LEAST_IMPORTANCE = 1e-4
_TINY = 1e-30


class FloatSource(Protocol):
    def matrix(self, spec: WeightSpec) -> StoredMatrix: ...

    def vector(self, spec: WeightSpec) -> Floats: ...


class Importance:
    def __init__(self, model: Model) -> None:
        # By weight name: the sibling whose columns tell, or the gate, up and norm that feed it.
        self._after_norm: dict[str, WeightSpec] = {}
        self._after_gate: dict[str, tuple[WeightSpec, ...]] = {}
        self._last_sample: tuple[str, Array] = ("", np.empty(0))
        gains: dict[Buffer, WeightSpec] = {}
        gates: dict[Buffer, tuple[WeightSpec, ...]] = {}
        for op in model.decoder.ops:
            if isinstance(op, ops.Norm | ops.AddNorm):
                gains[op.out.buffer] = op.weight
            elif isinstance(op, ops.TakeRows) and op.x.buffer in gains:
                gains[op.out.buffer] = gains[op.x.buffer]
            elif isinstance(op, ops.AllGather) and op.x.buffer in gates:
                gates[op.out.buffer] = gates[op.x.buffer]
            elif isinstance(op, ops.GatedLinear) and op.x.buffer in gains:
                self._after_norm |= {each.name: op.up.weight for each in op.matrices}
                gates[op.out.buffer] = (*op.matrices, gains[op.x.buffer])
            elif isinstance(op, Experts) and op.x.buffer in gains:
                for (gate, _), (up, _), (down, _) in op.experts:
                    self._after_norm |= {gate.name: up, up.name: up}
                    self._after_gate[down.name] = (gate, up, gains[op.x.buffer])
            elif isinstance(op, ops.Linear) and op.x.buffer in gains:
                self._after_norm |= {each.name: op.matrices[-1] for each in op.matrices}
            elif isinstance(op, ops.Linear) and op.x.buffer in gates:
                self._after_gate |= {each.name: gates[op.x.buffer] for each in op.matrices}
        last_gain = model.decoder.output and gains.get(model.decoder.output.buffer)
        self._heads = {each.name: last_gain for op in model.head.ops for each in op.matrices}

    def of(self, spec: WeightSpec, group_size: int, source: FloatSource) -> Floats:
        """A weight for each column's squared error. The largest of each group is 1."""
        columns = storage.kept_columns(spec)
        guess: Array = np.ones(len(columns))
        # Weights that are not finite are reported when their own turn comes.
        with np.errstate(all="ignore"):
            if sibling := self._after_norm.get(spec.name):
                if self._last_sample[0] != sibling.name:
                    self._last_sample = (sibling.name, _column_energy(source.matrix(sibling)))
                energy = self._last_sample[1]
                guess = 1 / (energy * energy * energy)
            elif spec.name in self._after_gate:
                *mlp, norm = self._after_gate[spec.name]
                gain = source.vector(norm)
                gate, up = (_row_energy(source.matrix(m), columns, gain) for m in mlp)
                guess = gate * up / _column_energy(source.matrix(spec))
            elif norm_gain := self._heads.get(spec.name):
                guess = np.square(source.vector(norm_gain), dtype=np.float64)
            tops = np.maximum.reduceat(guess, np.arange(0, len(columns), group_size))
            relative = guess / tops.repeat(group_size)[: len(columns)]
        return np.fmax(relative, _LEAST_IMPORTANCE).astype(np.float32)


def _column_energy(matrix: StoredMatrix) -> Array:
    """Sums of squares down the kept columns, over the same rows whichever a rank keeps."""
    columns = storage.kept_columns(matrix.spec)
    rows = range(min(storage.whole_shape(matrix.spec)[0], _SAMPLED_ROWS))
    total = np.full(len(columns), _TINY)
    for start in rows[:: storage.ROW_STEP]:
        batch = rows[start : start + storage.ROW_STEP]
        total += np.square(widen(storage.read_floats(matrix, batch, columns))).sum(axis=0)
    return total


def _row_energy(matrix: StoredMatrix, rows: range, gain: Floats) -> Array:
    """The variance of each row's output, for normalised inputs that are independent."""
    sums = []
    for batch in storage.row_batches(rows, len(gain), storage.SLAB_WEIGHTS // 4):
        scaled = widen(storage.read_floats(matrix, batch, range(len(gain))))
        scaled *= gain
        sums.append(np.einsum("ij,ij->i", scaled, scaled))
    return np.concatenate(sums).astype(np.float64)
