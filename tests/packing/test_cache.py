import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from snugllm.cli import main
from snugllm.engine import weight_keeper
from snugllm.errors import ModelError
from snugllm.weights.packed.cache import WeightCache
from snugllm.weights.packed.writer import RankWriter
from snugllm.weights.reader import CheckpointReader
from tests.gguf.files import converted, with_random_blocks, write
from tests.packing.asking import answers, answers_from, started

START = """
import os, sys
from snugllm import LLM
from snugllm.engine import weight_keeper
from snugllm.weights.packed.writer import RankWriter
weight_keeper.SMALLEST_CACHED_BYTES = 0
if sys.argv[2:]:
    RankWriter.finish = lambda self: self._file and os._exit(9)
llm = LLM(sys.argv[1], device="cpu", max_model_len=64)
llm.generate("Hi")
"""


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def from_the_cache(model, **arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointReader, "_pieces", None)
        return answers_from(model, **arguments)


def test_the_second_start_reads_no_source_and_each_option_has_its_entry(model, cache):
    options = [{}, {"quantization": "int4"}, {"dtype": "float32"}, {"quantization": "fp8"}]
    expected = [answers_from(model, **each) for each in options]
    assert [from_the_cache(model, **each) for each in options] == expected
    assert [(each.is_partial, each.is_in_use) for each in cache.entries()] == [(False, False)] * 4


@pytest.mark.parametrize("arguments", [{}, {"cpu_offload_gb": 1e-4, "dtype": "bfloat16"}], ids=str)
def test_torch_keeps_quantized_weights_in_an_entry_of_its_own(mixture, cache, arguments):
    answers_from(mixture, backend="torch")
    assert not cache.entries()
    native = {"quantization": "int5", "dtype": arguments.get("dtype", "auto")}
    on_torch = native | arguments | {"backend": "torch"}
    assert answers_from(mixture, **on_torch) == from_the_cache(mixture, **on_torch)
    assert answers_from(mixture, **native) == answers_from(mixture, **native, weight_cache=False)
    assert [(each.is_partial, each.is_in_use) for each in cache.entries()] == [(False, False)] * 2


def test_torch_puts_no_second_copy_in_ram(model, cache, monkeypatch):
    monkeypatch.setattr(weight_keeper, "is_in_memory", lambda _: True)
    answers_from(model, backend="torch", quantization="int8")
    assert not cache.entries()


def test_it_can_be_turned_off(model, cache):
    answers_from(model, weight_cache=False)
    assert not cache.folder.exists()


def test_a_changed_source_replaces_its_entry(model, tiny, cache):
    before, path = answers_from(model), model / "model.safetensors"
    status = path.stat()
    path.write_bytes((tiny("llama", seed=1) / path.name).read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before != answers_from(model) == answers_from(model, weight_cache=False)
    assert len(cache.entries()) == 1


@pytest.mark.parametrize("name", ["packed.json", "rank-0-part-0.weights"])
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_entry_is_made_anew(model, cache, name, damage):
    expected, path = answers_from(model), cache.entries()[0].path / name
    data = bytearray(path.read_bytes())
    path.unlink()
    data[-4090 if name.endswith("weights") else -300] ^= 1
    if damage != "remove":
        path.write_bytes(data if damage == "flip" else data[:-10])
    assert answers_from(model) == expected == from_the_cache(model)


def test_a_program_that_just_ends_leaves_a_whole_entry_even_beside_a_kill_and_a_twin(model, cache):
    command = [sys.executable, "-c", START, model]
    assert subprocess.run([*command, "die"], capture_output=True).returncode == 9
    assert [each.is_partial for each in cache.entries()] == [True]
    twins = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
    assert [each.wait() for each in twins] == [0, 0]
    assert [each.is_partial for each in cache.entries()] == [False]
    assert from_the_cache(model) == answers_from(model, weight_cache=False)


def test_a_full_or_unusable_disk_costs_only_the_entry(model, cache, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = answers_from(model, weight_cache=False)
    for kind, name, value in [
        (RankWriter, "_sync", full),
        (WeightCache, "_free_bytes", lambda _: 9),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(kind, name, value)
            assert answers_from(model) == expected
        assert os.listdir(cache.folder) == []
    monkeypatch.setenv("SNUGLLM_CACHE", str(model / "config.json" / "cache"))
    assert answers_from(model) == expected


def test_the_oldest_entry_that_is_not_in_use_makes_room(tiny, cache, monkeypatch):
    first, second, third = (tiny("llama", seed=seed) for seed in range(3))
    expected = answers_from(first)
    monkeypatch.setenv("SNUGLLM_CACHE_SIZE", str(int(2.5 * cache.entries()[0].num_bytes)))
    with started(first) as llm:
        answers_from(second)
        answers_from(third)
        assert [each.is_in_use for each in cache.entries()] == [True, False]
        assert answers(llm) == expected
    from_the_cache(first), from_the_cache(third)


def test_a_cache_in_ram_holds_the_only_copy(model, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setenv("SNUGLLM_CACHE", folder)
        with started(model) as llm:
            assert folder in Path("/proc/self/maps").read_text()
            threads = [each.read_text() for each in Path("/proc/self/task").glob("*/comm")]
            assert "snugllm-move\n" not in threads
            assert answers(llm) == answers_from(model, weight_cache=False)


@pytest.mark.parametrize("weight_cache", [True, False])
def test_waking_never_takes_other_weights(model, tiny, weight_cache):
    with started(model, weight_cache=weight_cache) as llm:
        expected = answers(llm)
        llm.sleep()
        shutil.copy(tiny("llama", seed=1) / "model.safetensors", model)
        if weight_cache:
            llm.wake_up()
            assert answers(llm) == expected
        else:
            with pytest.raises(ModelError, match="changed on disk"):
                llm.wake_up()


def test_a_quantized_file_is_not_listed_as_floats(model, cache, capsys, tmp_path):
    keys, tensors = converted(model, "llama")
    path = write(tmp_path / "model.gguf", "llama", keys, with_random_blocks(tensors, ["Q8_0"])[0])
    answers_from(path), answers_from(model, dtype="float32")
    assert main(["cache"]) == 0
    listing = capsys.readouterr().out
    assert f"{path} (quantized)" in listing and f"{model} (float32)" in listing


def test_the_command_lists_and_clears_all_but_what_is_in_use(model, cache, capsys):
    answers_from(model), answers_from(model, quantization="int8")
    (cache.folder / "my-notes").mkdir()
    assert main(["cache"]) == 0
    assert f"{model} (int8)" in capsys.readouterr().out
    assert main(["cache", "int8"]) == 0 and capsys.readouterr().out.count(str(model)) == 1
    assert main(["cache", "clean", "int8"]) == 2
    with started(model):
        assert main(["cache", "clear"]) == 0
    assert "kept, in use" in capsys.readouterr().out and len(cache.entries()) == 1
    assert main(["cache", "clear", "other"]) == 0 and len(cache.entries()) == 1
    assert main(["cache", "clear"]) == 0 and os.listdir(cache.folder) == ["my-notes"]
