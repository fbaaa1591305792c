"""A linear op's products in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snugllm.backends.torch.storage.matrix import product
from snugllm.backends.torch.storage.weights import Product


def project(x: Tensor, products: Sequence[Product]) -> Tensor:
    """Their results, side by side."""
    if len(products) > 1:
        return torch.cat([project(x, [each]) for each in products], 1)
    matrix, bias = products[0].matrix, products[0].bias
    return product(x if matrix.order is None else x.index_select(1, matrix.order), matrix, bias)
