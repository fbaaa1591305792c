import dataclasses
import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from snugllm._native import pack_panels
from snugllm.cli import main
from snugllm.errors import ModelError
from snugllm.graph.weights import Slab, WeightFormat, WeightSpec
from snugllm.weights.gguf.blocks import LAYOUTS
from snugllm.weights.packed.reader import PackedReader
from snugllm.weights.packed.writer import RankWriter
from snugllm.weights.precision import METHODS
from snugllm.weights.sources.dummy import DummyReader
from tests.packing.asking import PROMPTS, answers, answers_from, budget, started
from tests.weights.decoding import one_product, read_weights

HERE = Path(__file__).parent
FORMATS = {name: each.form for name, each in LAYOUTS.items()} | METHODS
FORMATS |= {kind: WeightFormat(kind) for kind in ("float32", "float16", "bfloat16")}


def pack(model, output, *flags):
    return main(["pack", str(model), "--output", str(output), *flags])


@pytest.mark.parametrize("name", FORMATS)
def test_a_packed_matrix_reads_as_its_source(tmp_path, name):
    form, shape = FORMATS[name], (21, 299)
    spec = WeightSpec("w", "w", shape, "linear", shape)
    model = one_product(spec)
    (slab,) = DummyReader(model, {"w": form})._pieces(spec, form)
    if form.subgroup_size:
        random = np.random.default_rng(0).integers(0, 16, slab.multipliers.shape, np.uint8)
        slab = dataclasses.replace(slab, multipliers=random)
    writer = RankWriter(tmp_path, 0)
    writer.add_matrices(model, {"w": form}, lambda _: [pack_panels(form, shape, slab)])
    with ExitStack() as stack:
        reader = PackedReader(model, writer.finish(), tmp_path.joinpath, "it", stack)
        (found,), (rows,) = reader._pieces(spec, form), reader.rows(spec)
    for each in (found, Slab.unpacked(0, rows, form, shape[1])):
        np.testing.assert_equal(each.arrays, slab.arrays)
        assert all(it.tobytes() == slab.arrays[part].tobytes() for part, it in each.arrays.items())
    layout = {part: (shape[0], width) for part, (width, _) in form.row_layout(shape[1]).items()}
    assert {part: each.shape for part, each in rows.items()} == layout


def test_several_threads_load_what_one_does_and_report_damage(mixture, tmp_path, monkeypatch):
    from snugllm.backends.torch import backend, devices

    def open_device(settings):
        device = devices.Device(settings)
        device.num_starters = 4
        return device

    assert pack(mixture, tmp_path / "packed", "-q", "int4") == 0
    expected = answers_from(tmp_path / "packed", backend="torch")
    monkeypatch.setattr(backend, "open_device", open_device)
    assert answers_from(tmp_path / "packed", backend="torch") == expected
    (path,) = (tmp_path / "packed").glob("*.weights")
    data = bytearray(path.read_bytes())
    data[-9000] ^= 1
    path.write_bytes(data)
    with pytest.raises(ModelError, match="fails its checksum"):
        started(tmp_path / "packed", backend="torch")


@pytest.mark.parametrize("flags", [(), ("-q", "int3"), ("-q", "int5", "--load-format", "dummy")])
def test_a_packed_model_is_its_source_on_both_backends(mixture, tmp_path, flags):
    assert pack(mixture, tmp_path / "packed", *flags) == 0
    options = dict(zip(("quantization", "load_format"), flags[1::2], strict=False))
    np.testing.assert_equal(read_weights(tmp_path / "packed"), read_weights(mixture, **options))
    assert answers_from(tmp_path / "packed") == answers_from(mixture, **options)
    if len(flags) == 2:
        on_torch = answers_from(mixture, backend="torch", **options)
        assert answers_from(tmp_path / "packed", backend="torch") == on_torch


@pytest.mark.parametrize("is_paged", [False, True])
def test_version_1_still_loads(is_paged):
    """The folder stands for users' stored data. Never write it anew."""
    folder, arguments = HERE / "packed_v1", {"skip_tokenizer_init": True}
    if is_paged:
        arguments["memory_budget"] = budget(folder, 0, **arguments)
    with started(folder, **arguments) as llm:
        assert bool(llm.memory_plan.paged_bytes) == is_paged
        (found,) = answers(llm, PROMPTS[1:2])
    expected = json.loads((HERE / "packed_v1_answer.json").read_text())
    np.testing.assert_allclose(found[:2], expected, atol=0.05)


def test_a_budget_that_packing_would_pass_is_refused(mixture, tmp_path, capsys):
    assert pack(mixture, tmp_path / "packed", "--memory-budget", "20MiB") == 2
    assert "Packing takes" in capsys.readouterr().err and not (tmp_path / "packed").exists()
