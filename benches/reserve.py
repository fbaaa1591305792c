"""The runtime reserve's parts as they are today, in MiB of RSS. Linux only.

    python benches/reserve.py [FOLDER ...]      # further folders with a tokenizer.json

Each part is what one step adds to a fresh process.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMPORTS = {
    "The hub's client": "from huggingface_hub import snapshot_download; import httpx",
    "The server": "import snugllm.server.http.launch",
    "torch": "import torch",
}


def mib(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def interpreter():
    import jinja2.sandbox  # noqa: F401

    from snugllm import LLM, SamplingParams

    with LLM(MODEL, max_model_len=64, skip_tokenizer_init=True, weight_cache=False) as llm:
        llm.generate([5, 6, 7], SamplingParams(max_tokens=4))
        return [mib() - llm.memory_plan.weights_bytes / 2**20]


def imported(statement):
    interpreter()
    before = mib()
    exec(statement)
    return [mib() - before]


def tokenizer(folder):
    """What stays and the peak of parsing, and then the plan's figure for each."""
    from snugllm.config import EngineArgs, load_model_config
    from snugllm.heap import trim_heap
    from snugllm.memory.pricing.tokenizer import reserve_for_tokenizer
    from snugllm.text.tokenizer import load_tokenizer

    args = EngineArgs(model=MODEL, tokenizer=folder)
    config, before = load_model_config(args), mib()
    loaded = load_tokenizer(args, config)
    loaded.encode("One text.")
    trim_heap()
    used = [mib() - before, mib("VmHWM") - before]
    planned = reserve_for_tokenizer(args, config, len(loaded))
    return [*used, planned.resident_bytes / 2**20, planned.loading_bytes / 2**20]


def report(label, function, *arguments):
    command = [sys.executable, __file__, "--child", function.__name__, *arguments]
    figures = json.loads(subprocess.check_output(command))
    print(f"| {label} | {', '.join(f'{each:.1f}' for each in figures)} |")


if __name__ == "__main__":
    os.environ.setdefault("SNUGLLM_LOGGING_LEVEL", "WARNING")
    if sys.argv[1:2] == ["--child"]:
        sys.exit(print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:]))))
    report("Python and the engine", interpreter)
    for name, statement in IMPORTS.items():
        report(name, imported, statement)
    for folder in (MODEL, *sys.argv[1:]):
        report(f"{Path(folder).name}: kept, parsing; and as planned", tokenizer, folder)
