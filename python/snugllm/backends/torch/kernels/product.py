"""Chooses the kernel for a matrix product, by its format and its number of rows."""

from torch import Tensor
from torch.nn import functional

from snugllm.backends.torch.kernels import quantized_matmul, row_matmul
from snugllm.backends.torch.storage.matrix import Matrix


def product(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    if not matrix.form.quantized:
        return functional.linear(x, matrix.values, bias)
    if len(x) == 1 and row_matmul.suits(x, matrix, len(matrix.values)):
        return row_matmul.multiply_rows(x, matrix, bias)
    out = quantized_matmul.quantized_matmul(x, matrix)
    return out if bias is None else out.add_(bias)
