"""Adapters on every kind of base model, on both backends and on two ranks."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from snugllm.errors import RequestError
from snugllm.graph import extents
from snugllm.graph.adapters import AdapterRoom
from snugllm.lora.request import LoRARequest
from tests.adapters.asking import GREEDY, PROMPT, SCORED, answer, error_against, logprobs, start
from tests.gguf.files import converted, with_random_blocks, write
from tests.packing.asking import SMALL, budget
from tests.weights.decoding import read_weights
from tests.weights.test_published import NAMES, PUBLISHED

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
TARGETS = {
    "phi3": "all-linear",
    "gemma4_text": "all-linear",
    "lfm2": "all-linear",
    "qwen3_5_text": "all-linear",
    "qwen3_5_moe": [*ATTENTION, *DELTA_NET, "shared_expert.up_proj", "shared_expert_gate"],
    "qwen3_moe": ATTENTION,
    "gpt_oss": ATTENTION,
}


def scores(llm, adapter, prompt=PROMPT):
    (output,) = llm.generate(prompt, SCORED, lora_request=adapter)
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return np.array([each[token].logprob for token, each in pairs])


def rms(errors):
    return np.sqrt(np.mean(errors**2))


def written(folder, tensors):
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 4}))
    return LoRARequest("written", 1, folder)


def factors(module, outputs, inputs, random):
    return {
        f"base_model.model.{module}.lora_{half}.weight": random.normal(0, 0.1, shape).astype("f")
        for half, shape in (("A", (4, inputs)), ("B", (outputs, 4)))
    }


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("family", TARGETS)
def test_hybrids_mixtures_and_fused_families_give_the_logprobs_of_peft(
    tiny, trained, family, backend
):
    request, oracle = trained(tiny(family), target_modules=TARGETS[family])
    with start(tiny(family), backend=backend, max_num_batched_tokens=32) as llm:
        bare, adapted = llm.generate([PROMPT] * 2, SCORED, lora_request=[None, request])
    assert error_against(oracle, adapted) < 2e-4 < 0.02 < error_against(oracle, bare)


@pytest.mark.parametrize(("family", "backend"), [("qwen3_5_moe", "native"), ("phi3", "torch")])
def test_two_ranks_each_apply_their_part(tiny, trained, family, backend):
    request, oracle = trained(tiny(family), target_modules=TARGETS[family])
    with start(tiny(family), backend=backend, tensor_parallel_size=2) as llm:
        assert error_against(oracle, llm.generate(PROMPT, SCORED, lora_request=request)[0]) < 2e-4


def test_a_recurrent_state_is_cached_for_its_own_adapter_only(tiny, trained):
    base = tiny("qwen3_5_text")
    requests = [None, *(trained(base, seed)[0] for seed in range(2))]
    with start(base, enable_prefix_caching=False) as llm:
        cold = [answer(llm, each) for each in requests]
    with start(base) as llm:
        outputs = [llm.generate(PROMPT, GREEDY, lora_request=each)[0] for each in requests * 2]
    assert list(map(logprobs, outputs)) == cold * 2
    assert [each.num_cached_tokens > 0 for each in outputs] == [False] * 3 + [True] * 3


def test_a_router_is_adapted_and_experts_are_refused(tiny, trained, tmp_path):
    base, random, name = tiny("qwen3_moe"), np.random.default_rng(0), "model.layers.0.mlp.gate"
    merged = shutil.copytree(base, tmp_path / "merged")
    tensors = load_file(merged / "model.safetensors")
    down, up = (pair := factors(name, *tensors[f"{name}.weight"].shape, random)).values()
    tensors[f"{name}.weight"] += up @ down
    save_file(tensors, merged / "model.safetensors")
    with start(base) as llm, start(merged) as oracle:
        found = scores(llm, written(tmp_path / "router", pair))
        assert np.allclose(found, scores(oracle, None), atol=1e-4)
        assert not np.allclose(found, scores(llm, None), atol=1e-2)
        expert = factors("model.layers.0.mlp.experts.1.up_proj", 72, 64, random)
        with pytest.raises(RequestError, match=r"experts\.1\.up_proj"):
            answer(llm, written(tmp_path / "expert", expert))
        stacked = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}
        with pytest.raises(RequestError, match="target_parameters"):
            answer(llm, trained(base, **stacked)[0])


def test_a_gguf_file_takes_the_adapter_of_its_checkpoint(tiny, trained, tmp_path):
    """The converter has moved the rows of its queries and keys."""
    request, oracle = trained(tiny())
    keys, tensors = converted(tiny(), "llama")
    with start(str(write(tmp_path / "model.gguf", "llama", keys, tensors))) as llm:
        assert error_against(oracle, llm.generate(PROMPT, SCORED, lora_request=request)[0]) < 1e-4
    stored, floats = with_random_blocks(tensors, ["Q4_0", "Q8_0", "Q5_1"])
    with start(str(write(tmp_path / "floats.gguf", "llama", keys, floats))) as llm:
        expected, bare = scores(llm, request), scores(llm, None)
    path = str(write(tmp_path / "blocks.gguf", "llama", keys, stored))
    # The native kernels round activations to 8 bits.
    for backend, tolerance in (("torch", 1e-3), ("native", rms(bare - expected) / 5)):
        with start(path, backend=backend) as llm:
            assert rms(scores(llm, request) - expected) < tolerance


def test_factors_in_bytes_add_little_to_the_error_of_a_four_bit_base(tiny, trained, monkeypatch):
    def scored(**settings):
        with start(tiny(), dtype="float16", **settings) as llm:
            return scores(llm, trained(tiny())[0])

    exact, in_bytes = scored(), scored(quantization="int4")
    monkeypatch.setattr(AdapterRoom, "element_bytes", lambda *_: 2)
    in_halves = scored(quantization="int4")
    assert 0 < rms(in_bytes - in_halves) < rms(in_halves - exact) / 4


def test_packed_and_paged_weights_give_the_same_bits(tiny, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGLLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(extents, "_PIECE_BYTES", 5000)
    base, settings = tiny(intermediate_size=1000), {"dtype": "float16", "quantization": "int4"}
    request = trained(base)[0]
    with start(base, **settings) as llm:
        expected = answer(llm, request)
        llm.save_sharded_state(tmp_path / "packed")
    with start(tmp_path / "packed", **settings) as llm:
        assert answer(llm, request) == expected
    settings |= {"enable_lora": True, "weight_paging": "all", "num_threads": 1}
    with start(base, memory_budget=budget(base, 0, **settings), **SMALL, **settings) as llm:
        assert llm.memory_plan.paged_bytes > 0
        assert answer(llm, request) == expected


@pytest.mark.parametrize("name", NAMES)
def test_a_published_quantized_base_is_adapted_as_its_floats_are(name, tmp_path):
    weights, random, tensors = read_weights(PUBLISHED / name), np.random.default_rng(0), {}
    for key in (each for each in weights if each.endswith("_proj.weight")):
        tensors |= factors(key.removesuffix(".weight"), *weights[key].shape, random)
    request, plain = written(tmp_path / "adapter", tensors), tmp_path / "floats"
    config = json.loads((PUBLISHED / name / "config.json").read_text())
    del config["quantization_config"]
    plain.mkdir()
    (plain / "config.json").write_text(json.dumps(config))
    save_file(weights, plain / "model.safetensors")
    prompt = {"prompt_token_ids": list(range(5, 45))}
    settings = {"skip_tokenizer_init": True, "max_model_len": 64}
    with start(plain, **settings) as llm:
        expected, bare = scores(llm, request, prompt), scores(llm, None, prompt)
    for backend, tolerance in (("torch", 1e-3), ("native", rms(bare - expected) / 5)):
        with start(PUBLISHED / name, backend=backend, **settings) as llm:
            assert rms(scores(llm, request, prompt) - expected) < tolerance
