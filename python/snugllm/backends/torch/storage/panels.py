"""Reads a loaded matrix back in the layout of packed files, for the weight cache."""

import torch
from torch import Tensor

from snugllm._native import pack_panels
from snugllm.arrays import Array
from snugllm.backends.torch.storage.weights import Weights
from snugllm.graph.extents import PANEL_ROWS, panel_bytes
from snugllm.graph.weights import Slab, WeightSpec


class DevicePanels:
    """`HeldPanels`. A read gives at least one panel."""

    def __init__(self, weights: Weights, spec: WeightSpec) -> None:
        self._weights, self._spec = weights, spec

    def read(self, start: int, most_bytes: int) -> bytes:
        matrix, (num_rows, width) = self._weights.table(self._spec), self._spec.shape
        form = matrix.form
        size = panel_bytes(form, PANEL_ROWS, width)
        if (first := start // size * PANEL_ROWS) >= num_rows:
            return b""
        rows = matrix.rows(first, first + max(1, most_bytes // size) * PANEL_ROWS)
        parts = {name: _array(getattr(rows, name)) for name in form.row_layout(width)}
        slab = Slab.unpacked(0, parts, form, width)
        return pack_panels(form, slab.values.shape, slab)


def _array(tensor: Tensor) -> Array:
    host = tensor.cpu()
    return (host.view(torch.uint16) if host.dtype == torch.bfloat16 else host).numpy()
