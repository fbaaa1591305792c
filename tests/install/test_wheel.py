"""The wheel, with only what pip chooses for it.

The other tests run beside transformers and torch, which hold some versions back and would hide a
dependency that is not declared.
"""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import snugllm
from tests.gguf.files import converted, with_random_blocks, write
from tests.media import samples
from tests.server.servers import ProcessServer

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOB = f"""
import importlib.util
from snugllm import LLM, SamplingParams

assert importlib.util.find_spec("torch") is None
llm = LLM(model="{MODEL}", max_model_len=2048, max_num_seqs=2, device="cpu")
(result,) = llm.generate(["The capital of France is"], SamplingParams(temperature=0, max_tokens=32))
print(result.outputs[0].text)
"""


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "maturin", "build", "--release", "--locked", "-o", folder, cwd=ROOT)
    (wheel,) = folder.glob("*-abi3-*.whl")
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", wheel)
    return folder / "env/bin/python"


def test_it_is_small(python):
    files = (each for each in python.parents[1].rglob("*") if not each.is_symlink())
    assert sum(each.stat().st_size for each in files) < 400e6


def test_it_generates_text_without_torch(python, tmp_path):
    assert run(python, "-c", JOB, cwd=tmp_path).startswith(" Paris")


@pytest.mark.parametrize(
    ("family", "flag", "content"),
    [
        ("smolvlm", "--image", lambda: samples.saved(samples.quadrants())),
        ("smolvlm", "--video", lambda: samples.clip(samples.numbered(4))),
        ("whisper", "--audio", lambda: samples.wav(samples.tone())),
    ],
)
def test_it_reads_media_as_the_checkout_does(python, tiny, tmp_path, family, flag, content):
    (tmp_path / "item").write_bytes(content())
    words = ["-m", "snugllm", "generate", tiny(family), flag, tmp_path / "item", "--device=cpu"]
    words += ["--max-tokens=8", "--temperature=0"]
    assert run(python, *words) == run(sys.executable, *words) != "\n"


def test_it_serves(python, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(python))
    with closing(ProcessServer(tiny("llama"), tmp_path / "log")) as server:
        reply = server.chat(extra={"structured_outputs": {"choice": ['"yes"']}})
    assert json.loads(reply.choices[0].message.content) == "yes"


def test_it_runs_a_gguf_file_and_pages_its_experts(python, tiny, tmp_path):
    keys, tensors = converted(tiny("mixtral", intermediate_size=256, num_local_experts=16), "llama")
    path = write(tmp_path / "model.gguf", "llama", keys, with_random_blocks(tensors, ["Q4_0"])[0])
    arguments = {"device": "cpu", "max_model_len": 400, "max_num_batched_tokens": 320}
    arguments |= {"model": str(path), "skip_tokenizer_init": True}
    budget = snugllm.plan(**arguments).start_bytes
    job = f"""
from snugllm import LLM, SamplingParams

llm = LLM(**{arguments}, memory_budget={budget})
(result,) = llm.generate({{"prompt_token_ids": [5, 6, 7]}}, SamplingParams(temperature=0))
print(llm.memory_plan.paged_bytes > 0, result.outputs[0].token_ids)
"""
    found = run(python, "-c", job, cwd=tmp_path)
    assert found.startswith("True") and found == run(sys.executable, "-c", job, cwd=tmp_path)
