import json
import re
import shutil
import sys
import threading
import tracemalloc

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from snugllm.config import ModelFiles
from snugllm.errors import ModelError
from snugllm.graph.weights import Slab
from snugllm.weights.floats import convert, widen
from snugllm.weights.sources import STAGING_BYTES
from snugllm.weights.storage import renumber
from tests.weights.decoding import (
    assert_ranks_hold_slices,
    edited,
    expand,
    load_tensors,
    opened,
    read_weights,
    save_tensors,
)

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"
LARGE = {"hidden_size": 256, "intermediate_size": 12288, "num_hidden_layers": 1}


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def split_in_files(folder):
    """The head goes in the second file."""
    tensors = load_tensors(folder / SINGLE)
    index = {name: f"model-0000{1 + ('head' in name)}-of-00002.safetensors" for name in tensors}
    for file in set(index.values()):
        save_tensors(folder / file, {k: v for k, v in tensors.items() if index[k] == file})
    (folder / INDEX).write_text(json.dumps({"weight_map": index}, indent=1))
    (folder / SINGLE).unlink()
    return folder / index["lm_head.weight"]


def assert_reads_as(folder, original):
    expected = load_file(original / SINGLE)
    np.testing.assert_equal(read_weights(folder, dtype="float32"), expected)


def refusal(folder, **arguments):
    with pytest.raises(ModelError) as caught:
        read_weights(folder, **arguments)
    return str(caught.value)


def test_single_indexed_and_unindexed_files_agree(tiny, copy):
    assert_reads_as(copy, tiny("llama"))
    (copy / SINGLE).rename(copy / "weights.safetensors")
    assert_reads_as(copy, tiny("llama"))
    (copy / "weights.safetensors").rename(copy / SINGLE)
    split_in_files(copy)
    assert_reads_as(copy, tiny("llama"))
    text = (copy / INDEX).read_text().replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        (copy / INDEX).write_bytes(text.encode(encoding))
        assert_reads_as(copy, tiny("llama"))
    (copy / INDEX).unlink()
    assert_reads_as(copy, tiny("llama"))


def test_only_needed_files_are_fetched_and_only_once_names_agree(copy, monkeypatch):
    head_file = split_in_files(copy)
    fetched, fetch = [], ModelFiles.fetch
    monkeypatch.setattr(
        ModelFiles, "fetch", lambda f, names: fetched.extend(names) or fetch(f, names)
    )
    assert "model.layers.2" in refusal(copy, hf_overrides={"num_hidden_layers": 3})
    assert not fetched
    head_file.unlink()
    read_weights(copy, hf_overrides={"tie_word_embeddings": True})
    assert fetched == ["model-00001-of-00002.safetensors"]


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_file_is_named(copy, indexed):
    head_file = split_in_files(copy)
    head_file.unlink()
    if not indexed:
        (copy / INDEX).unlink()
    assert head_file.name in refusal(copy)


@pytest.mark.parametrize("kept", [0, 5, 40, 5000, -1])
def test_a_truncated_file_is_named(copy, kept):
    head_file = split_in_files(copy)
    head_file.write_bytes(head_file.read_bytes()[:kept])
    assert re.search(f"{head_file.name} is truncated.*fetch it again", refusal(copy))


def test_a_file_cut_short_during_loading_is_named(copy):
    with opened(copy) as (model, reader):
        (copy / SINGLE).write_bytes(b"")
        with pytest.raises(ModelError, match=f"{SINGLE} was cut short"):
            expand(reader, model.weights[UP])


@pytest.mark.parametrize(
    "header",
    [
        b"\xff{",
        b"[]",
        b"null",
        b'{"a": 1}',
        b'{"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}',
        b'{"a": {"dtype": "F32", "shape": [-1], "data_offsets": [4, 0]}}',
        b'{"a": {"dtype": ["F32"], "shape": [1], "data_offsets": [0, 4]}}',
    ],
)
def test_a_damaged_header_is_named(copy, header):
    (copy / SINGLE).write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    assert f"{SINGLE} has a damaged header" in refusal(copy)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("pytorch_model.bin", b"", "pickled weights .pytorch_model.bin.*save_pretrained"),
        ("model-Q4_0.gguf", b"", "model-Q4_0.gguf is truncated"),
        ("model-rank-0-part-0.safetensors", b"", "written by vLLM.*snugllm shard"),
        ("adapter_model.safetensors", b"", "adapter.*Merge"),
        ("training_args.bin", b"", "has no weights.*dummy"),
        (SINGLE, b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (SINGLE, b"GGUF\x03\0\0\0" + bytes(64), "is a GGUF file"),
        (SINGLE, b"PK\x03\x04\0\0\x08\x08" + bytes(64), "pickled"),
        (INDEX, b"{}", "no usable weight_map"),
        (INDEX, b'{"weight_map": {"a": "../other.safetensors"}}', "outside its folder"),
    ],
)
def test_other_kinds_of_weights_are_refused_with_the_cure(copy, name, content, words):
    (copy / SINGLE).unlink()
    (copy / name).write_bytes(content)
    assert re.search(words, refusal(copy))


def test_vllm_shards_are_recognised_beside_a_stale_index(copy):
    split_in_files(copy).rename(copy / "model-rank-0-part-0.safetensors")
    assert "written by vLLM" in refusal(copy)


def test_every_tensor_is_accounted_for(tiny, tmp_path):
    with edited(tiny("llama"), tmp_path) as (_, tensors):
        tensors["model.stray.weight"] = tensors.pop(UP)
    assert f"lacks tensor {UP}, and has the unexpected tensor model.stray.weight" in refusal(
        tmp_path
    )
    with edited(tiny("llama"), tmp_path) as (_, tensors):
        tensors[UP] = ("F32", tensors[UP][1].T)
    assert re.search(rf"{UP} .* has shape \[64, 128\], not \[128, 64\]", refusal(tmp_path))
    with edited(tiny("llama"), tmp_path) as (_, tensors):
        tensors[UP] = ("I32", tensors[UP][1])
    assert re.search(f"{UP} .* is I32", refusal(tmp_path))
    with edited(tiny("llama"), tmp_path) as (_, tensors):
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = ("F32", np.ones(8, np.float32))
    assert_reads_as(tmp_path, tiny("llama"))


@pytest.mark.parametrize("indexed", [True, False])
def test_a_tied_embedding_may_be_saved_under_the_head_s_name(tiny, tmp_path, indexed):
    original = tiny("llama", tie_word_embeddings=True)
    with edited(original, tmp_path) as (_, tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    if indexed:
        split_in_files(tmp_path)
    assert_reads_as(tmp_path, original)


def test_a_file_that_disagrees_with_the_index_is_named(copy):
    head_file = split_in_files(copy)
    tensors = load_tensors(head_file)
    save_tensors(head_file, {**tensors, "stray": tensors["lm_head.weight"]})
    assert "unexpected tensor stray" in refusal(copy)
    save_tensors(head_file, {})
    assert f"lm_head.weight is missing from {head_file}" in refusal(copy)


def test_a_refusal_leaves_no_file_open(copy):
    with pytest.raises(ModelError) as caught:
        read_weights(copy, hf_overrides={"num_hidden_layers": 1})
    assert "model.layers.1" in str(caught.value)
    assert not [each for each in psutil.Process().open_files() if str(copy) in each.path]


@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("dtype", "error"), [("float32", 0), ("float16", 2**-11), ("bfloat16", 2**-8)]
)
def test_any_stored_type_converts_to_any_other(tiny, stored, dtype, error):
    folder = tiny("llama", torch_dtype=stored)
    exact = widen(load_tensors(folder / SINGLE)[UP][1])
    found = read_weights(folder, dtype=dtype)[UP]
    np.testing.assert_allclose(found, exact, rtol=0 if dtype == stored else error, atol=2**-25)


def test_bfloat16_rounds_ties_to_even_and_keeps_nan():
    bits = np.uint32([0x3F808000, 0x3F818000, 0x3F808001, 0xBF807FFF, 0x7F800000, 0xFFFFFFFF])
    expected = [0x3F80, 0x3F82, 0x3F81, 0xBF80, 0x7F80, 0x7FC0]
    assert convert(bits.view(np.float32), "bfloat16").tolist() == expected


def test_weights_beyond_float16_are_refused(tiny, tmp_path):
    with edited(tiny("llama"), tmp_path) as (_, tensors):
        tensors[UP][1][3, 3] = 1e6
    assert re.search(f"{UP} .*too large for float16.*bfloat16", refusal(tmp_path, dtype="float16"))


def test_slabs_start_on_multiples_of_16_however_rows_arrive():
    rows = np.arange(100.0)[:, None]
    pieces = (Slab(0, each, -each) for each in np.split(rows, [3, 8, 40, 41, 89]))
    slabs = list(renumber(pieces))
    assert [slab.first_row for slab in slabs] == [0, 32, 80, 96]
    np.testing.assert_equal(np.concatenate([slab.values for slab in slabs]), rows)
    np.testing.assert_equal(np.concatenate([slab.scales for slab in slabs]), -rows)


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_hold_slices(tiny, size):
    folder = tiny("qwen2", num_attention_heads=8, num_key_value_heads=4, vocab_size=515)
    assert_ranks_hold_slices(folder, size)


@pytest.mark.parametrize(("rank", "size"), [(0, 1), (0, 2), (1, 2), (3, 4)])
def test_a_rank_reads_only_its_slice(tiny, rank, size):
    with opened(tiny("llama"), rank=rank, size=size) as (model, reader):
        header_bytes = reader.bytes_read
        held = sum(expand(reader, spec).size for spec in model.weights.values())
        assert reader.bytes_read - header_bytes == 4 * held
        assert reader.bytes_read < 1.1 * (tiny("llama") / SINGLE).stat().st_size / size


@pytest.mark.parametrize("quantization", [None, "int8", "int4", "fp8_per_tensor"])
def test_loading_holds_only_the_staging_buffer(tiny, quantization):
    folder = tiny("llama", **LARGE)
    with opened(folder, quantization=quantization) as (model, reader):
        tracemalloc.start()
        try:
            for name in reader.formats:
                assert all(len(slab.values) for slab in reader.slabs(model.weights[name]))
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert reader.bytes_read > 2 * STAGING_BYTES
        assert peak_bytes < STAGING_BYTES / 2
        if hasattr(psutil.Process, "memory_maps"):
            assert str(folder / SINGLE) not in [it.path for it in psutil.Process().memory_maps()]


def test_slow_loading_shows_a_bar_on_a_terminal_only(tiny, capsys, monkeypatch):
    monkeypatch.setattr("snugllm.weights._QUIET_SECONDS", 0)
    read_weights(tiny("llama"))
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    threads = threading.enumerate()
    read_weights(tiny("llama"))
    assert "Loading weights" in capsys.readouterr().err
    assert set(threading.enumerate()) <= set(threads)
    monkeypatch.setattr("snugllm.weights._QUIET_SECONDS", 3600)
    read_weights(tiny("llama"))
    assert not capsys.readouterr().err
