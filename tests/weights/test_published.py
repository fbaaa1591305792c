"""Checkpoints written by AutoAWQ, AutoGPTQ, transformers and an older compressed-tensors."""

import hashlib
import json
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from snugllm import LLM, SamplingParams
from snugllm.errors import ConfigError, ModelError
from snugllm.weights import sources, storage
from tests.checkpoints import FULL_SIZE
from tests.weights.decoding import (
    assert_ranks_hold_slices,
    choose_formats,
    edited,
    opened,
    read_weights,
    trace,
)

PUBLISHED = Path(__file__).parent / "published"
NAMES = ["awq", "gptq-desc-act", "gptq-8bit", "compressed-tensors-actorder", "fp8-block"]
DOWN = "model.layers.0.mlp.down_proj"


def expected(name):
    return json.loads((PUBLISHED / name / "expected.json").read_text())


def assert_decodes_as(folder, name, **arguments):
    weights, digests = read_weights(folder, **arguments), expected(name)["digests"]
    assert len(digests) >= 6
    assert {key: hashlib.sha256(weights[key] + 0).hexdigest()[:16] for key in digests} == digests


@pytest.mark.parametrize("name", NAMES)
def test_weights_equal_the_library_s_bit_for_bit(name):
    assert_decodes_as(PUBLISHED / name, name)
    with opened(PUBLISHED / name) as (_, source):
        assert source.formats == choose_formats(*trace(PUBLISHED / name))
        assert source.formats[f"{DOWN}.weight"].quantized


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_match_the_library_s(name):
    reference = expected(name)
    with LLM(str(PUBLISHED / name), skip_tokenizer_init=True, max_logprobs=-1) as llm:
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=-1)
        (result,) = llm.generate({"prompt_token_ids": reference["prompt"]}, params)
    found = [result.outputs[0].logprobs[0][token].logprob for token in range(64)]
    np.testing.assert_allclose(found, reference["logprobs"], atol=0.06)


@pytest.mark.parametrize("name", NAMES)
def test_matrices_larger_than_the_staging_buffer_decode_alike(name, monkeypatch):
    monkeypatch.setattr(sources, "STAGING_BYTES", 2 * 1800)
    monkeypatch.setattr(storage.row_batches, "__defaults__", (1,))
    assert_decodes_as(PUBLISHED / name, name)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_hold_slices(name, size):
    assert_ranks_hold_slices(PUBLISHED / name, size)


def test_gptq_v2_stores_zeros_as_they_are(tmp_path):
    with edited(PUBLISHED / "gptq-desc-act", tmp_path) as (config, tensors):
        config["quantization_config"]["checkpoint_format"] = "gptq_v2"
        for name in filter(lambda name: name.endswith("qzeros"), tensors):
            tensors[name][1][:] += 0x11111111
    assert_decodes_as(tmp_path, "gptq-desc-act")


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq-desc-act", "quantize_config.json", {"bits": "4", "group_size": 32.0, "desc_act": 1}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(tmp_path, name, file, settings):
    with edited(PUBLISHED / name, tmp_path) as (config, _):
        del config["quantization_config"]
    with pytest.raises(ModelError, match=r"looks quantized, but config\.json has no"):
        read_weights(tmp_path)
    (tmp_path / file).write_text(json.dumps(settings), encoding="utf-8-sig")
    assert_decodes_as(tmp_path, name)


def test_a_layer_left_unquantized_without_notice_loads_unless_it_could_break_a_budget(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("snugllm"), "propagate", True)
    with edited(PUBLISHED / "awq", tmp_path) as (config, _):
        del config["quantization_config"]["modules_to_not_convert"]
    np.testing.assert_equal(read_weights(tmp_path), read_weights(PUBLISHED / "awq"))
    assert "k_proj.weight, are not quantized" in caplog.text
    with pytest.raises(ModelError, match=r"k_proj.*more than planned.*modules_to_not_convert"):
        read_weights(tmp_path, memory_budget="1GiB")


def test_a_layer_quantized_against_the_config_s_word_loads(tmp_path):
    with edited(PUBLISHED / "awq", tmp_path) as (config, _):
        config["quantization_config"]["modules_to_not_convert"] += ["mlp"]
    assert_decodes_as(tmp_path, "awq")


def test_gptq_rules_choose_each_module_s_format(tiny):
    rules = {r"-:.*\.0\.mlp\..*": {}, r"+:.*down_proj": {"bits": 8, "group_size": -1}}
    settings = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 32,
        "dynamic": rules,
        "lm_head": True,
    }
    formats = choose_formats(*trace(tiny("llama"), hf_overrides={"quantization_config": settings}))
    names = [f"{DOWN}", "model.layers.1.mlp.down_proj", "model.layers.1.mlp.up_proj", "lm_head"]
    found = [
        (formats[f"{name}.weight"].kind, formats[f"{name}.weight"].group_size) for name in names
    ]
    assert found == [("bfloat16", 0), ("int8", 0), ("int4", 32), ("int4", 32)]


@pytest.mark.parametrize("tower", ["re:visual.*", "re:model.visual.*"])
def test_ignored_modules_may_be_named_in_either_layout(tower):
    weights = {"num_bits": 8, "strategy": "channel"}
    settings = compressed_tensors(weights, "int-quantized")
    settings["ignore"] = [tower, "model.language_model.layers.0.mlp.down_proj"]
    model, config, args = trace(
        FULL_SIZE / "Qwen2.5-VL-3B-Instruct",
        modalities=["image"],
        hf_overrides={"quantization_config": settings},
    )
    formats = choose_formats(model, config, args)
    quantized = {name for name, form in formats.items() if form.quantized}
    linear = {name for name, spec in model.weights.items() if spec.role == "linear"}
    assert quantized == linear - {f"{DOWN}.weight"}


@pytest.mark.parametrize(
    ("name", "part"),
    [
        *(("awq", each) for each in ("qweight", "qzeros", "scales")),
        *(("gptq-desc-act", each) for each in ("qweight", "g_idx")),
        *(
            ("compressed-tensors-actorder", f"weight_{each}")
            for each in ("packed", "scale", "g_idx")
        ),
        *(("fp8-block", each) for each in ("weight", "weight_scale_inv")),
    ],
)
def test_a_removed_or_renamed_part_is_named(tmp_path, name, part):
    with edited(PUBLISHED / name, tmp_path) as (_, tensors):
        del tensors[f"{DOWN}.{part}"]
    with pytest.raises(ModelError, match=f"lacks tensor {DOWN}.{part}\\. "):
        read_weights(tmp_path)
    with edited(PUBLISHED / name, tmp_path) as (_, tensors):
        tensors[f"{DOWN}.other"] = tensors.pop(f"{DOWN}.{part}")
    with pytest.raises(ModelError, match=f"{DOWN}.{part}, .* unexpected tensor {DOWN}.other"):
        read_weights(tmp_path)


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [
        ("g_idx", 7, "does not make groups"),
        ("scales", np.nan, "not finite"),
        ("bias", 1, "no bias"),
    ],
)
def test_impossible_values_are_refused(tmp_path, part, value, words):
    with edited(PUBLISHED / "gptq-desc-act", tmp_path) as (_, tensors):
        tensors[f"{DOWN}.{part}"][1][0] = value
    with pytest.raises(ModelError, match=f"{DOWN}.{part} .*{words}"):
        read_weights(tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"desc_act": False}, "g_idx .*reorders columns"), ({"sym": True}, "qzeros .*symmetric")],
)
def test_a_config_that_belies_the_tensors_is_refused(tmp_path, change, words):
    with edited(PUBLISHED / "gptq-desc-act", tmp_path) as (config, _):
        config["quantization_config"] |= change
    with pytest.raises(ModelError, match=words):
        read_weights(tmp_path)


def test_scales_are_never_rounded(tmp_path):
    with edited(PUBLISHED / "awq", tmp_path) as (_, tensors):
        scales = tensors[f"{DOWN}.scales"][1].astype(np.float32) * np.float32(2**-20)
        tensors[f"{DOWN}.scales"] = ("F32", scales)
    with pytest.raises(ModelError, match=re.escape("hf_overrides={'dtype': 'bfloat16'}")):
        read_weights(tmp_path)
    found = read_weights(tmp_path, hf_overrides={"dtype": "bfloat16"})[f"{DOWN}.weight"]
    np.testing.assert_equal(found * 2**20, read_weights(PUBLISHED / "awq")[f"{DOWN}.weight"])


def compressed_tensors(weights, layout="pack-quantized", **others):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": groups,
        **others,
    }


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt"}, "modelopt"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "groups of 16"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (compressed_tensors({"num_bits": 4}, "nvfp4-pack-quantized"), "nvfp4"),
        (compressed_tensors({"num_bits": 4}, "marlin-24"), "marlin-24"),
        (compressed_tensors({"num_bits": 2}), "2-bit int"),
        (compressed_tensors({"strategy": "tensor_group"}), "tensor_group"),
        (
            compressed_tensors({"num_bits": 4}, sparsity_config={"format": "sparse-24-bitmask"}),
            "sparse-24",
        ),
        (
            compressed_tensors({"num_bits": 4}, transform_config={"config_groups": {"R1": {}}}),
            "transform",
        ),
        (compressed_tensors({"num_bits": 4}, ignore=["re:("]), "malformed"),
        ({"quant_method": "gptq"}, "malformed.*bits"),
        ("gptq", "malformed"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name_without_the_weights(tmp_path, settings, words):
    shutil.copy(PUBLISHED / "awq" / "config.json", tmp_path)
    with pytest.raises(ModelError, match=words):
        trace(tmp_path, hf_overrides={"quantization_config": settings})


def test_the_quantization_argument_must_agree_with_the_checkpoint(tiny):
    assert_decodes_as(PUBLISHED / "awq", "awq", quantization="awq_marlin")
    assert_decodes_as(PUBLISHED / "fp8-block", "fp8-block", quantization="fp8")
    for method in ("gptq", "int4"):
        with pytest.raises(ConfigError, match="already quantized by awq"):
            trace(PUBLISHED / "awq", quantization=method)
    with pytest.raises(ConfigError, match=r"is not\. Use 'int4'"):
        trace(tiny("llama"), quantization="awq")
