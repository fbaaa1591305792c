"""Adapters against peft, and beside each other."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from snugllm import plan
from snugllm.errors import RequestError
from snugllm.lora.request import LoRARequest
from tests.adapters.asking import GREEDY, PROMPT, SCORED, answer, error_against, logprobs, start

FOUR_BITS = {"dtype": "float16", "quantization": "int4"}
PATTERNS = {
    "r": 4,
    "use_rslora": True,
    "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
    "rank_pattern": {"v_proj": 13},
    "alpha_pattern": {r"1\.mlp\.up_proj": 24, "up_proj": 12},
}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text"])
def test_adapters_in_one_batch_give_the_logprobs_of_peft(tiny, trained, family, backend):
    base = tiny(family)
    adapters = [trained(base), trained(base, 1, **PATTERNS)]
    requests = [None, *(request for request, _ in adapters)]
    with start(base, backend=backend, max_loras=2, max_num_batched_tokens=32) as llm:
        bare, *outputs = llm.generate([PROMPT] * 3, SCORED, lora_request=requests)
    for (request, oracle), output in zip(adapters, outputs, strict=True):
        assert error_against(oracle, output) < 1e-4 < 0.05 < error_against(oracle, bare)
        assert output.lora_request == request
    with oracle.disable_adapter():
        assert error_against(oracle, bare) < 1e-4


def test_a_real_model_gives_the_logprobs_of_peft(trained):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    request, oracle = trained(name)
    with start(name) as llm:
        (output,) = llm.generate("The capital of France is", SCORED, lora_request=request)
    assert error_against(oracle, output) < 1e-3


def test_the_decoder_of_a_vision_model_is_adapted_and_its_tower_refused(tiny, trained):
    base, kind = tiny("gemma3"), "AutoModelForImageTextToText"
    request, oracle = trained(base, kind=kind, target_modules=r".*language_model.*_proj")
    with start(base) as llm:
        assert error_against(oracle, llm.generate(PROMPT, SCORED, lora_request=request)[0]) < 1e-4
        with pytest.raises(RequestError, match="vision_tower"):
            answer(llm, trained(base, kind=kind, target_modules=["q_proj"])[0])
    request, oracle = trained(base, kind=kind, target_modules=["q_proj"])
    with start(base, language_model_only=True) as llm:
        assert error_against(oracle, llm.generate(PROMPT, SCORED, lora_request=request)[0]) < 1e-4


def test_factors_for_a_tied_head_are_refused(tiny, trained, tmp_path):
    base = tiny(tie_word_embeddings=True)
    folder = shutil.copytree(trained(base)[0].path, tmp_path / "adapter")
    weights, ones = folder / "adapter_model.safetensors", np.ones((16, 64), np.float32)
    save_file(load_file(weights) | {"base_model.model.lm_head.lora_A.weight": ones}, weights)
    with start(base) as llm, pytest.raises(RequestError, match="lm_head"):
        answer(llm, LoRARequest("head", 1, folder))


def test_an_ungated_mlp_and_a_fused_projection_are_adapted(tiny, trained):
    base, kind = tiny("fuyu"), "AutoModelForImageTextToText"
    names = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]
    request, oracle = trained(base, kind=kind, target_modules=names)
    with start(base, language_model_only=True) as llm:
        assert error_against(oracle, llm.generate(PROMPT, SCORED, lora_request=request)[0]) < 1e-4


def test_an_embedder_is_adapted(tiny, trained):
    request, oracle = trained(tiny(), kind="AutoModel")
    with start(tiny(), runner="pooling", pooler_config={"use_activation": False}) as llm:
        (found,) = llm.encode(PROMPT, lora_request=request)
    expected = oracle(input_ids=torch.tensor([found.prompt_token_ids])).last_hidden_state[0, -1]
    assert np.allclose(found.outputs.data, expected.detach(), atol=1e-4)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_request_has_the_same_bits_alone_or_beside_others(tiny, trained, quantization):
    base, weights = tiny(), {"dtype": "bfloat16", "quantization": quantization}
    requests = [None, *(trained(base, seed)[0] for seed in range(3))]
    with start(base, enable_prefix_caching=False, **weights) as llm:
        alone = [answer(llm, each) for each in requests]
    assert len(set(map(tuple, alone))) == 4
    with start(base, enable_lora=False, **weights) as llm:
        assert answer(llm, None) == alone[0]
    with start(base, max_loras=2, num_threads=2, max_num_batched_tokens=24, **weights) as llm:
        outputs = llm.generate([PROMPT] * 12, GREEDY, lora_request=requests * 3)
    assert list(map(logprobs, outputs)) == alone * 3


def test_an_adapter_adds_little_to_the_error_of_a_quantized_base(tiny, trained):
    request, oracle = trained(tiny())
    with start(tiny(), dtype="float16", quantization="int8") as llm:
        bare, adapted = llm.generate([PROMPT] * 2, SCORED, lora_request=[None, request])
    with oracle.disable_adapter():
        rounding = error_against(oracle, bare)
    assert error_against(oracle, adapted) < 2 * rounding < error_against(oracle, bare)


def test_only_a_base_of_under_eight_bits_has_its_adapters_in_bytes(tiny):
    def slot(**settings):
        return plan(str(tiny()), device="cpu", enable_lora=True, **settings).adapter_bytes

    halved = slot(dtype="float16")
    assert slot(dtype="float16", quantization="int8") == halved
    assert slot(**FOUR_BITS, backend="torch") == halved
    assert slot(dtype="float32", quantization="int4") == 2 * halved
    assert 0.5 * halved < slot(**FOUR_BITS) < 0.57 * halved


def test_an_adapter_is_known_by_its_files(tiny, trained, tmp_path):
    first, second = (trained(tiny(), seed)[0] for seed in range(2))
    with start(tiny(), enable_prefix_caching=False) as llm:
        cold = [answer(llm, each) for each in (first, second, None)]
    same = LoRARequest("same", 1, tmp_path)
    with start(tiny()) as llm:
        for source, expected in zip((first, second), cold, strict=False):
            shutil.copytree(source.path, tmp_path, dirs_exist_ok=True)
            assert answer(llm, same) == expected
        assert answer(llm, None) == cold[2]
        assert llm.generate(PROMPT, GREEDY, lora_request=same)[0].num_cached_tokens == 32
        llm.sleep()
        llm.wake_up()
        assert answer(llm, same) == cold[1]


def test_rslora_scales_by_the_root_of_the_rank(tiny, trained):
    rooted, plain = trained(tiny(), lora_alpha=16, use_rslora=True), trained(tiny(), lora_alpha=64)
    with start(tiny()) as llm:
        assert answer(llm, rooted[0]) == answer(llm, plain[0])


@pytest.mark.parametrize("weights", [{"dtype": "float32"}, FOUR_BITS])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_plan_holds_every_slot(tiny, trained, backend, weights):
    with start(tiny(), max_loras=2, backend=backend, **weights) as llm:
        for seed in range(3):
            answer(llm, trained(tiny(), seed)[0])
        planned, held = llm.memory_plan, llm.memory_usage()
    assert held["weights_bytes"] == planned.weights_bytes
    bare = plan(str(tiny()), device="cpu", backend=backend, **weights)
    assert planned.weights_bytes - bare.weights_bytes == planned.adapter_bytes > 0


@pytest.fixture(scope="module")
def llm(tiny):
    with start(tiny()) as llm:
        yield llm


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"r": 17}, "max_lora_rank is 16"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(llm, tiny, trained, settings, name):
    with pytest.raises(RequestError, match=name):
        answer(llm, trained(tiny(), **settings)[0])


def test_damaged_files_fail_only_their_own_requests(llm, tiny, trained, tmp_path):
    good, bad = trained(tiny())[0], LoRARequest("bad", 2, tmp_path)
    with pytest.raises(RequestError, match=r"no adapter_config\.json"):
        answer(llm, bad)
    with pytest.raises(RequestError, match="base model that it was trained on"):
        answer(llm, trained(tiny(intermediate_size=96))[0])
    shutil.copytree(good.path, tmp_path, dirs_exist_ok=True)
    weights = tmp_path / "adapter_model.safetensors"
    tensors = load_file(weights)
    save_file({name: values * np.nan for name, values in tensors.items()}, weights)
    failed, answered = llm.generate([PROMPT] * 2, GREEDY, lora_request=[bad, good])
    assert "not finite" in failed.outputs[0].stop_reason
    assert logprobs(answered) == answer(llm, good)
    save_file(tensors, weights, {"note": json.dumps([0] * 100_000)})
    with pytest.raises(RequestError, match="lists more than"):
        answer(llm, bad)
    with start(tiny(), enable_lora=False) as bare, pytest.raises(RequestError, match="enable_lora"):
        answer(bare, good)
