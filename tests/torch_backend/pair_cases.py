"""Weights expanded two at a time, against exact ones. It is run as kernel_cases.py is."""

import pytest
import torch
import triton
import triton.language as tl

from snugllm.backends.torch.kernels import pairs
from snugllm.backends.torch.kernels.unpacking import UNIT, fetch
from tests.torch_backend.kernel_cases import DEVICE, INTERPRETED
from tests.torch_backend.operands import moved, quantized_matrix
from tests.torch_backend.rig import FORMATS


@triton.jit
def rounded(value):
    bits = value.to(tl.uint32, bitcast=True)
    return bits + 0x7FFF + (bits >> 16 & 1) >> 16


@triton.jit
def pack_bfloat16(low, high, TYPE: tl.constexpr):
    return rounded(low) | rounded(high) << 16


@triton.jit
def widened(word, INDEX: tl.constexpr):
    return (word >> 16 * INDEX << 16).to(tl.float32, bitcast=True)


@triton.jit
def multiply_add_bfloat16(x, y, z, TYPE: tl.constexpr):
    low = widened(x, 0) * widened(y, 0) + widened(z, 0)
    return pack_bfloat16(low, widened(x, 1) * widened(y, 1) + widened(z, 1), TYPE)


@triton.jit
def expand_all(out, matrix, FORM: tl.constexpr, TYPE: tl.constexpr):
    lanes = tl.arange(0, 128)
    words = pairs.expand_pairs(fetch(matrix, lanes // 8, lanes % 8, FORM, 256), TYPE, FORM, UNIT)
    for at in tl.static_range(16):
        tl.store(out + lanes * 16 + at, words[at].to(tl.int32, bitcast=True))


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("int")])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pairs_err_by_little_more_than_rounding_does(name, dtype, monkeypatch):
    if INTERPRETED and dtype == "bfloat16":
        # The interpreter would truncate.
        monkeypatch.setattr(pairs, "_pack", pack_bfloat16)
        monkeypatch.setattr(pairs, "_multiply_add", multiply_add_bfloat16)
    weight, exact = quantized_matrix(FORMATS[name], 16, 256)
    words = torch.empty(128, 16, dtype=torch.int32, device=DEVICE)
    expand_all[(1,)](words, moved(weight, DEVICE).parts, weight.form, getattr(tl, dtype))
    found = words.cpu().view(getattr(torch, dtype)).view(128, 16, 2).mT.reshape(16, 256).float()
    found *= UNIT.value if dtype == "bfloat16" else 1
    # One rounding to nearest errs by up to 0.29 of `eps`, as a root mean square.
    assert (found - exact).norm() < 0.5 * torch.finfo(getattr(torch, dtype)).eps * exact.norm()
