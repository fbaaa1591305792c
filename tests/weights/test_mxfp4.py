"""gpt-oss as it is published, with its experts in MXFP4, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import snugllm
from snugllm.errors import ModelError
from tests.models.oracle import assert_agrees, engine, greedy, reference_logprobs
from tests.weights.decoding import assert_ranks_hold_slices, edited, read_weights

SETTINGS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
WIDTH = 96
PROMPT = {"prompt_token_ids": list(range(7, 80))}


@pytest.fixture(scope="module")
def published(tiny, tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("mxfp4"), np.random.default_rng(0)
    with edited(tiny("gpt_oss", hidden_size=WIDTH, intermediate_size=WIDTH), folder) as found:
        config, tensors = found
        config["quantization_config"] = SETTINGS
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name)[1].shape
            groups = (count, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = ("U8", random.integers(0, 256, (*groups, 16), np.uint8))
            tensors[f"{name}_scales"] = ("U8", random.integers(120, 124, groups, np.uint8))
    return folder


@pytest.fixture(scope="module")
def reference(published):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        published,
        dtype=torch.float32,
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        output_loading_info=True,
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.float().eval()


def test_the_weights_are_those_of_transformers(published, reference):
    found = read_weights(published)
    for index, layer in enumerate(reference.model.layers):
        experts = layer.mlp.experts
        gate_and_up, down = (it.detach().mT for it in (experts.gate_up_proj, experts.down_proj))
        stacks = {"gate": gate_and_up[:, ::2], "up": gate_and_up[:, 1::2], "down": down}
        for module, stack in stacks.items():
            for expert, expected in enumerate(stack):
                name = f"model.layers.{index}.mlp.experts.{expert}.{module}_proj.weight"
                np.testing.assert_array_equal(found[name], expected.numpy(), err_msg=name)


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_hold_slices(published, size):
    assert_ranks_hold_slices(published, size)


def test_both_backends_agree_with_transformers(published, reference):
    with engine(published, backend="torch") as llm:
        exact = greedy(llm, PROMPT, prompt_logprobs=3)
    expected = reference_logprobs(reference, exact)
    assert_agrees(exact, expected)
    with engine(published) as llm:
        rows = greedy(llm, PROMPT, 1, prompt_logprobs=0).prompt_logprobs[1:]
    errors = [
        abs(it.logprob - expected[at, key])
        for at, row in enumerate(rows)
        for key, it in row.items()
    ]
    # The native kernels round activations to 8 bits, which can also turn a router's near-tie.
    assert np.median(errors) < 0.02


def test_the_experts_stay_at_4_bits(tiny, published):
    floats = snugllm.plan(
        str(tiny("gpt_oss", hidden_size=WIDTH, intermediate_size=WIDTH)),
        device="cpu",
        dtype="bfloat16",
    )
    num_weights = 2 * 6 * 3 * WIDTH**2
    with engine(published, dtype="bfloat16") as llm:
        planned, held = llm.memory_plan.weights_bytes, llm.memory_usage()["weights_bytes"]
    assert floats.weights_bytes - planned == pytest.approx(num_weights * (16 - 4.25) / 8, rel=0.02)
    assert held == pytest.approx(planned, rel=0.02)


def test_a_scale_that_is_not_a_number_is_refused(published, tmp_path):
    with edited(published, tmp_path) as (_, tensors):
        name = "model.layers.1.mlp.experts.down_proj_scales"
        tensors[name] = ("U8", np.full_like(tensors[name][1], 255))
    with pytest.raises(ModelError, match=r"down_proj_scales .* not finite"):
        engine(tmp_path)
