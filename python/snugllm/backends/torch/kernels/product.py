"""Chooses the kernel for matrix products, by their formats and the number of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snugllm.backends.torch.kernels import few_rows, tile_matmul
from snugllm.backends.torch.storage.matrix import product
from snugllm.backends.torch.storage.weights import Product


def project(x: Tensor, products: Sequence[Product]) -> Tensor:
    """Has the signature of `products.project`."""
    matrices = [each.matrix for each in products]
    quantized = {each.form.quantized for each in matrices}
    are_alike = len(quantized) == 1 and len(products) <= few_rows.MOST_PRODUCTS
    if are_alike and all(few_rows.suits(x, it, it.values.shape[0], x.shape[0]) for it in matrices):
        return few_rows.multiply(x, products)
    if all(quantized):
        return tile_matmul.multiply_tiles(x, products)
    if len(products) > 1:
        return torch.cat([project(x, [each]) for each in products], 1)
    return product(x, matrices[0], products[0].bias)
