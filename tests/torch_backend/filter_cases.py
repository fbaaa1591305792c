"""A recurrent layer's filter in Triton against plain torch. It is run as kernel_cases.py is."""

import typing

import numpy as np
import pytest
import torch

from snugllm.backends.torch.kernels import causal_conv
from snugllm.backends.torch.ops import recurrent
from snugllm.backends.torch.step.recurrence import Recurrence, recurrence_arrays
from snugllm.graph.ops import Activation
from tests.torch_backend.delta_operands import READS, WRITES
from tests.torch_backend.kernel_cases import DEVICE, HALF, TOLERANCE


def filtered(module, device, reads, writes, taps, dtype, activation, num_filters=40):
    """The output and the states, which lie within wider ones."""
    random = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=random).to(device)

    arrays = recurrence_arrays(np.array(reads), np.array(writes))
    step = Recurrence.of({key: torch.tensor(it, device=device).int() for key, it in arrays.items()})
    x, states = normal(len(reads), 43).to(getattr(torch, dtype))[:, 3:], normal(6, taps, 40)[:, 1:]
    weight = normal(num_filters, taps)
    return module.causal_conv(x, weight, normal(40), activation, states, step), states


@pytest.mark.parametrize(
    "case",
    [
        pytest.param((READS, WRITES, 4, "float32", "silu"), id="a snapshot and a fork"),
        pytest.param(([1, -2, 0], [1, 2, 0], 3, HALF, None), id="decoding"),
        pytest.param(([2, *[-1] * 69], [*[-1] * 64, 4, *[-1] * 4, 2], 2, HALF, None), id="2 tiles"),
        pytest.param((READS, WRITES, 2, "float32", None, 1), id="one filter for all columns"),
        *(pytest.param(([0], [0], 2, "float32", it), id=it) for it in typing.get_args(Activation)),
    ],
)
def test_the_filter(case):
    found, expected = filtered(causal_conv, DEVICE, *case), filtered(recurrent, "cpu", *case)
    limit = TOLERANCE[case[3]]
    torch.testing.assert_close(found, expected, rtol=limit, atol=limit, check_device=False)
