"""Chooses the kernel for matrix products, by their formats and the number of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snugllm.backends.torch.kernels import row_matmul, tile_matmul
from snugllm.backends.torch.storage.matrix import product
from snugllm.backends.torch.storage.weights import Product


def project(x: Tensor, products: Sequence[Product]) -> Tensor:
    """Has the signature of `products.project`."""
    matrices = [each.matrix for each in products]
    if x.shape[0] == 1 and all(row_matmul.suits(x, it, it.values.shape[0]) for it in matrices):
        return row_matmul.multiply_row(x, products)
    if all(each.form.quantized for each in matrices):
        return tile_matmul.multiply_tiles(x, products)
    if len(products) > 1:
        return torch.cat([project(x, [each]) for each in products], 1)
    return product(x, matrices[0], products[0].bias)
