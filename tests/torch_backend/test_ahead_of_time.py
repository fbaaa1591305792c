"""Compiles the kernels to machine code, from the launches that the backend really makes."""

import re
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from snugllm.backends.torch.kernels import (
    activations,
    causal_conv,
    draw,
    gated_delta,
    heads,
    kv_write,
    launching,
    lookup,
    norms,
    paged_attention,
    rope,
    row_matmul,
)
from snugllm.backends.torch.kernels.product import project
from snugllm.backends.torch.storage.weights import Product
from snugllm.graph.experts import Clamp
from snugllm.graph.model import KVGroup
from snugllm.graph.recurrent import DeltaHeads
from snugllm.weights.precision import METHODS
from tests.torch_backend.delta_operands import delta_operands
from tests.torch_backend.operands import attention_operands, quantized_matrix
from tests.torch_backend.rig import FORMATS

# What one block may have on Hopper, and on the GPUs that have least: 8.6, 8.9 and 12.0.
SHARED_MEMORY_BYTES = {80: 99 << 10, 90: 227 << 10}
# The driver keeps this much for every thread that the GPU can run. Each further KiB would take
# 264 MiB of an H100, outside the plan.
MOST_STACK_BYTES = 1024


class Launches(list):
    def __init__(self):
        self.kernels = {}


def multiply(form, num_rows, num_inputs, dtype=torch.bfloat16, num_outputs=64):
    weight, _ = quantized_matrix(form, num_outputs, num_inputs)
    project(torch.zeros(num_rows, num_inputs, dtype=dtype), [Product(weight, None, False)])


def instructions(kernel):
    return re.findall(r"^\S+\t(?!NOP)(.*);", kernel.asm["sass"], re.M)


def stack_bytes(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output(
        [knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    )
    return int(re.search(rb"STACK:(\d+)", usage)[1])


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
            assert kernel.metadata.shared <= SHARED_MEMORY_BYTES[request.param]
            assert stack_bytes(kernel, tmp_path) <= MOST_STACK_BYTES, kernel.name
            # One that starts early and never waits would read what is not yet written.
            assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == (request.param == 90)
            names.append(kernel.name)
            names.kernels[kernel.name] = kernel

        return launch

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launching, "capability", lambda _: divmod(request.param, 10))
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
        (KVGroup(2, 1, 128, window=32), 4, "float32", "float32"),
    ],
    ids=["llama", "gemma", "whisper", "gemma4", "tiny", "float32"],
)
def test_attention_kernels_compile(compiled, group, heads_per_kv, kv_type, dtype):
    chunks = {0: (0, 9), 1: (3, 1)}
    layer, queries, paging = attention_operands(group, chunks, heads_per_kv, kv_type, dtype)
    rows = queries[:, : group.num_kv_heads * group.head_size]
    kv_write.write_kv(layer, rows, rows, paging.positions)
    sinks = torch.zeros(group.num_kv_heads * heads_per_kv) if group.window else None
    paged_attention.paged_attention(layer, queries, paging, 0, 0.1, sinks)
    assert compiled == ["_write_kv", "_prefill", "_decode", "_merge"]


@pytest.mark.parametrize(
    ("name", "num_rows", "dtype"),
    [
        ("int4", 17, torch.bfloat16),
        ("int4 reordered", 200, torch.float16),
        ("int8", 64, torch.bfloat16),
        ("int8 grouped", 1, torch.float32),
        ("fp8 grouped", 30, torch.bfloat16),
        ("int5 nested", 24, torch.bfloat16),
        ("table", 100, torch.bfloat16),
    ],
)
def test_quantized_products_compile(compiled, name, num_rows, dtype):
    multiply(FORMATS[name], num_rows, 1024, dtype, num_outputs=67)
    assert compiled == ["_arrange", "_tile_matmul", "_sum_shares"]


@pytest.mark.parametrize(
    ("size", "dtype"), [(128, torch.bfloat16), (128, torch.float32), (8, torch.float16)]
)
def test_the_delta_rule_compiles(compiled, size, dtype):
    gated_delta.gated_delta(*delta_operands(DeltaHeads(16, size, 32, size), dtype))
    assert compiled == ["_gated_delta"] * (1 if dtype == torch.float32 else 2)


@pytest.mark.parametrize(
    "form",
    [METHODS["int4"], METHODS["int8"], *map(FORMATS.get, ("int5 nested", "fp8", "table"))],
    ids=lambda it: it.kind,
)
def test_one_row_reads_all_its_weights_before_it_multiplies(compiled, form):
    """Or else each output waits for memory in turn, and a small matrix takes twice as long."""
    multiply(form, 1, 4096)
    steps = instructions(compiled.kernels["_few_rows"])
    assert compiled == ["_few_rows"] and not any(".FTZ" in each for each in steps)
    first_product = next(at for at, each in enumerate(steps) if "FFMA" in each)
    # A lane's inputs take four loads, and are in the cache.
    assert sum("LDG" in each for each in steps[first_product:]) < 4
    # At this width it has no loop, so each thread runs every instruction once.
    if form.table is None:
        assert sum("BRA" in each for each in steps) <= 1
    _, outputs, _ = row_matmul._QUANTIZED
    assert 2 < len(steps) / (32 * outputs) < {"int4": 4, "int8": 4, "int5": 5}.get(form.kind, 5.5)


@pytest.mark.parametrize("name", ["int3", "int6 nested", "int8"])
@pytest.mark.parametrize(
    ("num_rows", "kernel", "num_chunks"),
    [(8, "_few_rows", 2), (16, "_tile_matmul", 2), (32, "_tile_matmul", 4)],
)
def test_a_batch_keeps_its_weights_in_registers(compiled, name, num_rows, kernel, num_chunks):
    multiply(FORMATS[name], num_rows, 1024)
    steps = instructions(compiled.kernels[kernel])
    # A thread fetches its chunks once before the loop and once within it. Of each, only the
    # multipliers and zeros are single bytes.
    assert sum(bool(re.search(r"LDG\.E\.[US]8", it)) for it in steps) <= 2 * num_chunks * 2
    products = [at for at, each in enumerate(steps) if re.search("HG?MMA", each)]
    # Between the first word that is read and the last product, nothing moves between lanes, but
    # for a first sum on its way to the other warps.
    moves = sum(bool(re.search(r"\bSTS|SHFL", each)) for each in steps[: products[-1]])
    assert moves <= (kernel == "_few_rows")


def test_the_element_wise_kernels_compile(compiled):
    x, vector = torch.zeros(2, 4096, dtype=torch.bfloat16), torch.zeros(4096)
    norms.add_norm(x, x, 1, True, vector, vector, 1e-5)
    activations.gate(x, "silu", Clamp(7, 1.7))
    rope.rope(x.view(2, 32, 128), torch.zeros(2, 128))
    layer, rows, paging = attention_operands(KVGroup(2, 8, 128), {0: (0, 2)}, 1, "int8", "bfloat16")
    gains = (vector[:128],) * 2
    heads.prepare_heads(layer, x, rows, rows, paging.positions, torch.zeros(2, 64), gains, 1e-5)
    lookup.embed(paging.positions, quantized_matrix(FORMATS["table"], 4, 96)[0], 0, 1, x.dtype)
    assert compiled == ["_norm", "_gate", "_rope", "_prepare_heads", "_embed"]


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
    draw.peak(torch.zeros(2, 128_256, dtype=torch.bfloat16))
    assert compiled == ["_draw", "_peak"]
