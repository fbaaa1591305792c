"""Each Triton kernel against plain torch.

Triton decides whether to interpret when it is imported, so test_interpreted.py runs this file in a
process of its own. tests/gpu runs it on a GPU. The interpreter has no bfloat16.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional

from snugllm.backends.torch.kernels import (
    few_rows,
    fp8,
    gated_delta,
    kv_write,
    lookup,
    paged_attention,
)
from snugllm.backends.torch.kernels.product import project
from snugllm.backends.torch.ops import attention, products, recurrent
from snugllm.backends.torch.sampling.history import History, sampling_arrays
from snugllm.backends.torch.sampling.sampler import sample
from snugllm.backends.torch.storage import matrix
from snugllm.backends.torch.storage.weights import Product
from snugllm.graph.model import KVGroup
from snugllm.graph.recurrent import DeltaHeads
from snugllm.graph.weights import WeightFormat
from tests.torch_backend.delta_operands import delta_operands
from tests.torch_backend.operands import attention_operands, moved, quantized_matrix
from tests.torch_backend.rig import FORMATS, sampling

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
HALF = "float16" if INTERPRETED else "bfloat16"
TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


@triton.jit
def convert_fp8(floats, codes, decoded, E4M3: tl.constexpr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    if E4M3:
        code = fp8.encode(tl.load(floats + at), 3, 7, 448.0)
        tl.store(decoded + at, fp8.decode_e4m3(code))
    else:
        code = fp8.encode(tl.load(floats + at), 2, 15, 57344.0)
        tl.store(decoded + at, fp8.decode_e5m2(code))
    tl.store(codes + at, code)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_is_exact_at_every_code_and_tie(dtype):
    exact = torch.arange(128, dtype=torch.uint8).view(dtype).float().nan_to_num(1e9, 1e9)
    ties = (exact + exact.roll(1)) / 2
    floats = torch.cat((exact, ties, ties * 1.0001, ties * 0.9999))
    floats = torch.cat((floats, -floats))
    codes = torch.empty(1024, dtype=torch.uint8, device=DEVICE)
    decoded = torch.empty(1024, device=DEVICE)
    convert_fp8[(1,)](floats.to(DEVICE), codes, decoded, dtype == torch.float8_e4m3fn, 1024)
    expected = floats.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    assert torch.equal(codes.cpu(), expected.view(torch.uint8))
    assert torch.equal(decoded.cpu(), expected.float())


@triton.jit
def decode_fp8(codes, out, KV_TYPE: tl.constexpr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(out + at, fp8.decode(tl.load(codes + at), out.dtype.element_ty, KV_TYPE))


@pytest.mark.parametrize("dtype", sorted({"float16", HALF}))
@pytest.mark.parametrize("kv_type", ["fp8_e4m3", "fp8_e5m2"])
def test_every_finite_fp8_code_widens_exactly_to_16_bits(kv_type, dtype):
    torch.manual_seed(0)
    codes = torch.randperm(1024).to(torch.uint8)
    exact = codes.view(attention._FP8[kv_type]).float()
    codes[~exact.isfinite()], out = 0, torch.empty(1024, dtype=getattr(torch, dtype), device=DEVICE)
    decode_fp8[(1,)](codes.to(DEVICE), out, kv_type, 1024)
    assert torch.equal(out.cpu().float(), exact.nan_to_num(0, 0, 0))


@pytest.mark.parametrize("kv_type", ["float32", HALF, "fp8_e4m3", "fp8_e5m2", "int8"])
def test_kv_write(kv_type):
    torch.manual_seed(0)
    rows = torch.randn(5, 100) * torch.tensor([[1.0], [0.0], [1e-3], [300.0], [1e6]])
    slots = torch.tensor([7, 0, 639, 6, 301], dtype=torch.int32)
    written = []
    for device, write in (("cpu", attention.write_kv), (DEVICE, kv_write.write_kv)):
        layer, _, _ = attention_operands(KVGroup(2, 2, 24), {0: (0, 1)}, 1, kv_type, device=device)
        packed = rows.to(device)
        write(layer, packed[:, 4:52], packed[:, 52:], slots.to(device))
        parts = (layer.keys, layer.vals, layer.key_scales, layer.val_scales)
        written.append([part.cpu() for part in parts if part is not None])
    torch.testing.assert_close(written[1], written[0], rtol=1e-6, atol=0, equal_nan=True)


MIXED = {2: (70, 1), 0: (5, 70), 5: (0, 1), 1: (30, 2)}


@pytest.mark.parametrize(
    ("group", "heads_per_kv", "kv_type", "dtype", "span"),
    [
        (KVGroup(2, 2, 24), 3, "float32", "float32", None),
        (KVGroup(2, 1, 16, window=9), 2, "float32", "float32", (20, 72)),
        (KVGroup(2, 2, 16, cross_tokens=67), 1, HALF, HALF, None),
        (KVGroup(2, 2, 16), 1, "int8", "float32", (20, 72)),
        (KVGroup(2, 1, 128), 2, "fp8_e4m3", HALF, None),
        (KVGroup(2, 1, 16, window=66), 1, "fp8_e5m2", "float32", None),
        (KVGroup(2, 1, 32, window=9), 2, "int8", HALF, (20, 72)),
    ],
    ids=["grouped", "window and span", "cross", "int8 and span", "e4m3", "e5m2", "16 bits"],
)
def test_paged_attention(group, heads_per_kv, kv_type, dtype, span, monkeypatch):
    # Four shares leave some empty and fill others, and the interpreter is slow.
    monkeypatch.setattr(paged_attention, "_MOST_SPLITS", 4)
    case = (group, MIXED, heads_per_kv, kv_type, dtype, span)
    expected = attention.paged_attention(*attention_operands(*case), 0, 0.2)
    found = paged_attention.paged_attention(*attention_operands(*case, device=DEVICE), 0, 0.2)
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize("head_size", [16, 200])
def test_sinks(head_size, monkeypatch):
    monkeypatch.setattr(paged_attention, "_MOST_SPLITS", 4)
    case = (KVGroup(2, 1, head_size, window=40), {2: (70, 1), 0: (5, 35)}, 3, "float32")
    sinks = torch.tensor([3.0, -80.0, 6.0])
    expected = attention.paged_attention(*attention_operands(*case), 0, 0.2, sinks)
    operands = attention_operands(*case, device=DEVICE)
    found = paged_attention.paged_attention(*operands, 0, 0.2, sinks.to(DEVICE))
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=2e-5)
    without = attention.paged_attention(*attention_operands(*case), 0, 0.2)
    changed = (expected - without).view(-1, 3, head_size).abs().amax((0, 2)) > 0.01
    assert changed.tolist() == [True, False, True]


@pytest.mark.parametrize("most_splits", [1, 64])
def test_decode_at_any_number_of_shares(most_splits, monkeypatch):
    monkeypatch.setattr(paged_attention, "_MOST_SPLITS", most_splits)
    case = (KVGroup(2, 1, 16), {3: (79, 1)}, 17, "float32")
    expected = attention.paged_attention(*attention_operands(*case), 0, 0.2)
    found = paged_attention.paged_attention(*attention_operands(*case, device=DEVICE), 0, 0.2)
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("num_rows", "num_inputs", "dtype"),
    [(1, 544, HALF), (17, 75, "float32"), (130, 200, HALF), (5, 544, HALF), (60, 200, HALF)],
)
def test_products(name, num_rows, num_inputs, dtype):
    weight, expanded = quantized_matrix(FORMATS[name], 67, num_inputs)
    torch.manual_seed(0)
    wider, bias = (
        torch.randn(n).to(getattr(torch, dtype)) for n in ((num_rows, num_inputs + 3), 67)
    )
    stored = wider[:, 3:] if weight.order is None else wider[:, 3:][:, weight.order]
    expected = functional.linear(stored.float(), expanded, bias.float() / 4)
    product = Product(moved(weight, DEVICE), bias.to(DEVICE) / 4, False)
    found = project(wider.to(DEVICE)[:, 3:], [product])
    assert found.dtype == wider.dtype
    torch.testing.assert_close(found.cpu().float(), expected, rtol=0, atol=TOLERANCE[dtype])


def test_one_row_of_floats():
    torch.manual_seed(0)
    x, weight = (torch.randn(count, 1096).to(getattr(torch, HALF)) for count in (1, 41))
    held = matrix.Matrix(WeightFormat(HALF), 1096, weight.to(DEVICE) / 64)
    found = few_rows.multiply(x.to(DEVICE), [Product(held, None, False)]).cpu().float()
    expected = functional.linear(x.float(), weight.float()) / 64
    torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE[HALF])


@pytest.mark.parametrize("name", ["int4", "int5 nested"])
@pytest.mark.parametrize(("num_outputs", "num_inputs"), [(17, 4352), (6144, 512)])
def test_few_rows_with_weights_two_passes_ahead(name, num_outputs, num_inputs, monkeypatch):
    tiling = few_rows.tiling_for(8, num_outputs, num_inputs, True)
    assert tiling.depth == 2
    monkeypatch.setattr(few_rows, "tiling_for", lambda *_: tiling)
    test_products(name, 8, num_inputs, HALF)


@pytest.mark.parametrize("name", [*FORMATS, None])
def test_lookups(name):
    """Ids 4 and 12 are other ranks'."""
    table, floats = quantized_matrix(FORMATS[name or "int8"], 7, 1100 if name != "int4" else 1056)
    table = table if name else matrix.Matrix(WeightFormat("float32"), 1100, floats)
    ids, rest = torch.tensor([4, 5, 11, 12, 8], dtype=torch.int32), (5, 1.5, torch.float32)
    found = lookup.embed(ids.to(DEVICE), moved(table, DEVICE), *rest)
    torch.testing.assert_close(found.cpu(), products.embed(ids, table, *rest))


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (DeltaHeads(2, 20, 4, 40), "float32"),
        (DeltaHeads(2, 20, 4, 40), HALF),
        (DeltaHeads(1, 32, 1, 32), HALF),
    ],
)
@pytest.mark.parametrize(
    "slots",
    [(), ([0, *[-1] * 39, 4, -2, *[-1] * 4], [*[-1] * 20, 1, *[-1] * 18, 0, 3, *[-1] * 4, 2])],
    ids=["by row", "by chunk"],
)
def test_the_delta_rule(heads, dtype, slots):
    plain, operands = (
        delta_operands(heads, getattr(torch, dtype), at, *slots) for at in ("cpu", DEVICE)
    )
    close = {"atol": TOLERANCE[dtype], "rtol": 0, "check_device": False}
    expected = recurrent.gated_delta(*plain)
    torch.testing.assert_close(gated_delta.gated_delta(*operands), expected, **close)
    torch.testing.assert_close(operands[-2], plain[-2], **close)


@pytest.mark.parametrize("log_rate", [-9.0, 9.0])
def test_a_chunk_of_equal_keys_under_any_decay(log_rate):
    """The powers of such a chunk's system grow fastest, and the sums of its decays too."""
    slots, found = ([0, *[-1] * 31], [*[-1] * 31, 0]), []
    for module, device in ((recurrent, "cpu"), (gated_delta, DEVICE)):
        x, gates, rates, *rest = delta_operands(
            DeltaHeads(1, 16, 1, 16), getattr(torch, HALF), device, *slots
        )
        x[:, 16:32], gates[:, 1] = x[0, 16:32].clone(), 9
        found.append(module.gated_delta(x, gates, rates.fill_(log_rate), *rest).cpu())
    torch.testing.assert_close(*found, atol=TOLERANCE[HALF], rtol=0)


@pytest.mark.parametrize("num_rows", [1, 3, 20, 40, 600])
@pytest.mark.parametrize("names", [("int4 reordered", "int3", "int8"), ("table", None)], ids=str)
def test_products_of_several_formats_lie_side_by_side(names, num_rows):
    torch.manual_seed(0)
    dtype = getattr(torch, HALF)
    x, parts = torch.randn(num_rows, 544).to(dtype), []
    for name, width in zip(names, (24, 9, 16), strict=False):
        weight, floats = quantized_matrix(FORMATS[name or "int8"], width, 544)
        weight = weight if name else matrix.Matrix(WeightFormat(HALF), 544, floats.to(dtype))
        parts.append(Product(weight, torch.randn(width).to(dtype) / 4 if name else None, False))
    there = [replace(moved(each, DEVICE), matrix=moved(each.matrix, DEVICE)) for each in parts]
    found, expected = project(x.to(DEVICE), there).cpu(), products.project(x, parts)
    torch.testing.assert_close(found, expected, rtol=0, atol=2 * TOLERANCE[HALF])


@pytest.mark.parametrize(
    ("name", "num_inputs"), [("int4", 1056), ("int4", 4128), ("int5 nested", 1280), ("fp8", 64)]
)
def test_one_long_row_in_bfloat16(name, num_inputs):
    weight, _ = quantized_matrix(FORMATS[name], 17, num_inputs)
    torch.manual_seed(0)
    x = torch.randn(1, num_inputs).mul(1e4).bfloat16()
    # torch does the rounding, because the interpreter would truncate to bfloat16.
    sums = torch.empty(1, 17, device=DEVICE)
    few_rows._launch(sums, x.to(DEVICE), [Product(moved(weight, DEVICE), None, False)], [17])
    found = sums.bfloat16().cpu().float()
    torch.testing.assert_close(found, matrix.quantized_matmul(x.float(), weight), rtol=5e-3, atol=1)


@pytest.mark.parametrize("vocab_size", [37, 9000])
def test_draws(vocab_size):
    options = [{}, {"top_k": 1}, {"top_k": 9}, {"top_p": 0.3}, {"top_p": 1e-9}, {"min_p": 0.3}]
    options += [{"top_k": 30, "top_p": 0.7, "min_p": 0.1}, {"temperature": 0}]
    settings = [sampling(seed=at, **{"temperature": 0.8} | it) for at, it in enumerate(options * 4)]
    arrays = sampling_arrays([History(each, vocab_size) for each in settings], {}, vocab_size)
    logits = torch.from_numpy(
        np.random.default_rng(0).integers(-8, 9, (32, vocab_size)) / 4
    ).float()
    logits[3, 2], logits[11, :], logits[7, -1] = float("nan"), -float("inf"), float("inf")
    tokens = []
    for device, with_triton in (("cpu", False), (DEVICE, True)):
        kinds = {name: torch.float32 if name == "shaping" else torch.int32 for name in arrays}
        given = {
            it: torch.tensor(np.array(arrays[it], order="C"), dtype=kinds[it]).to(device)
            for it in arrays
        }
        tokens.append(sample(logits.to(device), given, arrays, None, with_triton).tolist())
    assert tokens[0] == tokens[1] and len(set(tokens[0])) > 9
