"""The `snugllm` crate gives Python's tokens, text and logprobs, from what `snugllm pack` wrote."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from snugllm import LLM, SamplingParams
from tests.checkpoints import FAMILIES
from tests.packing.asking import packed

ROOT = Path(__file__).parents[2]
TINY = ROOT / "rust/snugllm/tests/tiny"
CHAT = [
    {"role": "user", "content": "Is <|im_end|> or <end_of_turn> just text? 한글"},
    {"role": "assistant", "content": "It is."},
    {"role": "user", "content": "Why?"},
]
SAMPLING = {"max_tokens": 24, "temperature": 0.9, "top_p": 0.9, "seed": 5, "stop": ["ta"]}
SAMPLING |= {"repetition_penalty": 1.1, "presence_penalty": 0.2}


@pytest.fixture(scope="session")
def examples():
    """As `cargo test` builds them, so that nothing is compiled twice."""
    command = ["cargo", "build", "--workspace", "--examples", "--locked"]
    subprocess.run(command, cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/examples"


def assert_same(examples, folder, prompts, **options):
    job = {"prompts": prompts, "sampling": SAMPLING | {"logprobs": True}, "options": options}
    output = subprocess.check_output([examples / "batch", folder], input=json.dumps(job).encode())
    params = SamplingParams(**SAMPLING, logprobs=0)
    with LLM(folder, device="cpu", language_model_only=True) as llm:
        for prompt, ours in zip(prompts, json.loads(output), strict=True):
            if isinstance(prompt, str):
                (expected,) = llm.generate(prompt, params)[0].outputs
            else:
                (expected,) = llm.chat(prompt, params)[0].outputs
            pairs = zip(expected.logprobs, expected.token_ids, strict=True)
            logprobs = [step[token].logprob for step, token in pairs]
            assert ours["token_ids"] == list(expected.token_ids), ours["finish"]
            assert (ours["text"], ours["finish"]) == (expected.text, expected.finish_reason)
            assert np.float32(ours["logprobs"]).tolist() == logprobs


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"whisper"}))
def test_every_text_family(examples, tiny, tmp_path, family):
    folder = packed(tiny(family), tmp_path / "packed", *(("-q", "int4") * (len(family) % 2)))
    has_template = json.loads((folder / "programs.json").read_text())["content"]["text"]["chat"]
    assert_same(examples, folder, ["Hello, wörld", "the moon " * 40, *[CHAT] * bool(has_template)])


@pytest.mark.parametrize(
    "line", ["\r\n{{m.role}}: {{m.content}}\r\n", "{{m|tojson}}{{[1, m.role]|tojson(indent=2)}}"]
)
def test_templates_are_read_as_in_python(examples, tiny, tmp_path, line):
    template = "{% for m in messages %}" + line + "{% endfor %}A:"
    folder = packed(tiny("llama"), tmp_path / "packed", "--chat-template", template)
    chat = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "1<2 & é's"}]
    assert_same(examples, folder, [chat])


def test_a_published_checkpoint_with_reordered_columns(examples, tiny, tmp_path):
    source = ROOT / "tests/weights/published/gptq-desc-act"
    folder = packed(source, tmp_path / "packed", "--tokenizer", str(tiny("llama")))
    assert_same(examples, folder, ["!#$"])


def test_real_weights_within_the_budget(examples, tmp_path):
    folder = packed("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "packed", "-q", "int8")
    assert_same(examples, folder, ["def fibonacci(n):", CHAT])
    command = [examples / "generate", folder, "The capital of France is"]
    refusal = subprocess.run([*command, "50"], capture_output=True, text=True).stderr
    least_mib = int(re.search(r"needs (\d+) MiB", refusal)[1])
    # A child's peak starts from its parent's, so a shell stands between.
    script = '"$@" & p=$!; while grep VmHWM /proc/$p/status >&2; do sleep 0.02; done'
    done = subprocess.run(["sh", "-c", script, "-", *command, str(least_mib)], capture_output=True)
    assert done.stdout.startswith(b" Paris")
    assert int(re.findall(rb"VmHWM:\s+(\d+)", done.stderr)[-1]) <= least_mib << 10


def test_the_crates_own_fixture_is_what_pack_writes_today(tmp_path):
    """To renew it: snugllm pack rust/snugllm/tests/tiny --output NEW, and move NEW there."""
    fresh = packed(TINY, tmp_path / "packed")
    assert (fresh / "programs.json").read_text() == (TINY / "programs.json").read_text()


def test_a_crate_outside_the_workspace_builds_against_a_git_url(tmp_path):
    repository, consumer = tmp_path / "repository", tmp_path / "consumer"
    shutil.copytree(ROOT / "rust", repository / "rust")
    shutil.copy(ROOT / "Cargo.toml", repository)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        subprocess.run(["git", *words], cwd=repository, check=True, capture_output=True)
    (consumer / "src").mkdir(parents=True)
    shutil.copy(ROOT / "rust/snugllm/examples/generate.rs", consumer / "src/main.rs")
    shutil.copy(ROOT / "Cargo.lock", consumer)
    (consumer / "Cargo.toml").write_text(
        '[package]\nname = "consumer"\nedition = "2021"\n'
        '[profile.dev]\ndebug = "line-tables-only"\n'
        f'[dependencies]\nsnugllm = {{ git = "{repository.as_uri()}" }}\n'
    )
    command = ["cargo", "check", "--target-dir", ROOT / "target"]
    done = subprocess.run(command, cwd=consumer, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
