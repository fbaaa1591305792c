"""The experts' kernels against plain torch. It is run as kernel_cases.py is."""

from dataclasses import replace

import pytest
import torch

from snugllm.backends.torch.kernels import few_rows, routing
from snugllm.backends.torch.kernels.grouped_matmul import grouped_matmul
from snugllm.backends.torch.ops import experts
from snugllm.graph.experts import Route
from snugllm.graph.model import TOKENS
from snugllm.graph.ops import new_value
from tests.torch_backend.banks import expert_bank
from tests.torch_backend.kernel_cases import DEVICE, HALF, TOLERANCE
from tests.torch_backend.operands import moved
from tests.torch_backend.rig import FORMATS


@pytest.mark.parametrize(
    ("name", "num_rows", "num_inputs", "dtype"),
    [
        *((name, 9, 75, HALF) for name in FORMATS),
        (None, 70, 75, "float32"),
        ("int4", 70, 160, HALF),
        ("int4", 1, 75, "float32"),
    ],
)
def test_grouped_matmul(name, num_rows, num_inputs, dtype, multiply=grouped_matmul):
    """Experts 4 and 8 are another rank's, and 6 lies in another bank."""
    torch.manual_seed(0)
    bank = expert_bank(name, 67, num_inputs, getattr(torch, dtype))
    x = torch.randn(num_rows, num_inputs).to(getattr(torch, dtype))
    others = torch.tensor([-1, 0, 1, 3])[torch.arange(num_rows) % 4]
    chosen = torch.stack((others, torch.full_like(others, 2), others), 1).add(5.0)[:, 1:]
    expected, found = (
        torch.zeros(2 * num_rows, 70, dtype=x.dtype, device=d) for d in ("cpu", DEVICE)
    )
    experts.grouped_matmul(x, bank, experts.Groups(chosen, 5, 3), expected[:, 3:])
    assert expected.any(1).tolist() == [each in (5, 7) for each in chosen.flatten().tolist()]

    bank = replace(moved(bank, DEVICE), matrix=moved(bank.matrix, DEVICE))
    multiply(x.to(DEVICE), bank, routing.Groups(chosen.to(DEVICE), 5, 3), found[:, 3:])
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=2 * TOLERANCE[dtype])


@pytest.mark.parametrize(("name", "num_inputs"), [(None, 1096), ("int4", 64), ("table", 64)])
def test_a_choice_at_a_time(name, num_inputs):
    test_grouped_matmul(name, 4, num_inputs, HALF, few_rows.multiply_choices)


def test_sorting_more_choices_than_one_pass_takes():
    torch.manual_seed(0)
    chosen = torch.randint(0, 9, (900, 6)).float()[:, 3:]
    choices, starts = experts.Groups(chosen, 2, 4).runs
    found, found_starts = routing.Groups(chosen.to(DEVICE), 2, 4).runs
    assert found_starts.tolist() == starts.tolist()
    assert found[starts[0] : starts[-1]].tolist() == choices[starts[0] : starts[-1]].tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"renormalise": False}, {"scoring": "sigmoid", "eps": 0.1, "scale": 2.5}],
    ids=str,
)
def test_routing_and_mixing(options):
    torch.manual_seed(0)
    op = Route(new_value(TOKENS, 37), 3, **options)
    vectors = torch.rand(2, 37) if "scoring" in options else (None, None)
    logits, outs = torch.randn(5, 40), torch.randn(5, 3, 300)
    expected = experts.route(op, logits[:, 3:], *vectors)
    on_device = (each if each is None else each.to(DEVICE) for each in vectors)
    found = routing.route(op, logits.to(DEVICE)[:, 3:], *on_device)
    torch.testing.assert_close(found.cpu(), expected)
    mixed = routing.mix(outs.to(DEVICE), found[:, :3])
    torch.testing.assert_close(mixed.cpu(), experts.mix(outs, expected[:, :3]))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_any_logits_choose_distinct_experts_that_exist():
    logits = torch.tensor([[torch.nan], [-torch.nan], [-torch.inf], [0.0]]).repeat(1, 5)
    found = routing.route(Route(new_value(TOKENS, 5), 3), logits.to(DEVICE), None, None)
    assert found[:, 3:].tolist() == [[0, 1, 2]] * 4
