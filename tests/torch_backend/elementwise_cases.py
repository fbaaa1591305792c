"""The element-wise kernels against plain torch. It is run as kernel_cases.py is."""

import typing

import pytest
import torch

from snugllm.backends.torch.kernels import activations, norms, rope
from snugllm.backends.torch.ops import elementwise
from snugllm.graph.experts import Clamp
from snugllm.graph.ops import Activation
from tests.torch_backend.kernel_cases import DEVICE, HALF, TOLERANCE


@pytest.fixture(params=["float32", HALF])
def agree(request):
    """Calls a kernel and its reference on what `arguments` makes of rows within wider ones."""

    def check(kernel, arguments):
        results = []
        for function, device in ((kernel, DEVICE), (getattr(elementwise, kernel.__name__), "cpu")):
            torch.manual_seed(0)
            whole = torch.randn(2, 3, 2405).mul(2).to(device, getattr(torch, request.param))
            vectors = torch.randn(2, 1200).to(device)
            results.append((function(*arguments(*whole[:, :, 5:], vectors)), whole))
        limit = TOLERANCE[request.param]
        torch.testing.assert_close(*results, rtol=limit, atol=limit, check_device=False)

    return check


@pytest.mark.parametrize("width", [1200, 24])
@pytest.mark.parametrize("centred", [False, True])
def test_norms(agree, width, centred):
    def rest(vectors):
        return centred, vectors[0, :width], vectors[1, :width] if centred else None, 0.1

    agree(norms.norm, lambda x, _, vectors: (x, *rest(vectors)))
    agree(norms.add_norm, lambda x, y, vectors: (x, y, 0.5, *rest(vectors)))
    agree(norms.unit_norm, lambda x, *_: (x, width, 0.1))


@pytest.mark.parametrize("activation", typing.get_args(Activation))
def test_activations(agree, activation):
    agree(activations.activate, lambda x, *_: (x, activation))
    agree(activations.gate, lambda x, *_: (x, activation))


def test_clamped_gates_and_factors(agree):
    agree(activations.gate, lambda x, *_: (x, "silu", Clamp(1, 1.7)))
    agree(activations.multiply, lambda x, y, _: (x, y, None))
    agree(activations.multiply, lambda x, y, _: (x, y[:, :1], "sigmoid"))


@pytest.mark.parametrize(("num_heads", "size", "rotated"), [(11, 24, 12), (1, 128, 128)])
def test_rope_changes_only_its_columns(agree, num_heads, size, rotated):
    def arguments(x, y, _):
        heads = x[:, : num_heads * size].unflatten(1, (num_heads, size))
        return heads[:, :, :rotated], y[:, :rotated].float().cos()

    agree(rope.rope, arguments)
