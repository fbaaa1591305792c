"""The element-wise kernels against plain torch. It is run as kernel_cases.py is."""

import typing

import pytest
import torch

from snugllm.backends.torch.kernels import activations, heads, norms, rope
from snugllm.backends.torch.kernels.kv_write import Cache
from snugllm.backends.torch.ops import attention, elementwise
from snugllm.graph.experts import Clamp
from snugllm.graph.model import KVGroup
from snugllm.graph.ops import Activation
from tests.torch_backend.kernel_cases import DEVICE, HALF, TOLERANCE
from tests.torch_backend.operands import attention_operands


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


@pytest.mark.parametrize(
    ("size", "rotated", "kv_type", "dtype"),
    [(24, 12, "float32", "float32"), (128, 128, HALF, HALF), (40, 32, "int8", "float32")],
)
@pytest.mark.parametrize("has_norms", [False, True])
def test_preparing_heads_is_its_ops_in_turn(size, rotated, kv_type, dtype, has_norms):
    def in_turn(layer, queries, keys, vals, slots, table, gains, eps):
        found = [queries, keys]
        for at, gain in enumerate(gains):
            found[at] = elementwise.norm(found[at], False, gain, None, eps)
        for each in found:
            elementwise.rope(each.unflatten(1, (-1, size))[:, :, :rotated], table)
        attention.write_kv(layer, found[1], vals, slots)
        return found

    results = []
    for function, device in ((heads.prepare_heads, DEVICE), (in_turn, "cpu")):
        torch.manual_seed(0)
        layer, *_ = attention_operands(KVGroup(2, 5, size), {0: (0, 1)}, 1, kv_type, device=device)
        whole = torch.randn(3, 20 * size).to(device, getattr(torch, dtype))
        angles, gains = torch.randn(3, rotated // 2), torch.rand(2 * has_norms, size).to(device)
        table = torch.cat((angles.cos(), angles.sin()), 1).to(device)
        slots = torch.tensor([7, 639, 301], dtype=torch.int32, device=device)
        parts = whole.split([10 * size, 5 * size, 5 * size], 1)
        found = function(layer, *parts, slots, table, tuple(gains), 0.1)
        held = [each for each in Cache.of(layer) if torch.is_tensor(each)]
        results.append([*found, whole, *held])
    for found, expected in zip(*results, strict=True):
        limit = 1 if found.dtype == torch.int8 else TOLERANCE[dtype]
        torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=2 * limit, equal_nan=True)
