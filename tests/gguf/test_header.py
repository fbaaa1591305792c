import io
import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

import snugllm
from snugllm.config import EngineArgs, load_model_config
from snugllm.config.gguf.header import read_header
from snugllm.errors import SnugError
from snugllm.text.tokenizer import load_tokenizer
from tests.gguf.files import with_random_blocks, write

SEEDS = int(os.environ.get("GGUF_SEEDS", 300))


@pytest.fixture(scope="module")
def data(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("header") / "model.gguf"
    return write(path, "llama", llama[0], with_random_blocks(llama[1], ["Q8_0"])[0]).read_bytes()


def test_it_reads_what_the_library_does(data, tmp_path):
    (tmp_path / "model.gguf").write_bytes(data)
    ours, theirs = read_header(io.BytesIO(data), "it"), gguf.GGUFReader(tmp_path / "model.gguf")
    fields = {k: v.contents() for k, v in theirs.fields.items() if not k.startswith("GGUF.")}
    assert {key: np.asarray(each).tolist() for key, each in ours.values.items()} == fields
    assert [
        (e.name, e.type.name, e.shape, e.offset, e.num_bytes) for e in ours.tensors.values()
    ] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in theirs.tensors
    ]


def retyped(data, number):
    at = data.index(b"output_norm.weight") + len("output_norm.weight") + 4 + 8
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:3000], "truncated.*inside its header"),
        (lambda data: data[:-100], "truncated: it has [0-9,]+ of its"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "version 1"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "claims .* entries"),
        (lambda data: data.replace(b"blk.1.attn_q", b"blk.0.attn_q"), "attn_q.weight' twice"),
        (lambda data: retyped(data, 40), "type NVFP4"),
        (lambda data: retyped(data, 999), "type number 999"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture 'mamba'"),
    ],
)
def test_damage_is_named(data, tmp_path, damage, message):
    (tmp_path / "model.gguf").write_bytes(damage(data))
    with pytest.raises(SnugError, match=message) as caught:
        snugllm.plan(str(tmp_path / "model.gguf"))
    assert "model.gguf" in str(caught.value)


def mutated(data, draw):
    """Most of the header is vocabulary, so changes favour the keys and the table of tensors."""
    header, data = read_header(io.BytesIO(data), "it"), bytearray(data)
    end = min(each.offset for each in header.tensors.values())
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(*draw.choice([(0, 800), (header.values_end - 600, end), (0, end)]))
        number = draw.choice([0, 1, 255, 2**31 - 1, 2**32 - 1, 2**63, draw.getrandbits(7)])
        size = draw.choice([1, 1, 4, 8])
        data[at : at + size] = number.to_bytes(8, "little")[:size]
    return data[: draw.choice([None] * 9 + [draw.randrange(end)])]


def test_any_change_gives_a_model_or_a_message_in_little_memory(data, tmp_path):
    path, outcomes = tmp_path / "model.gguf", set()
    # Seed 657 stretches a string over the tensors.
    for seed in (657, *range(SEEDS)):
        path.write_bytes(changed := mutated(data, random.Random(seed)))
        tracemalloc.start()
        try:
            read_header(io.BytesIO(changed), "it")
        except SnugError:
            pass
        finally:
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak_bytes < 4 * len(data) + (1 << 18), seed
        try:
            args = EngineArgs(model=str(path))
            load_tokenizer(args, load_model_config(args)).encode("In the end")
            snugllm.plan(str(path), max_model_len=64)
            outcomes.add("read")
        except SnugError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
