import logging
import math

import gguf
import numpy as np
import pytest

import snugllm
from snugllm import LLM, SamplingParams
from snugllm._native import matrix_bytes
from snugllm.backends.torch.footprint import ELEMENT_BYTES
from snugllm.config.gguf.header import TYPES
from snugllm.config.section import Section
from snugllm.errors import ConfigError, ModelError
from snugllm.weights.gguf.blocks import LAYOUTS
from snugllm.weights.gguf.names import Names
from snugllm.weights.gguf.widened import WIDENED
from tests.gguf.files import converted, with_random_blocks, write
from tests.weights.decoding import assert_ranks_hold_slices, read_weights

PROMPT = {"prompt_token_ids": list(range(5, 85, 2))}
SCORED = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, prompt_logprobs=0)
SMALL = {"max_model_len": 64, "max_num_seqs": 2, "device": "cpu"}
K_TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q5_1")


def scored(model, **arguments):
    """The greedy tokens, and the logprob of each of the prompt's."""
    with LLM(str(model), **SMALL, **arguments) as llm:
        (result,) = llm.generate(PROMPT, SCORED, use_tqdm=False)
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return result.outputs[0].token_ids, np.array([each[token].logprob for token, each in pairs])


def assert_same(found, expected, tolerance=1e-4):
    assert found[0] == expected[0]
    np.testing.assert_allclose(found[1], expected[1], atol=tolerance)


def test_the_table_of_types_is_the_library_s():
    for number, each in TYPES.items():
        kind = gguf.GGMLQuantizationType(number)
        assert each == (kind.name, *gguf.GGML_QUANT_SIZES[kind])
    assert {each.name for each in TYPES.values() if each.num_weights > 1} == {*LAYOUTS, *WIDENED}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_type_takes_at_most_a_tenth_more(name):
    form, (size, num_bytes) = (
        LAYOUTS[name].form,
        gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]],
    )
    stored = 512 // size * num_bytes
    assert matrix_bytes(form, (16, 512)) / 16 <= 1.04 * stored
    on_torch = sum(width * ELEMENT_BYTES[kind] for width, kind in form.row_layout(512).values())
    assert on_torch <= 1.04 * stored


@pytest.mark.parametrize("name", [*LAYOUTS, *WIDENED])
def test_every_type_keeps_its_values(name, wide, tmp_path, caplog):
    keys, tensors = wide
    stored, floats = with_random_blocks(tensors, [name])
    quantized = write(tmp_path / "blocks.gguf", "llama", keys, stored)
    plain = write(tmp_path / "floats.gguf", "llama", keys, floats)
    with caplog.at_level(logging.INFO, "snugllm"):
        found, expected = read_weights(quantized), read_weights(plain)
    assert caplog.text.count(f"{name} weights are widened") == (name in WIDENED)
    for each in expected:
        np.testing.assert_array_equal(found[each], expected[each], err_msg=each)
    # The kernels round activations to 8 bits, and nothing else.
    errors = scored(quantized, dtype="float32")[1] - scored(plain, dtype="float32")[1]
    assert math.sqrt(np.mean(errors**2)) < 0.1


def test_mixed_types_on_torch_on_two_ranks_and_as_sharded_state(wide, tmp_path):
    keys, tensors = wide
    stored, floats = with_random_blocks(tensors, K_TYPES)
    path = write(tmp_path / "mixed.gguf", "llama", keys, stored)
    expected = scored(write(tmp_path / "floats.gguf", "llama", keys, floats), dtype="float32")
    assert_same(scored(path, dtype="float32", backend="torch"), expected, 1e-3)
    assert_ranks_hold_slices(path, 2)
    alone = scored(path)
    np.testing.assert_allclose(scored(path, tensor_parallel_size=2)[1], alone[1], atol=0.2)
    with LLM(str(path), **SMALL) as llm:
        llm.save_sharded_state(tmp_path / "state")
        text = llm.get_tokenizer().apply_chat_template([{"role": "user", "content": "in the"}])
    assert_same(scored(tmp_path / "state"), alone, 0)
    with LLM(str(tmp_path / "state"), **SMALL) as llm:
        assert text == llm.get_tokenizer().apply_chat_template(
            [{"role": "user", "content": "in the"}]
        )


@pytest.mark.parametrize(
    ("family", "architecture", "changes"),
    [
        ("llama", "llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", "llama", {}),
        ("mixtral", "llama", {}),
        ("granite", "granite", {}),
        ("granite_moe", "granitemoe", {}),
        ("qwen2", "qwen2", {"use_sliding_window": False}),
        ("qwen3", "qwen3", {"use_sliding_window": False}),
        ("qwen3_moe", "qwen3moe", {}),
        ("olmoe", "olmoe", {}),
        ("gpt_oss", "gpt-oss", {"swiglu_limit": 7.0}),
    ],
)
def test_a_float_file_is_its_checkpoint(family, architecture, changes, tiny, tmp_path):
    folder = tiny(family, **changes)
    path = write(tmp_path / "model.gguf", architecture, *converted(folder, architecture))
    assert_same(scored(path, dtype="float32"), scored(folder, dtype="float32"))


def test_a_prediction_head_lies_after_the_last_layer(tiny):
    plan = snugllm.plan(tiny("qwen3_5_text", mtp_num_hidden_layers=1), spec_method="mtp")
    specs = [each for each in plan.model().weights.values() if each.tensor.startswith("mtp.")]
    names = Names(
        "qwen35", Section({"num_hidden_layers": 4, "hidden_size": 8, "num_attention_heads": 1}), ()
    )
    places = {each.tensor: names.place(each).name for each in specs}
    assert len(set(places.values())) == len(places) == 15
    known = {each.format(bid=4) + ".weight" for each in gguf.TENSOR_NAMES.values()}
    assert all(each in known and each.startswith("blk.4.") for each in places.values())
    assert places["mtp.pre_fc_norm_hidden.weight"] == "blk.4.nextn.hnorm.weight"


def test_fused_tensors_and_quantized_experts(tiny, tmp_path):
    keys, tensors = converted(tiny("mixtral", intermediate_size=96), "llama")
    stored, floats = with_random_blocks(tensors, ["Q5_0", "Q8_0", "MXFP4", "Q4_1", "IQ4_NL"])
    expected = read_weights(write(tmp_path / "stacks.gguf", "llama", keys, stored))
    for layer in ("blk.0.", "blk.1."):
        for fused, parts, axis in [
            ("attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
            ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
        ]:
            arrays = [floats.pop(f"{layer}{part}.weight") for part in parts]
            floats[f"{layer}{fused}.weight"] = np.concatenate(arrays, axis)
    for name, found in read_weights(write(tmp_path / "fused.gguf", "llama", keys, floats)).items():
        np.testing.assert_array_equal(found, expected[name], err_msg=name)
    assert_ranks_hold_slices(tmp_path / "stacks.gguf", 2)


def test_llama_3_s_rope_comes_from_a_tensor(tiny, llama, tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"rope_type": "llama3", "original_max_position_embeddings": 32}
    keys, tensors = llama
    size = len(tensors["blk.0.attn_q.weight"]) // keys["llama.attention.head_count"]
    turns = 32 / math.tau * keys.get("llama.rope.freq_base", 1e4) ** (-np.arange(0, size, 2) / size)
    kept = np.clip((turns - 1) / 3, 0, 1)
    divisors = {"rope_freqs.weight": np.float32(1 / (kept + (1 - kept) / 8))}
    path = write(tmp_path / "model.gguf", "llama", keys, tensors | divisors)
    expected = scored(tiny("llama", rope_scaling=scaling), dtype="float32")
    assert_same(scored(path, dtype="float32"), expected)


def test_only_a_float_file_can_be_quantized(tiny, llama, tmp_path):
    keys, tensors = llama
    found = read_weights(write(tmp_path / "a.gguf", "llama", keys, tensors), quantization="int4")
    for name, expected in read_weights(tiny("llama"), quantization="int4").items():
        np.testing.assert_array_equal(found[name], expected, err_msg=name)
    path = write(tmp_path / "b.gguf", "llama", keys, with_random_blocks(tensors, ["Q4_0"])[0])
    with pytest.raises(ConfigError, match="already quantized"):
        read_weights(path, quantization="int8")
    assert read_weights(path, quantization="gguf", load_format="gguf").keys() == found.keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"blk.0.ffn_up.scale": np.ones(1, "f4")}, "unexpected tensor 'blk.0.ffn_up.scale'"),
        ({"blk.7.ffn_norm.weight": np.ones(64, "f4")}, "unexpected tensor 'blk.7"),
        ({"output_norm.weight": np.ones(32, "f4")}, r"output_norm.weight .* is F32 \[32\]"),
    ],
)
def test_every_tensor_is_accounted_for(change, message, llama, tmp_path):
    tensors = {name: each for name, each in (llama[1] | change).items() if each is not None}
    with pytest.raises(ModelError, match=message):
        read_weights(write(tmp_path / "model.gguf", "llama", llama[0], tensors))


def test_scales_that_are_not_finite_are_refused(llama, tmp_path):
    stored, _ = with_random_blocks(llama[1], ["Q4_0"])
    stored["blk.0.ffn_down.weight"][0][3, :2] = 255
    with pytest.raises(ModelError, match=r"blk\.0\.ffn_down.*not finite"):
        read_weights(write(tmp_path / "model.gguf", "llama", llama[0], stored))
