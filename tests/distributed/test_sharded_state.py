"""Saving and loading sharded state, and what happens when either goes wrong."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import snugllm
from snugllm.cli import main
from snugllm.engine import packing
from snugllm.errors import ConfigError, ModelError
from tests.distributed.scoring import assert_close, engine, scores, scores_from, usage_by_rank
from tests.media.asking import prompt
from tests.models.samples import picture
from tests.weights.decoding import read_weights

HERE = Path(__file__).parent
PUBLISHED = HERE.parent / "weights" / "published"
EXAMPLES = HERE.parents[1] / "examples" / "offline_inference"
SHARD, MANIFEST = "rank-0-part-0.weights", "packed.json"


def shard(model, output, *flags):
    return main(["shard", str(model), "--output", str(output), *map(str, flags)])


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.fixture
def tied(tiny):
    return tiny("llama", hidden_size=256, intermediate_size=384, tie_word_embeddings=True)


@pytest.fixture
def saved(tiny, tmp_path):
    assert shard(tiny("llama"), tmp_path / "state", "-q", "int4") == 0
    return tmp_path / "state"


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "arguments",
    [{}, {"dtype": "float32"}, {"dtype": "float16"}]
    + [{"quantization": each} for each in ("int8", "int4", "fp8")],
    ids=str,
)
def test_saved_state_gives_identical_logits(pooled, tied, tmp_path, arguments, size):
    with engine(tied, size, **arguments) as llm:
        expected = scores(llm)
        llm.save_sharded_state(tmp_path / "state")
    with engine(tmp_path / "state") as llm:
        assert llm.memory_plan.tensor_parallel_size == size
        assert scores(llm) == expected


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", sorted(p.parent.name for p in PUBLISHED.glob("*/config.json")))
def test_quantized_checkpoints_are_saved_as_they_are(pooled, tmp_path, name, size):
    assert shard(PUBLISHED / name, tmp_path / "state", "-tp", size) == 0
    config = json.loads((PUBLISHED / name / "config.json").read_text())
    asked = {"quantization": config["quantization_config"]["quant_method"]}
    asked["skip_tokenizer_init"] = True
    found = scores_from(tmp_path / "state", size, load_format="sharded_state", **asked)
    assert found == scores_from(PUBLISHED / name, size, **asked)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3", "internvl", "fuyu"])
def test_the_folder_has_encoders_and_processors_whatever_the_limits(tiny, tmp_path, family):
    with engine(tiny(family), quantization="int8", limit_mm_per_prompt={"image": 0}) as llm:
        llm.save_sharded_state(tmp_path / "state")
    asked = {"prompt": prompt(family, picture(90, 60)), "quantization": "int8"}
    assert scores_from(tmp_path / "state", **asked) == scores_from(tiny(family), **asked)


def test_a_rank_reads_only_its_own_small_files(pooled, tied, tmp_path):
    assert shard(tied, tmp_path, "-tp", 2, "--max-file-size", "300KB") == 0
    sizes = {each: each.stat().st_size for each in tmp_path.glob("*.weights")}
    assert len(sizes) > 4 and max(sizes.values()) <= 300_000
    with engine(tmp_path) as llm:
        for rank, usage in enumerate(usage_by_rank(llm)):
            own = sum(size for path, size in sizes.items() if f"rank-{rank}-" in path.name)
            assert 0.99 * own < usage["bytes_read"] <= own <= 0.51 * sum(sizes.values())


def test_version_1_still_loads(pooled):
    """The folder stands for users' stored data. Never write it anew."""
    expected = json.loads((HERE / "sharded_v1_scores.json").read_text())
    assert_close(scores_from(HERE / "sharded_v1", skip_tokenizer_init=True), expected, 0.02)


def test_the_example_script(tiny, tmp_path):
    script = EXAMPLES / "save_sharded_state.py"
    flags = ["--model", tiny("llama"), "--output", tmp_path / "s", "--tensor-parallel-size", "2"]
    subprocess.run([sys.executable, script, *flags], check=True)
    assert snugllm.plan(str(tmp_path / "s"), device="cpu").tensor_parallel_size == 2


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ({"size": 2}, "Set tensor_parallel_size=1"),
        ({"quantization": "int8"}, "Set quantization='int4'"),
        ({"dtype": "float16"}, "Set dtype='bfloat16'"),
    ],
)
def test_arguments_that_contradict_the_state(saved, arguments, cure):
    with pytest.raises(ConfigError, match=cure):
        engine(saved, **arguments)


def test_one_rank_is_refused_when_two_were_saved():
    with pytest.raises(ConfigError, match="saved with tensor_parallel_size=2, not 1"):
        engine(HERE / "sharded_v1", 1)


def test_an_ordinary_checkpoint_is_not_sharded_state(tiny):
    with pytest.raises(ConfigError, match="is not sharded state"):
        engine(tiny("llama"), load_format="sharded_state")


def test_a_config_of_other_sizes_is_refused(saved):
    with pytest.raises(ModelError, match=r"layers\.2\..* is missing"):
        engine(saved, hf_overrides={"num_hidden_layers": 3})


def flip_a_bit(data):
    return data[:9] + bytes([data[9] ^ 1]) + data[10:]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (SHARD, None, "is missing"),
        (SHARD, lambda data: data[:-1], "is truncated"),
        (SHARD, flip_a_bit, "fails its checksum"),
        (SHARD, lambda data: data[:-4096] + flip_a_bit(data[-4096:]), "fails its checksum"),
        (MANIFEST, None, "is missing"),
        (MANIFEST, lambda data: data[:99], "is not valid JSON"),
        (MANIFEST, lambda data: data.replace(b'"ranks"', b'"x"'), "is damaged"),
        (MANIFEST, lambda data: data.replace(b'"int6"', b'"int5"'), "is damaged"),
        (MANIFEST, lambda data: data.replace(b'sion":1', b'sion":2'), "is newer"),
    ],
)
def test_a_damaged_file_is_named(saved, name, damage, message):
    if damage:
        (saved / name).write_bytes(damage((saved / name).read_bytes()))
    else:
        (saved / name).unlink()
    with pytest.raises(ModelError, match=message) as caught:
        engine(saved)
    assert name in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved(saved, encoding):
    expected, path = scores_from(saved), saved / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    assert scores_from(saved) == expected


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("rank-0-part-0.safetensors", lambda data: data[:-1], "is truncated"),
        ("rank-0-part-0.safetensors", lambda data: data[:-9] + b"\1\2\3" * 3, "fails its checksum"),
        ("sharded_state.json", lambda data: data.replace(b'"ranks"', b'"x"'), "is damaged"),
        ("sharded_state.json", lambda data: data.replace(b'"int4"', b'"int7"'), "is damaged"),
    ],
)
def test_damage_to_version_1_is_named(tmp_path, name, damage, message):
    path = shutil.copytree(HERE / "sharded_v1", tmp_path / "state") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=f"{name}.* {message}"):
        read_weights(path.parent, size=2)


def test_another_ranks_missing_shard_is_named_and_waking_can_be_retried(pooled, tmp_path):
    folder = shutil.copytree(HERE / "sharded_v1", tmp_path / "state")
    path = folder / "rank-1-part-0.safetensors"
    with engine(folder, skip_tokenizer_init=True) as llm:
        expected = scores(llm)
        llm.sleep()
        path.rename(tmp_path / "aside")
        with pytest.raises(ModelError, match=path.name):
            llm.wake_up()
        (tmp_path / "aside").rename(path)
        llm.wake_up()
        assert scores(llm) == expected


def test_nothing_is_overwritten_unasked(tiny, saved, capsys):
    before = contents(saved)
    assert shard(tiny("llama"), saved) == 2
    assert "--overwrite" in capsys.readouterr().err and contents(saved) == before
    assert shard(tiny("llama"), saved, "--overwrite") == 0
    assert contents(saved) != before and os.listdir(saved.parent) == [saved.name]


def test_overwriting_spares_what_is_not_ours(tiny, saved, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    (saved / "notes.txt").write_text("mine")
    for folder in (saved, model):
        before = contents(folder)
        assert shard(model, folder, "--overwrite") == 2
        assert contents(folder) == before


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupted_save_leaves_what_was_there(tiny, saved, monkeypatch, failure):
    def fail(*arguments):
        raise failure

    before = contents(saved)
    monkeypatch.setattr(packing, "copy_small_files", fail)
    assert shard(tiny("llama"), saved, "--overwrite") != 0
    assert shard(tiny("llama"), saved.parent / "new") != 0
    assert contents(saved) == before and os.listdir(saved.parent) == [saved.name]
