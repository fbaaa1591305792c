"""A packed folder holds what it was asked to, and harms nothing around it."""

import os
import shutil

import pytest

import snugllm
from snugllm import SamplingParams
from snugllm.cli import main
from snugllm.engine.packing import bytes_in_use
from snugllm.errors import ConfigError, ModelError, StepError
from tests.gguf.files import converted, write
from tests.packing.asking import answers, answers_from, budget, packed, started


def chat_prompt(model, **arguments):
    with started(model, **arguments) as llm:
        return llm.chat([{"role": "user", "content": "hi"}], SamplingParams(max_tokens=1))[0].prompt


@pytest.fixture
def gguf_folder(tiny, tmp_path):
    (tmp_path / "gguf").mkdir()
    return write(
        tmp_path / "gguf" / "model.gguf", "llama", *converted(tiny("llama"), "llama")
    ).parent


def test_a_given_chat_template_is_kept_through_every_packing(tiny, gguf_folder, tmp_path):
    for index, source in enumerate((tiny("llama"), gguf_folder)):
        first = packed(
            source, tmp_path / f"a{index}", "--chat-template", "Q {{messages[0].content}}"
        )
        assert chat_prompt(first) == chat_prompt(packed(first, tmp_path / f"b{index}")) == "Q hi"


def test_a_folder_inside_its_gguf_source_leaves_that_whole_and_lends_its_tokenizer(gguf_folder):
    expected = answers_from(gguf_folder)
    inside = packed(gguf_folder, gguf_folder / "packed")
    assert answers_from(gguf_folder) == answers_from(gguf_folder, load_format="gguf") == expected
    assert answers_from(inside, tokenizer=f"{inside}/") == expected
    with pytest.raises(ConfigError, match="holds no GGUF file"):
        started(inside, load_format="gguf")


def test_a_file_of_the_users_in_a_subfolder_is_never_overwritten(tiny, tmp_path, capsys):
    folder = packed(tiny("llama"), tmp_path / ("模" * 80))
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense" / "notes.txt").write_text("mine")
    assert main(["pack", str(tiny("llama")), "--output", str(folder), "--overwrite"]) == 2
    assert "2_Dense/notes.txt" in capsys.readouterr().err
    assert (folder / "2_Dense" / "notes.txt").read_text() == "mine"


def test_weights_that_were_left_out_are_asked_for_by_their_setting(tiny, tmp_path):
    folder = packed(tiny("qwen3_5_text", mtp_num_hidden_layers=1), tmp_path / "packed")
    with pytest.raises(ModelError, match=r"speculative_config.*snugllm pack"):
        started(folder, speculative_config={"method": "mtp"})


def test_copying_over_a_mapped_folder_fails_requests_until_it_is_mended(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("SNUGLLM_SHARE_WEIGHTS", "1")
    own, other = (packed(tiny("llama", seed=seed), tmp_path / str(seed)) for seed in (0, 1))
    name = "rank-0-part-0.weights"
    live = shutil.copytree(own, tmp_path / "live") / name
    with started(live.parent) as llm:
        expected = answers(llm)
        shutil.copyfile(other / name, live)
        with pytest.raises(StepError, match=f"{name} is damaged"):
            answers(llm)
        os.truncate(live, 0)
        with pytest.raises(StepError, match=f"{name}.*cut short"):
            answers(llm)
        shutil.copyfile(own / name, live)
        assert answers(llm) == expected


@pytest.mark.parametrize("size", [1, 2])
def test_an_engine_never_saves_weights_that_it_does_not_run(tiny, tmp_path, size):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    with started(source, tensor_parallel_size=size) as llm:
        shutil.copyfile(tiny("llama", seed=1) / "model.safetensors", source / "model.safetensors")
        with pytest.raises(ModelError, match="changed on disk"):
            llm.save_sharded_state(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_slots_that_experts_have_borrowed_leave_no_room_to_save(tiny):
    plan = snugllm.plan(str(tiny("llama")), device="cpu")
    full = {
        name: getattr(plan, name)
        for name in ("weights_bytes", "kv_cache_bytes", "activation_bytes")
    }
    lent = full | {"weights_bytes": plan.weights_bytes + plan.kv_cache_bytes, "kv_cache_bytes": 0}
    assert bytes_in_use(plan, lent) == bytes_in_use(plan, full)


def test_an_engine_with_no_room_to_save_can_sleep_for_it(tiny, tmp_path):
    model = tiny("mixtral", hidden_size=512, intermediate_size=512, num_local_experts=32)
    with started(model, memory_budget=budget(model, 0.7)) as llm:
        expected = answers(llm)
        with pytest.raises(ConfigError, match=r"Packing takes.*sleep\(\)"):
            llm.save_sharded_state(tmp_path / "saved")
        llm.sleep()
        llm.save_sharded_state(tmp_path / "saved")
    assert answers_from(tmp_path / "saved") == expected
