import json

import pytest

from snugllm.cli import main
from tests.media.samples import noise

FLAGS = ["--device=cpu", "--num-threads=1", "--temperature=0", "--max-tokens=6", "-p", "What?"]


@pytest.fixture
def folder(tmp_path):
    for index in range(10):
        noise(index).save(tmp_path / f"photo é {index}.{'JPG' if index % 2 else 'png'}")
    for name in ("notes.txt", "._photo.png"):
        (tmp_path / name).write_text("no picture")
    return tmp_path


def test_each_image_of_a_folder_gets_the_answer_that_it_gets_alone(tiny, folder, capsys):
    command = ["generate", str(tiny("qwen2_5_vl")), *FLAGS]
    assert main([*command, "--each-image", str(folder)]) == 0
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [path for path, _ in rows] == sorted(map(str, folder.glob("photo*")))
    assert len({text for _, text in rows}) > 1
    assert main([*command, "--image", rows[9][0]]) == 0
    assert capsys.readouterr().out.split() == rows[9][1].split()


def test_a_bad_image_costs_only_itself(tiny, folder, capsys):
    good = folder / "photo é 0.png"
    (cut := folder / "cut.png").write_bytes(good.read_bytes()[:2000])
    paths = map(str, (folder / "notes.txt", cut, good))
    assert (
        main(["generate", str(tiny("qwen2_5_vl")), *FLAGS, "--json", "--each-image", *paths]) == 1
    )
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert ["error" in each for each in records] == [True, True, False]
    assert (records[2]["image"], records[2]["finish_reason"]) == (str(good), "length")


@pytest.mark.parametrize(("name", "message"), [(".", "holds no images"), ("x", "Check the path")])
def test_a_wrong_path_is_refused_before_the_model_loads(tmp_path, capsys, name, message):
    assert main(["generate", "absent/model", "--each-image", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err
