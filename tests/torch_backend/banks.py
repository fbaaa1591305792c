"""Random experts for the grouped product."""

from dataclasses import replace

import torch

from snugllm.backends.torch.storage.matrix import Matrix
from snugllm.backends.torch.storage.weights import Bank
from snugllm.graph.weights import WeightFormat
from tests.torch_backend.operands import quantized_matrix
from tests.torch_backend.rig import FORMATS


def expert_bank(name, num_outputs, num_inputs, dtype):
    """Experts 2 and 0 of three, in the format of this name or in floats."""
    matrix, floats = quantized_matrix(FORMATS[name or "int8"], 2 * num_outputs, num_inputs)
    if name is None:
        matrix = Matrix(
            WeightFormat(str(dtype).removeprefix("torch.")), num_inputs, floats.to(dtype)
        )
    elif matrix.order is not None:
        matrix = replace(matrix, order=torch.stack((matrix.order, matrix.order.flip(0))))
    bias, slots = torch.randn(2, num_outputs).to(dtype), torch.tensor([1, -1, 0], dtype=torch.int32)
    return Bank(matrix, bias, False, slots)
