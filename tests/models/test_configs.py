"""What build_model makes of a config.json, good or bad. No weights are read."""

import copy
import math
import re
from dataclasses import replace

import pytest

from snugllm.config import EngineArgs, load_model_config
from snugllm.errors import ModelError
from snugllm.graph import ops
from snugllm.graph.footprint import kv_bytes_per_token
from snugllm.media.processors import load_processor
from snugllm.models import ARCHITECTURES, build_model
from tests.checkpoints import FAMILIES, FULL_SIZE

EVERY_MODALITY = frozenset({"image", "video", "audio"})


def build(folder, modalities=EVERY_MODALITY, **overrides):
    config = load_model_config(EngineArgs(model=str(folder), hf_overrides=overrides))
    return build_model(config, modalities=modalities)


@pytest.mark.parametrize(
    ("name", "billions", "kv_kib"),
    [
        ("granite-3.1-8b-instruct", 8.17, [160]),
        ("fuyu-8b", 9.41, [576]),
        ("Llama-3.1-8B-Instruct", 8.03, [128]),
        ("Qwen2.5-VL-3B-Instruct", 3.75, [36]),
        ("gemma-3-27b-it", 27.43, [80, 416]),
        ("InternVL2-2B", 2.21, [96]),
        ("Qwen3.5-0.8B", 0.75, [12]),
    ],
)
def test_full_size_models_have_their_published_sizes(name, billions, kv_kib):
    model = build(FULL_SIZE / name)
    assert round(sum(math.prod(each.shape) for each in model.weights.values()) / 1e9, 2) == billions
    assert [kv_bytes_per_token(group, "float16") / 1024 for group in model.kv_groups] == kv_kib


@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", 73.5), ("float32", 73.32121)])
def test_gemma_rounds_its_embedding_scale_to_the_dtype(dtype, scale):
    args = EngineArgs(model=str(FULL_SIZE / "gemma-3-27b-it"), dtype=dtype)
    assert build_model(load_model_config(args)).decoder.ops[0].scale == pytest.approx(scale)


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "qwen2_5_vl", "internvl", "fuyu"])
def test_an_encoder_that_no_modality_needs_is_left_unread(tiny, family):
    whole, text = build(tiny(family)), build(tiny(family), frozenset())
    assert not text.encoders and "media" not in text.decoder.float_inputs
    unread = {name for name in whole.weights if any(re.match(each, name) for each in text.unused)}
    assert unread == set(whole.encoders["vision"].weights) == set(whole.weights) - set(text.weights)


def test_the_last_mlp_runs_only_on_output_rows(tiny):
    mlps = [op for op in build(tiny("llama")).decoder.ops if isinstance(op, ops.GatedLinear)]
    assert [op.x.rows.name for op in mlps] == ["tokens", "outputs"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_finds_its_family(tiny, architecture):
    config = load_model_config(EngineArgs.create(model=tiny("llama")))
    damaged = {"architectures": [architecture], "hidden_size": "wide", "text_config": 5}
    with pytest.raises(ModelError, match="config"):
        build_model(replace(config, architecture=architecture, hf=damaged))


def test_fuyu_reads_its_sizes_past_an_empty_text_config(tiny):
    flat, nested = build(tiny("fuyu")), build(tiny("fuyu"), text_config={"model_type": "persimmon"})
    assert nested.weights == flat.weights
    assert nested.rotaries["rotary.0"].inverse_frequencies[2] == pytest.approx(25_000**-0.5)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", {"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*LlamaForCausalLM"),
        ("llama", {"rope_scaling": {"type": "xpos"}}, "type is 'xpos'.*llama3.*yarn"),
        ("phi3", {"partial_rotary_factor": 0.5}, "short_factor.*a list of 4 numbers"),
        ("gemma4_text", {"num_kv_shared_layers": 6}, "num_kv_shared_layers is 6"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("llama", {"rope_scaling": {"type": "linear"}}, r"rope_scaling\.factor is missing"),
        ("llama", {"hidden_size": None}, "hidden_size is missing.*hf_overrides"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers.*at most"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads is 3.*divisor"),
        ("llama", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("llama", {"tie_word_embeddings": "no"}, "true or false"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "softcapping.*not implemented"),
        ("gemma3", {"text_config": {"layer_types": ["chunked"] * 3}}, r"text_config\.layer_types"),
        ("qwen2_5_vl", {"rope_scaling": {"mrope_section": [1, 1, 1]}}, "add up to 8"),
        ("internvl", {"llm_config": {"model_type": "phi3"}}, "phi3.*internlm2"),
        ("internvl", {"vision_config": {"qk_normalization": True}}, "qk_normalization"),
    ],
)
def test_a_bad_config_is_refused_by_name(tiny, family, overrides, message):
    with pytest.raises(ModelError, match=message):
        build(tiny(family), **overrides)


def key_paths(section):
    for key, value in section.items():
        yield (key,)
        if isinstance(value, dict):
            yield from ((key, *path) for path in key_paths(value))


@pytest.mark.parametrize("family", FAMILIES)
def test_no_damaged_value_gives_any_other_error(tiny, family):
    config, refused = load_model_config(EngineArgs(model=str(tiny(family)))), 0
    for *parents, key in key_paths(config.hf):
        for value in (None, 0, -1, 7, 1e-30, 1e30, "x", [{}], {"a": 1}, True):
            section = damaged = copy.deepcopy(config.hf)
            for parent in parents:
                section = section[parent]
            section[key] = value
            try:
                build_model(replace(config, hf=damaged), modalities=EVERY_MODALITY)
                load_processor(replace(config, hf=damaged))
            except ModelError:
                refused += 1
    assert refused > 50
