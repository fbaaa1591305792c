"""The native backend from Python: its sizes, its switches and its warnings."""

import dataclasses
import logging
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from snugllm import LLM, SamplingParams
from snugllm._native import instruction_sets
from snugllm.backends import create_backend
from snugllm.config import EngineArgs
from snugllm.errors import ConfigError, EngineError
from snugllm.graph.footprint import kv_bytes_per_token, scratch_bytes, weight_bytes
from snugllm.graph.placement import place
from snugllm.graph.weights import WeightFormat
from snugllm.memory import make_plan
from snugllm.weights.sources.dummy import DummyReader

PROMPT = {"prompt_token_ids": list(range(10, 58))}
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)


def prompt_logprobs(llm):
    (result,) = llm.generate(PROMPT, ONE_TOKEN, use_tqdm=False)
    return [each.logprob for entry in result.prompt_logprobs[1:] for each in entry.values()]


def load_backend(folder, form, **changes):
    plan = make_plan(EngineArgs.create(model=folder, device="cpu"))
    model = plan.model()
    formats = {name: form for name, spec in model.weights.items() if spec.role != "vector"}
    backend = create_backend(model, dataclasses.replace(plan.backend_settings(), **changes))
    backend.load(reader := DummyReader(model, formats))
    return backend, model, reader


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("snugllm"), "propagate", True)
    caplog.set_level(logging.INFO, "snugllm")
    return caplog


@pytest.mark.parametrize(
    "form",
    [
        WeightFormat("float32"),
        WeightFormat("bfloat16"),
        WeightFormat("fp8", 128),
        WeightFormat("int8"),
        WeightFormat("int8", 96, "float16", has_zeros=True),
        WeightFormat("int4", 64, "float16", has_zeros=True),
    ],
    ids=str,
)
def test_packed_weights_take_their_planned_bytes(tiny, form):
    backend, model, reader = load_backend(tiny("llama", intermediate_size=141), form)
    sizes = [weight_bytes(spec, reader.formats.get(name)) for name, spec in model.weights.items()]
    assert backend.memory_usage()["weights_bytes"] == sum(sizes)


@pytest.mark.parametrize("kv_type", ["float32", "bfloat16", "fp8_e5m2", "int8"])
def test_a_step_takes_its_planned_cache_and_arena(tiny, kv_type):
    with LLM(tiny("llama"), device="cpu", kv_cache_dtype=kv_type, num_threads=3) as llm:
        llm.generate(PROMPT, SamplingParams(max_tokens=1), use_tqdm=False)
        usage, model = llm.memory_usage(), llm.memory_plan.model()
    rows = {"tokens": 48, "outputs": 1}
    arena = place(model.decoder).arena_bytes(rows) + scratch_bytes(model.decoder, rows, 3)
    assert usage["activation_bytes"] == arena + 4 * model.vocab_size
    assert usage["kv_cache_bytes"] == 48 * kv_bytes_per_token(model.kv_groups[0], kv_type)


def test_every_instruction_set_gives_the_same_logprobs(tiny, monkeypatch):
    found = []
    for name in instruction_sets():
        monkeypatch.setenv("SNUGLLM_CPU_ISA", name)
        with LLM(tiny("llama"), device="cpu", dtype="float32") as llm:
            found.append(prompt_logprobs(llm))
    np.testing.assert_allclose(found, [found[-1]] * len(found), atol=1e-3)


def test_an_instruction_set_that_is_absent_is_refused(tiny, monkeypatch):
    monkeypatch.setenv("SNUGLLM_CPU_ISA", "mmx")
    with pytest.raises(ConfigError, match=r"SNUGLLM_CPU_ISA is 'mmx'.*portable"):
        LLM(tiny("llama"), device="cpu")


def test_a_block_size_that_the_tiles_cannot_hold_is_refused(tiny):
    with pytest.raises(ConfigError, match=r"block_size.*16"):
        LLM(tiny("llama"), device="cpu", block_size=24)


def test_slicing_the_logits_changes_no_prompt_logprob(tiny):
    found = []
    for step_tokens in (1, 7, 512):
        limits = {"max_num_batched_tokens": step_tokens, "max_num_seqs": 1}
        with LLM(tiny("llama"), device="cpu", **limits) as llm:
            found.append(prompt_logprobs(llm))
            assert llm.memory_plan.backend_settings().logits_rows < len(found[0])
    assert found[0] == found[1] == found[2]


def test_pinning_that_is_refused_gives_one_warning(tiny, log):
    pinning = {"num_threads": 2, "cores": (100_000, 100_001)}
    backend, _, reader = load_backend(tiny("llama"), WeightFormat("float16"), **pinning)
    backend.load(reader)
    assert len({id(each) for each in log.records if "not permitted" in each.message}) == 1
    assert backend.memory_usage()["weights_bytes"] > 0


def test_the_debug_switch_times_ops_and_finds_the_first_nan(tiny, tmp_path, monkeypatch, log):
    monkeypatch.setenv("SNUGLLM_DEBUG_OPS", "1")
    with LLM(tiny("llama"), device="cpu") as llm:
        prompt_logprobs(llm)
    assert "PagedAttention 64/64 at attention.py:" in log.text

    folder = shutil.copytree(tiny("llama"), tmp_path / "spoilt")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with (
        LLM(folder, device="cpu", dtype="float32") as llm,
        pytest.raises(EngineError, match=r"GatedLinear .* at mlp.py:\d+"),
    ):
        prompt_logprobs(llm)
