"""How a GGUF model is named, in a folder and on the hub."""

import shutil
from contextlib import nullcontext

import numpy as np
import pytest

import snugllm
from snugllm.config import EngineArgs, load_model_config
from snugllm.errors import ConfigError, ModelError
from snugllm.text.tokenizer import load_tokenizer
from tests.config.test_hub import hub  # noqa: F401
from tests.gguf.files import write
from tests.weights.decoding import read_weights

NAMES = ("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-IQ4_XS.gguf", "m.f16.gguf", "mmproj-F16.gguf")


def chosen(model, **arguments):
    return load_model_config(EngineArgs(model=str(model), **arguments)).gguf.first.name


def fill(folder, llama):
    for name in NAMES[:-1]:
        write(folder / name, "llama", *llama)
    write(folder / NAMES[-1], "clip", {"general.type": "mmproj"}, {})
    return folder


def test_a_tag_picks_its_file(llama, tmp_path):
    fill(tmp_path, llama)
    for tag, name in zip(("q4_k_m", "UD-Q4_K_M", "IQ4_XS", "F16"), NAMES, strict=False):
        assert chosen(f"{tmp_path}:{tag}") == chosen(tmp_path / name) == name
    for model, message in [
        (f"{tmp_path}:Q4_K", "no GGUF file with the tag 'Q4_K'. It has IQ4_XS, Q4_K_M, UD-Q4"),
        (tmp_path, f"several GGUF files.*{tmp_path}:Q4_K_M"),
        (tmp_path / NAMES[-1], "is an mmproj file"),
        (tmp_path / "absent.gguf", "There is no file"),
    ]:
        with pytest.raises(ModelError, match=message):
            chosen(model)


def test_a_folder_with_one_model_needs_no_tag(llama, tiny, tmp_path):
    write(tmp_path / NAMES[0], "llama", *llama)
    write(tmp_path / NAMES[-1], "clip", {"general.type": "mmproj"}, {})
    shutil.copy(tiny("qwen2") / "config.json", tmp_path)
    assert chosen(tmp_path) == NAMES[0]
    assert chosen(shutil.copy(tmp_path / NAMES[0], tmp_path / "sha256-0a1b")) == "sha256-0a1b"
    shutil.copy(tiny("qwen2") / "model.safetensors", tmp_path)
    assert load_model_config(EngineArgs(model=str(tmp_path))).gguf is None
    assert chosen(tmp_path, load_format="gguf") == NAMES[0]
    with pytest.raises(ConfigError, match="holds no GGUF file"):
        chosen(tiny("llama"), load_format="gguf")


def test_splits_are_one_model(llama, tmp_path):
    expected = read_weights(write(tmp_path / "whole.gguf", "llama", *llama))
    (folder := tmp_path / "Q8_0").mkdir()
    write(folder / "m-Q8_0.gguf", "llama", *llama, split_max_tensors=8, small_first_shard=True)
    splits = sorted(folder.iterdir())
    assert len(splits) > 2
    for model in (splits[0], splits[1], folder, f"{tmp_path}:Q8_0"):
        for name, found in read_weights(model).items():
            np.testing.assert_array_equal(found, expected[name])
    splits[-1].unlink()
    with pytest.raises(ModelError, match=f"split {splits[-1].name} is missing"):
        chosen(splits[0])
    with pytest.raises(ModelError, match=f"one of {len(splits)} splits"):
        chosen(splits[0].rename(folder / "renamed.gguf"))


def test_the_original_s_config_and_tokenizer_can_stand_in(llama, tiny, tmp_path):
    keys = {key: value for key, value in llama[0].items() if key != "tokenizer.ggml.pre"}
    path = write(tmp_path / "model.gguf", "llama", keys, llama[1])
    original = str(tiny("llama", rope_theta=77.0))
    args = EngineArgs(model=str(path), hf_config_path=original)
    config = load_model_config(args)
    assert config.hf["rope_theta"] == 77
    with pytest.raises(ModelError, match="tokenizer="):
        load_tokenizer(args, config)
    assert load_tokenizer(args.replace(tokenizer=original), config).eos_token == "<|im_end|>"


def test_the_hub_sends_a_header_for_a_plan_and_one_file_for_a_run(hub, llama, tmp_path):  # noqa: F811
    for each in hub.folder.iterdir():
        each.unlink()
    fill(hub.folder, llama)

    def cached():
        return [each.name for each in (tmp_path / "cache").glob("*/snapshots/*/*")]

    assert snugllm.plan("org/tiny:Q4_K_M").weights_bytes > 0
    assert chosen("org/tiny/m-IQ4_XS.gguf") == "m-IQ4_XS.gguf"
    with pytest.raises(ModelError, match=r"several GGUF files.*org/tiny:Q4_K_M"):
        chosen("org/tiny")
    assert cached() == []
    read_weights("org/tiny:UD-Q4_K_M")
    assert cached() == ["m-UD-Q4_K_M.gguf"]
    hub.requests.clear()
    read_weights("org/tiny:UD-Q4_K_M")
    assert hub.requests == []
    assert chosen("org/tiny:Q4_K_M") == "m-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("first", "second", "is_clear"),
    [
        ("m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", True),
        ("m-Q8_0.gguf", "UD-Q8_0/m-UD-Q8_0.gguf", True),
        ("m-Q8_0.gguf", "m-Base-Q8_0.gguf", False),
        ("4b/m-Q8_0.gguf", "8b/m-Q8_0.gguf", False),
    ],
)
def test_a_models_parts_and_twins_may_share_its_tag(llama, tmp_path, first, second, is_clear):
    for path in (tmp_path / first, tmp_path / second):
        path.parent.mkdir(exist_ok=True)
        write(path, "llama", *llama)
    with nullcontext() if is_clear else pytest.raises(ModelError, match="several models"):
        assert chosen(f"{tmp_path}:Q8_0") == first


def test_a_tag_that_two_models_share_is_refused(llama, tmp_path):
    for name in ("small-Q4_0.gguf", "large-it-Q4_0.gguf"):
        write(tmp_path / name, "llama", *llama)
    for model in (tmp_path, f"{tmp_path}:Q4_0"):
        with pytest.raises(ModelError, match=r"large-it-Q4_0\.gguf, small-Q4_0\.gguf"):
            chosen(model)
