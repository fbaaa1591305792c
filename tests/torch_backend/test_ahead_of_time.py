"""Compiles the kernels to machine code, from the launches that the backend really makes."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from snugllm.backends.torch.kernels import (
    causal_conv,
    draw,
    gated_delta,
    kv_write,
    paged_attention,
    quantized_matmul,
    row_matmul,
)
from snugllm.graph.model import KVGroup
from snugllm.graph.recurrent import DeltaHeads
from snugllm.weights.precision import METHODS
from tests.torch_backend.delta_operands import delta_operands
from tests.torch_backend.operands import attention_operands, quantized_matrix
from tests.torch_backend.rig import FORMATS

# What one block may have on the GPUs that have least: compute capability 8.6, 8.9 and 12.0.
SHARED_MEMORY_BYTES = 99 << 10


class Launches(list):
    last = None


def instructions(kernel):
    return re.findall(r"^\S+\t(?!NOP)(.*);", kernel.asm["sass"], re.M)


@pytest.fixture(params=[80, 90], ids=["sm_80", "sm_90"])
def compiled(request, monkeypatch, tmp_path):
    """Makes every launch compile for one architecture instead, and lists the kernels' names."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    names = Launches()

    def compile_only(function, grid):
        def launch(*args, **kwargs):
            kernel = function.warmup(*args, grid=grid, **kwargs)
            assert f".target sm_{request.param}" in kernel.asm["ptx"]
            assert kernel.asm["cubin"].startswith(b"\x7fELF")
            assert kernel.metadata.shared <= SHARED_MEMORY_BYTES
            names.append(kernel.name)
            names.last = kernel

        return launch

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(jit.JITFunction, "__getitem__", compile_only)
    return names


@pytest.mark.parametrize(
    ("group", "heads_per_kv", "kv_type", "dtype"),
    [
        (KVGroup(2, 8, 128), 4, "bfloat16", "bfloat16"),
        (KVGroup(2, 1, 256, window=32), 2, "fp8_e4m3", "bfloat16"),
        (KVGroup(2, 2, 64, cross_tokens=50), 1, "int8", "float16"),
        (KVGroup(2, 1, 512), 8, "bfloat16", "bfloat16"),
        (KVGroup(2, 1, 8), 3, "fp8_e5m2", "float32"),
    ],
    ids=["llama", "gemma", "whisper", "gemma4", "tiny"],
)
def test_attention_kernels_compile(compiled, group, heads_per_kv, kv_type, dtype):
    chunks = {0: (0, 2), 1: (3, 1)}
    layer, queries, paging = attention_operands(group, chunks, heads_per_kv, kv_type, dtype)
    rows = queries[:, : group.num_kv_heads * group.head_size]
    kv_write.write_kv(layer, rows, rows, paging.positions)
    sinks = torch.zeros(group.num_kv_heads * heads_per_kv) if group.window else None
    paged_attention.paged_attention(layer, queries, paging, 0, 0.1, sinks)
    assert compiled == ["_write_kv", "_prefill", "_decode", "_merge"]


@pytest.mark.parametrize(
    ("name", "num_rows", "dtype"),
    [
        ("int4", 2, torch.bfloat16),
        ("int4 reordered", 200, torch.float16),
        ("int8", 64, torch.bfloat16),
        ("int8 grouped", 1, torch.float32),
        ("fp8 grouped", 1, torch.bfloat16),
        ("int5 nested", 16, torch.bfloat16),
        ("table", 1, torch.bfloat16),
    ],
)
def test_quantized_products_compile(compiled, name, num_rows, dtype):
    weight, _ = quantized_matrix(FORMATS[name], 64, 1024)
    quantized_matmul.quantized_matmul(torch.zeros(num_rows, 1024, dtype=dtype), weight)
    # The largest tile never splits its inputs.
    assert compiled == ["_quantized_matmul", *["_sum_shares"] * (num_rows <= 128)]


def test_the_delta_rule_compiles(compiled):
    gated_delta.gated_delta(*delta_operands(DeltaHeads(16, 128, 32, 128), torch.bfloat16))
    assert compiled == ["_gated_delta"]


@pytest.mark.parametrize(
    "form", [METHODS["int4"], METHODS["int8"], FORMATS["int5 nested"]], ids=lambda it: it.kind
)
def test_one_row_takes_under_four_instructions_a_weight(compiled, form):
    weight, _ = quantized_matrix(form, 64, 4096)
    row_matmul.multiply_rows(torch.zeros(1, 4096, dtype=torch.bfloat16), weight, None)
    steps = instructions(compiled.last)
    assert compiled == ["_row_matmul"] and not any(".FTZ" in each for each in steps)
    # It has no loop, so each thread runs every instruction once.
    assert sum("BRA" in each for each in steps) <= 1
    each_weight = len(steps) / (row_matmul.OUTPUTS * 32)
    print(f"{form.kind}: {each_weight:.2f} instructions a weight")
    assert 2 < each_weight < 4


@pytest.mark.parametrize("name", ["fp8", "table"])
def test_one_row_of_other_levels_compiles(compiled, name):
    x = torch.zeros(1, 1024, dtype=torch.bfloat16)
    row_matmul.multiply_rows(x, quantized_matrix(FORMATS[name], 64, 1024)[0], x[0])
    assert compiled == ["_row_matmul"]
    assert len(instructions(compiled.last)) < 5 * row_matmul.OUTPUTS * 32


@pytest.mark.parametrize("name", ["int3", "int6 nested", "int8"])
def test_a_batch_reads_codes_by_the_word(compiled, name):
    weight, _ = quantized_matrix(FORMATS[name], 64, 128)
    quantized_matmul.quantized_matmul(torch.zeros(16, 128, dtype=torch.bfloat16), weight)
    # A thread has 64 weights, and only their multipliers and zeros are single bytes.
    assert sum(bool(re.search(r"LDG\.E\.[US]8", it)) for it in instructions(compiled.last)) <= 4


def test_the_filter_compiles(compiled):
    x, weight = torch.zeros(8, 512, dtype=torch.bfloat16), torch.zeros(512, 4)
    *_, states, step = delta_operands(DeltaHeads(1, 3, 1, 512), x.dtype)
    causal_conv.causal_conv(x, weight, None, "silu", states[:, 0], step)
    assert compiled == ["_causal_conv"]


def test_the_draw_compiles(compiled):
    given = {
        "shaping": torch.ones(3, 2),
        "random": torch.ones(2).int(),
        "top_k": torch.ones(2).int(),
    }
    draw.draw(torch.zeros(2, 128_256), given, {"top_k": np.ones(2)}, torch.zeros(2))
    assert compiled == ["_draw"]
