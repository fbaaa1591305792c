"""Chooses the kernel for a matrix product, by its format and its number of rows."""

from torch import Tensor

from snugllm.backends.torch.kernels import row_matmul
from snugllm.backends.torch.kernels.quantized_matmul import quantized_matmul
from snugllm.backends.torch.storage.matrix import Matrix
from snugllm.backends.torch.storage.matrix import product as any_product


def product(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    if matrix.form.quantized and len(x) == 1 and row_matmul.suits(x, matrix, len(matrix.values)):
        return row_matmul.multiply_rows(x, matrix, bias)
    return any_product(x, matrix, bias, quantized_matmul)
