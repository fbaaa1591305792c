"""Quantized experts: while loading, and in the published formats, apart or stacked."""

import numpy as np
import pytest

import snugllm
from snugllm.errors import ModelError
from tests.models.oracle import engine, greedy
from tests.weights.decoding import (
    E4M3,
    assert_ranks_hold_slices,
    choose_formats,
    edited,
    read_weights,
    trace,
)
from tests.weights.test_published import PUBLISHED

PROMPT = {"prompt_token_ids": list(range(3, 40))}
MODULES = ("gate_proj", "up_proj", "down_proj")
NUM_EXPERTS = 3


def prompt_logprobs(folder, **arguments):
    with engine(folder, skip_tokenizer_init=True, max_model_len=64, **arguments) as llm:
        rows = greedy(llm, PROMPT, 1, prompt_logprobs=0).prompt_logprobs[1:]
    return np.array([entry.logprob for row in rows for entry in row.values()])


@pytest.mark.parametrize("method", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("family", ["granite_moe", "gpt_oss"])
def test_experts_are_quantized_and_routers_are_not(tiny, family, method):
    folder = tiny(family, hidden_size=128, intermediate_size=256)
    formats = choose_formats(*trace(folder, quantization=method))
    assert {form.kind for name, form in formats.items() if ".experts." in name} == {method}
    assert {form.kind for name, form in formats.items() if "router" in name} == {"bfloat16"}
    assert_ranks_hold_slices(folder, 2, quantization=method)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", sorted(p.parent.name for p in PUBLISHED.glob("*/config.json")))
def test_copies_of_a_published_mlp_mix_to_that_mlp(tmp_path, name, backend):
    """Mixtral's weights add up to 1, whatever its router chooses."""
    with edited(PUBLISHED / name, tmp_path) as (config, tensors):
        config |= {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
        config |= {"num_local_experts": NUM_EXPERTS, "num_experts_per_tok": 2}
        for key in [key for key in tensors if ".mlp." in key]:
            layer, _, rest = key.partition(".mlp.")
            module, _, part = rest.partition(".")
            block, own = f"{layer}.block_sparse_moe", ("w1", "w3", "w2")[MODULES.index(module)]
            tensor = tensors.pop(key)
            tensors |= {f"{block}.experts.{e}.{own}.{part}": tensor for e in range(NUM_EXPERTS)}
            router = np.random.default_rng(0).normal(size=(NUM_EXPERTS, config["hidden_size"]))
            tensors[f"{block}.gate.weight"] = ("F32", np.float32(router / 8))
    formats = choose_formats(*trace(tmp_path))
    assert formats["model.layers.0.block_sparse_moe.experts.2.w2.weight"].quantized
    found, expected = (prompt_logprobs(it, backend=backend) for it in (tmp_path, PUBLISHED / name))
    np.testing.assert_allclose(found, expected, atol=0.02 if backend == "native" else 1e-4)


def stack_in_fp8(source, folder, width, transposed):
    """Writes random FP8 stacks with a scale for each 32 x 32, and returns each expert's weights."""
    random, expected = np.random.default_rng(0), {}
    with edited(source, folder) as (config, tensors):
        settings = {"weight_block_size": [32, 32], "modules_to_not_convert": ["self_attn"]}
        config["quantization_config"] = {"quant_method": "fp8", **settings}
        for key in [key for key in tensors if ".experts." in key]:
            del tensors[key]
        prefix = "model.layers.0.mlp.experts"
        for stack, shape in (("gate_up_proj", (2 * width, 64)), ("down_proj", (64, width))):
            codes = random.integers(0, 0x70, (6, *shape), np.uint8)
            scales = np.float32(random.uniform(1, 2, (6, *(-(-each // 32) for each in shape))))
            spread = scales.repeat(32, 1).repeat(32, 2)[:, : shape[0], : shape[1]]
            modules = MODULES[2:] if stack == "down_proj" else MODULES[:2]
            for expert, whole in enumerate(E4M3[codes] * spread):
                for module, part in zip(modules, np.split(whole, len(modules)), strict=True):
                    expected[f"{prefix}.{expert}.{module}.weight"] = part
            axes = (0, 2, 1) if transposed else (0, 1, 2)
            tensors[f"{prefix}.{stack}"] = ("F8_E4M3", codes.transpose(axes))
            tensors[f"{prefix}.{stack}_scale_inv"] = ("F32", scales.transpose(axes))
    return expected


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_of_fp8_blocks(tiny, tmp_path, transposed):
    source = tiny("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=96)
    expected, found = stack_in_fp8(source, tmp_path, 96, transposed), read_weights(tmp_path)
    assert len(expected) == 18
    for name, weights in expected.items():
        np.testing.assert_array_equal(found[name], weights, err_msg=name)
    assert_ranks_hold_slices(tmp_path, 3)


def test_blocks_that_straddle_the_gate_and_up_outputs_are_refused(tiny, tmp_path):
    source = tiny("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=56)
    stack_in_fp8(source, tmp_path, 56, transposed=False)
    with pytest.raises(ModelError, match=r"gate_up_proj_scale_inv .* unfit for experts 56 wide"):
        read_weights(tmp_path)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_plan_tells_total_and_active_weights(tiny, backend):
    folder, arguments = str(tiny("mixtral")), {"device": "cpu", "backend": backend}
    arguments |= {"hf_overrides": {"intermediate_size": 96}, "load_format": "dummy"}
    plan = snugllm.plan(folder, **arguments)
    # Two layers, with three idle experts of three bfloat16 matrices.
    assert plan.weights_bytes - plan.active_weights_bytes == 2 * 3 * 3 * 96 * 64 * 2
    assert "KiB active)" in str(plan)
    dense = snugllm.plan(str(tiny("llama")), **arguments)
    assert dense.active_weights_bytes == dense.weights_bytes and "active" not in str(dense)
