import json
import shlex
import subprocess
import sys

import pytest

import snugllm
from snugllm.cli import main
from tests.checkpoints import FULL_SIZE

LLAMA = str(FULL_SIZE / "Llama-3.1-8B-Instruct")
ELSEWHERE = ["--device", "cuda", "--memory-budget", "24GiB", "-tp", "2"]


def test_json_is_the_python_plan(capsys):
    assert main(["plan", LLAMA, "--json", *ELSEWHERE]) == 0
    printed = json.loads(capsys.readouterr().out)
    plan = snugllm.plan(LLAMA, device="cuda", memory_budget="24GiB", tensor_parallel_size=2)
    assert printed == plan.to_dict()
    assert (printed["fits"], printed["advice"], printed["kv_bytes_per_token"]) == (True, [], 65536)
    entries = "runtime weights kv_cache activation logits media graph request loading"
    assert printed["peak_bytes"] == sum(printed[f"{name}_bytes"] for name in entries.split())
    assert printed["max_model_len"] == 131072
    assert printed["max_num_seqs"] == 256


def test_the_table_has_a_bar_for_each_entry(capsys):
    assert main(["plan", LLAMA, "--device", "cpu", "--memory-budget", "20GiB", "--serving"]) == 0
    text = capsys.readouterr().out
    rows = {line[:14].strip(): line for line in text.splitlines() if line.startswith("  ")}
    assert {"runtime", "activations", "logits", "media", "graphs", "peak", "limit"} < set(rows)
    assert "15.0 GiB" in rows["weights"]
    assert rows["weights"].count("█") > rows["KV cache"].count("█") > rows["runtime"].count("█")
    assert "full-length sequences" in text
    assert "It fits" in text


@pytest.mark.parametrize(
    "flags",
    [
        "--device cpu --memory-budget 18GiB --max-model-len 32K",
        "--device cuda --memory-budget 16.6GiB --max-num-seqs 512",
    ],
)
def test_a_misfit_exits_1_and_its_advice_can_be_pasted(capsys, flags):
    command = ["plan", LLAMA, *flags.split()]
    assert main(command) == 1
    advice = capsys.readouterr().out.split("makes it fit:\n")[1].splitlines()
    assert len(advice) > 3
    for line in advice:
        assert main([*command, *shlex.split(line.partition("(saves")[0])]) == 0, line


@pytest.mark.parametrize(
    "model",
    [path.parent for path in sorted(FULL_SIZE.glob("*/config.json"))],
    ids=lambda path: path.name,
)
def test_every_full_size_config_can_be_planned(model):
    plan = snugllm.plan(str(model), device="cpu", memory_budget="80GiB")
    assert plan.fits
    assert (plan.media_bytes > 0) == (plan.media is not None)
    json.dumps(plan.to_dict())


def test_planning_imports_nothing_heavy_and_survives_an_ascii_terminal():
    heavy = ("torch", "triton", "tokenizers", "huggingface_hub", "PIL", "av", "rich", "jinja2")
    heavy += ("snugllm.models.whisper", "snugllm.media.speech")
    script = (
        "import sys; from snugllm.cli import main; sys.stdout.reconfigure(encoding='ascii');"
        f"main({['plan', LLAMA, *ELSEWHERE]}); print(set({heavy}) & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "####" in printed.stdout, printed.stderr
    assert printed.stdout.splitlines()[-1] == "set()"


def test_the_engine_refuses_before_it_looks_for_weights():
    with pytest.raises(ValueError, match=r"does not fit(.|\n)*quantization='int4'"):
        snugllm.LLM(LLAMA, device="cpu", memory_budget="6GiB")
