"""Start-up meets every variant of every Triton kernel that serving does."""

import random
from functools import partial
from threading import current_thread
from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime import jit

from snugllm import LLM, SamplingParams
from snugllm.backends.torch import backend, devices
from snugllm.backends.torch.kernels import activations, draw, norms
from snugllm.backends.torch.kernels.compiling import compile_launches
from snugllm.backends.torch.sampling import sampler
from snugllm.errors import ConfigError
from tests.torch_backend import prompts
from tests.torch_backend.rig import SETTINGS
from tests.torch_backend.test_ahead_of_time import compiled  # noqa: F401


class Compiling(devices.Device):
    def __init__(self, settings):
        super().__init__(settings)
        self.compiles = self.runs_triton = True


class Parsed(Exception):
    pass


@pytest.fixture
def variants(monkeypatch, tmp_path):
    """A launch only notes what Triton would compile for, and zeroes the first argument.

    Each variant passes through the compiler's front end, which refuses more than the interpreter.
    """
    gpu, make_ir, peak = GPUTarget("cuda", 90, 32), ASTSource.make_ir, draw.peak
    seen, binders, target = set(), {}, make_backend(gpu)
    driver = SimpleNamespace(
        get_current_device=lambda: "parsing",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: gpu,
    )

    def parse(*args):
        make_ir(*args)
        raise Parsed

    def note(function, grid):
        def launch(*args, **kwargs):
            if function not in binders:
                binders[function] = jit.create_function_from_signature(
                    function.signature, function.params, target
                )
            _, specialization, options = binders[function](*args, **kwargs)
            if (variant := (function.__name__, str(specialization), str(options))) not in seen:
                seen.add(variant)
                with pytest.raises(Parsed):
                    function.warmup(*args, grid=grid, **kwargs)
            args[0].zero_()

        return launch

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(ASTSource, "make_ir", parse)
    monkeypatch.setattr(jit.JITFunction, "__getitem__", note)
    # Whisper needs a token that it has allowed.
    monkeypatch.setattr(draw, "peak", lambda logits: peak(logits) and sampler.peak(logits))
    monkeypatch.setattr(backend, "open_device", Compiling)
    return seen


@pytest.mark.parametrize(
    "family", ["gemma3", "qwen2_5_vl", "whisper", "gpt_oss", "qwen3_5_moe_text"]
)
def test_serving_compiles_nothing(tiny, variants, family):
    sizes = {"max_model_len": 448, "max_num_seqs": 40, "max_num_batched_tokens": 300}
    settings = {"device": "cpu", "backend": "torch", "dtype": "bfloat16", "quantization": "int4"}
    settings["compilation_config"] = 3
    with LLM(tiny(family), **sizes, **settings) as llm:
        at_start, rng = set(variants), random.Random(0)
        for count, length in ((1, 1), (2, 9), (3, 30), (5, 70), (37, 3)):
            asked = [
                {"prompt_token_ids": rng.choices(range(50, 400), k=length)} for _ in range(count)
            ]
            if family in prompts.FAMILIES and llm.memory_plan.media:
                asked = [prompts.prompt_for(family), *asked * (family != "whisper")]
            options = {"top_p": 0.9, "top_k": count, "temperature": 0.7, "max_tokens": 3}
            scored = None if llm.memory_plan.media else 0
            llm.generate(asked, SamplingParams(prompt_logprobs=scored, **options))
    assert len(at_start) > 8 and variants == at_start


def test_kernels_compile_on_threads_and_none_runs_meanwhile(compiled, monkeypatch):  # noqa: F811
    loaded, x = [], torch.zeros(2, 64)
    monkeypatch.setattr(
        CompiledKernel, "__getitem__", lambda it, _: loaded.append((it.name, current_thread().name))
    )
    device = devices.Device(SETTINGS)
    device.num_starters = 2

    def work(width):
        for _ in range(3):
            activations.activate(norms.unit_norm(x, width, 0.1), "silu")

    with pytest.raises(ZeroDivisionError):
        compile_launches(partial(work, 0), device)
    compile_launches(partial(work, 32), device)
    assert sorted(name for name, _ in loaded) == ["_gate", "_norm"] and not compiled
    assert all(thread.startswith("snugllm-compile") for _, thread in loaded)
    monkeypatch.setattr(ASTSource, "make_ir", None)
    work(32)
    assert compiled == ["_norm", "_gate"] * 3


def test_missing_build_tools_are_named(monkeypatch, tmp_path):
    devices._check_build_tools()
    monkeypatch.setattr(devices.sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(ConfigError, match=r"Python\.h is missing"):
        devices._check_build_tools()
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(ConfigError, match="C compiler, and no-such-compiler"):
        devices._check_build_tools()
