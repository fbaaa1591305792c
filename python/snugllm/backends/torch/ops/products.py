"""The ops that read a matrix, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snugllm.backends.torch.storage.matrix import Matrix, product
from snugllm.backends.torch.storage.weights import Product


def project(x: Tensor, products: Sequence[Product]) -> Tensor:
    """Their results, side by side."""
    if len(products) > 1:
        return torch.cat([project(x, [each]) for each in products], 1)
    matrix, bias = products[0].matrix, products[0].bias
    return product(x if matrix.order is None else x.index_select(1, matrix.order), matrix, bias)


def embed(ids: Tensor, table: Matrix, first_id: int, scale: float, dtype: torch.dtype) -> Tensor:
    ids = ids - first_id if first_id else ids
    held = ids.clamp(0, len(table.values) - 1)
    rows = table.look_up(held, dtype).masked_fill_((held != ids).unsqueeze(1), 0)
    return rows if scale == 1 else rows.mul_(scale)
