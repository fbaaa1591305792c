"""The grouped product in Triton against plain torch. It is run as kernel_cases.py is."""

from dataclasses import replace

import pytest
import torch

from snugllm.backends.torch.kernels.grouped_matmul import grouped_matmul
from snugllm.backends.torch.ops import experts
from tests.torch_backend.banks import expert_bank
from tests.torch_backend.kernel_cases import DEVICE, HALF, TOLERANCE
from tests.torch_backend.rig import FORMATS


@pytest.mark.parametrize(
    ("name", "num_rows", "dtype"),
    [*((name, 9, HALF) for name in FORMATS), (None, 70, "float32"), ("int4", 1, "float32")],
)
def test_grouped_matmul(name, num_rows, dtype):
    """Experts -1 and 3 are another rank's, and 1 lies in another bank."""
    torch.manual_seed(0)
    bank = expert_bank(name, 67, 75, getattr(torch, dtype))
    x = torch.randn(num_rows, 75).to(getattr(torch, dtype))
    others = torch.tensor([-1, 0, 1, 3])[torch.arange(num_rows) % 4]
    chosen = torch.stack((torch.full_like(others, 2), others), 1).int()
    expected, found = (
        torch.zeros(2 * num_rows, 70, dtype=x.dtype, device=d) for d in ("cpu", DEVICE)
    )
    experts.grouped_matmul(x, bank, experts.Groups(chosen, 3), expected[:, 3:])
    assert expected.any(1).tolist() == [each in (0, 2) for each in chosen.flatten().tolist()]

    def moved(holder):
        tensors = {key: each for key, each in vars(holder).items() if torch.is_tensor(each)}
        return replace(holder, **{key: each.to(DEVICE) for key, each in tensors.items()})

    bank = replace(moved(bank), matrix=moved(bank.matrix))
    grouped_matmul(x.to(DEVICE), bank, experts.Groups(chosen.to(DEVICE), 3), found[:, 3:])
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=2 * TOLERANCE[dtype])
