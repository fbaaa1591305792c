import json

import pytest

from snugllm.config import EngineArgs, ModelFiles, load_model_config
from snugllm.config.section import Section
from snugllm.config.sharded import MARKER
from snugllm.errors import ConfigError, ModelError
from snugllm.layers.rotary import rope_settings
from tests.checkpoints import FULL_SIZE

BASE = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 100}


def load(folder, config, **arguments):
    (folder / "config.json").write_text(json.dumps({**BASE, **config}))
    return load_model_config(EngineArgs(model=folder, **arguments))


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("Llama-3.1-8B-Instruct", 131072),
        ("gemma-3-27b-it", 131072),
        ("fuyu-8b", 16384),
        ("InternVL2-2B", 32768),
        ("Qwen2.5-VL-3B-Instruct", 128000),
    ],
)
def test_lengths_of_published_configs(name, length):
    assert load_model_config(EngineArgs(model=FULL_SIZE / name)).max_position == length


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"type": "linear", "factor": 2.0}, 200),
        ({"rope_type": "llama3", "factor": 8.0}, 100),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
    ],
)
def test_rope_scaling_and_length(tmp_path, rope, length):
    assert load(tmp_path, {"rope_scaling": rope}).max_position == length


@pytest.mark.parametrize(
    ("config", "asked", "dtype"),
    [
        ({"torch_dtype": "float16"}, "auto", "float16"),
        ({"dtype": "float32"}, "auto", "bfloat16"),
        ({"text_config": {"dtype": "float16"}}, "auto", "float16"),
        ({"dtype": "bfloat16"}, "float", "float32"),
        ({"model_type": "gemma3_text", "torch_dtype": "float16"}, "auto", "bfloat16"),
        ({"model_type": "gemma3", "dtype": "float16", MARKER: True}, "auto", "float16"),
    ],
)
def test_dtype(tmp_path, config, asked, dtype):
    assert load(tmp_path, config, dtype=asked).dtype == dtype


def test_gemma_3_is_refused_in_float16(tmp_path):
    with pytest.raises(ConfigError, match=r"float16.*Gemma 3.*bfloat16"):
        load(tmp_path, {"model_type": "gemma3", "text_config": {}}, dtype="half")


def test_whole_numbers_may_have_a_point(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2.0, 7], "top_k": 50.0}')
    rope = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8192.0}
    config = load(tmp_path, {"max_position_embeddings": 8192.0, "rope_scaling": rope})
    found = (config.max_position, *config.eos_token_ids, config.generation["top_k"])
    assert repr(found) == "(16384, 2, 7, 50)"


def test_overrides_merge_sections_and_replace_other_values(tmp_path):
    stored = {"text_config": {"a": 1, "b": 2}, "rope_scaling": {"type": "linear", "factor": 2}}
    overrides = {"text_config": {"b": 3}, "rope_scaling": {"rope_type": "default"}}
    config = load(tmp_path, stored, hf_overrides=overrides)
    assert (config.text["a"], config.text["b"]) == (1, 3)
    assert config.hf["rope_scaling"] == {"rope_type": "default"}


YARN = {"rope_type": "yarn", "factor": 4}
LINEAR = {"rope_type": "linear", "factor": 2}


@pytest.mark.parametrize("section", [None, "text_config"])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 500, "rope_scaling": LINEAR},
        {"rope_parameters": LINEAR | {"rope_theta": 500}},
    ],
    ids=["old", "new"],
)
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"rope_theta": 9}, (9, "linear")),
        ({"rope_scaling": YARN}, (500, "yarn")),
        ({"rope_parameters": YARN}, (500, "yarn")),
        ({"rope_scaling": YARN, "rope_theta": 9}, (9, "yarn")),
        ({"rope_parameters": YARN | {"rope_theta": 9}}, (9, "yarn")),
        ({"rope_scaling": None}, (500, "default")),
        ({"rope_parameters": {"rope_theta": 9}}, (9, "linear")),
    ],
    ids=str,
)
def test_rope_is_overridden_however_either_side_spells_it(
    tmp_path, section, stored, given, expected
):
    for overrides in (given, {section: given} if section else given):
        hf = load(tmp_path, {section: stored} if section else stored, hf_overrides=overrides).hf
        rope = rope_settings(Section(hf[section] if section else hf))
        assert (rope.get("rope_theta"), rope.get("rope_type")) == expected


def test_an_override_of_rope_keeps_what_is_no_part_of_it(tmp_path):
    near, overrides = {"rope_theta": 10}, {"rope_scaling": YARN}
    layers = {"sliding_attention": near, "full_attention": LINEAR | {"rope_theta": 500}}
    found = load(tmp_path, {"rope_parameters": layers}, hf_overrides=overrides).hf[
        "rope_parameters"
    ]
    assert found == {"sliding_attention": near, "full_attention": YARN | {"rope_theta": 500}}
    queries = {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 50}
    found = load(tmp_path, {"rope_parameters": LINEAR | queries}, hf_overrides=overrides).hf
    assert found["rope_parameters"] == YARN | queries


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_config_as_editors_save_it(tmp_path, encoding):
    text = json.dumps({**BASE, "note": "café"}, indent=1, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_model_config(EngineArgs(model=tmp_path)).hf == {**BASE, "note": "café"}


def test_a_config_that_is_not_unicode_is_refused(tmp_path):
    (tmp_path / "config.json").write_bytes('{"note": "café"}'.encode("cp1252"))
    with pytest.raises(ModelError, match=r"config.json is not UTF-8 text. Save it as UTF-8"):
        load_model_config(EngineArgs(model=tmp_path))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"architectures": [', "config.json is not valid JSON"),
        ("config.json", "[]", "must hold a JSON object"),
        ("config.json", "{}", "names no architecture"),
        ("config.json", json.dumps({**BASE, "n_positions": "many"}), "n_positions as 'many'"),
        ("model.gguf", "", "model.gguf is truncated"),
        ("adapter_config.json", "{}", "LoRA adapter"),
        ("README.md", "", "has no config.json"),
    ],
)
def test_unusable_folders(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ModelError, match=message):
        load_model_config(EngineArgs(model=tmp_path))


def test_names_that_are_no_model(tmp_path):
    (tmp_path / "model.safetensors").touch()
    for name, message in [
        (tmp_path / "absent", "There is no folder"),
        (tmp_path / "model.safetensors", "Give the folder"),
        ("https://huggingface.co/org/name/tree/main", "repository id: org/name"),
    ]:
        with pytest.raises(ModelError, match=message):
            ModelFiles(str(name))


@pytest.mark.parametrize("name", ["../other", "/etc/file", "C:\\file", "a\\..\\..\\b"])
def test_file_names_stay_inside_the_model(tmp_path, name):
    with pytest.raises(ModelError, match="outside its folder"):
        ModelFiles(str(tmp_path)).fetch([name])
