"""A step for the gated delta rule, with a snapshot, a fork and a new sequence."""

import numpy as np
import torch

from snugllm.backends.torch.step.recurrence import Recurrence, recurrence_arrays

READS = [0, -1, -1, -1, -2, -1, 4, 4]
WRITES = [-1, 1, -1, 0, -1, 2, 3, 5]


def delta_operands(heads, dtype, device="cpu", reads=READS, writes=WRITES):
    """The arguments of `gated_delta`. The second last holds the states."""
    random, count = torch.Generator().manual_seed(0), heads.num_value_heads

    def normal(*shape):
        return torch.randn(shape, generator=random).to(device)

    arrays = recurrence_arrays(np.array(reads), np.array(writes))
    tensors = {name: torch.tensor(each, device=device).int() for name, each in arrays.items()}
    widths = (sum(heads.widths), 2 * count)
    x, gates = (normal(len(reads), 3 + width).to(dtype)[:, 3:] for width in widths)
    states = normal(6, count + 1, heads.key_size, heads.value_size)[:, 1:]
    return x, gates, normal(count) - 1, normal(count), heads, states, Recurrence.of(tensors)
