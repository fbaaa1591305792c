"""Writes engine-arguments.md from `EngineArgs`."""

# ruff: noqa: E501

import dataclasses
import itertools
from pathlib import Path

from snugllm.config import EngineArgs, kinds
from snugllm.config.engine_args import ARGUMENTS, SECTIONS
from snugllm.config.harmless import GROUPS, HARMLESS
from snugllm.config.unsupported import UNSUPPORTED

INTRODUCTION = """\
# Engine arguments

<!-- Written by `python docs/engine_arguments.py`. Edit python/snugllm/config/engine_args.py. -->

`LLM`, `AsyncLLM`, `snugllm.plan` and every command take the same arguments. In Python they are
keywords. On the command line, `max_model_len` is `--max-model-len`.

| Form | Example |
|---|---|
| Size | `1500MB` and `2g` count in thousands; `2G`, `2Gi` and `1.5 GiB` in 1024s; a bare number is bytes |
| Count | `32k` is 32,000 and `32K` is 32,768 |
| Switch | `--enforce-eager`, `--no-enable-prefix-caching` |
| JSON | `--limit-mm-per-prompt '{"image": 3, "video": {"count": 1}}'` |
| Dotted key | `--limit-mm-per-prompt.image.count 5`, `-cc.mode=3`. These merge with each other, and replace the flag's JSON or YAML value |
| List | `--cudagraph-capture-sizes 1 2 4`, or `-cc.cudagraph_capture_sizes+=1,2` to append |
| File | `--config FILE.yaml` maps flag names to values, as in `max-model-len: 4096`. It may hold `model`. The command line wins over it |
"""

ENVIRONMENT = """\
## Environment

| Variable | Meaning |
|---|---|
| `VLLM_CPU_KVCACHE_SPACE` | GiB of KV cache for each rank on a CPU. It may be fractional, and wins over every argument. |
| `VLLM_CPU_OMP_THREADS_BIND` | `auto`, `nobind`, or one core list for each rank, such as `0-7\\|8-15`. |
| `VLLM_CPU_NUM_OF_RESERVED_CPU` | How many cores `auto` leaves free. |
| `VLLM_ALLOW_LONG_MAX_MODEL_LEN` | `1` allows a `max_model_len` beyond the model's own limit. |
| `SNUGLLM_CPU_ISA` | The instruction set of the CPU kernels. Unset is the best that the CPU has. [`avx512-bf16`](performance.md#bfloat16-activations) trades a little precision for speed. |
| `OMP_NUM_THREADS` | With `nobind`, the number of compute threads, unless `num_threads` is given. |
| `CUDA_VISIBLE_DEVICES` | Which GPUs to use. |
| `SNUGLLM_LOGGING_LEVEL`, `VLLM_LOGGING_LEVEL` | `DEBUG`, `INFO` (the default), `WARNING` or `ERROR`. Logs go to stderr. |
| `HF_TOKEN`, `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT` | As in huggingface_hub. |
| `HF_HUB_DISABLE_XET` | Unset, downloads use plain HTTP, which needs little memory. `0` allows the faster Xet protocol. |
| `HF_HUB_OFFLINE` | `1` forbids downloads. A model that has started once needs no network either way. |
| `SNUGLLM_HUB_TIMEOUT` | The seconds after which a silent hub counts as down. The default is 3. |
"""


def row(field):
    argument = ARGUMENTS[field.name]
    names = ", ".join(f"`{each}`" for each in (field.name, *argument.flags))
    default = {dataclasses.MISSING: "required", None: "unset"}.get(field.default)
    meaning = argument.help
    if isinstance(argument.kind, kinds.Choice):
        spellings = (*argument.kind.names, *argument.kind.aliases)
        meaning += f" Values: {', '.join(f'`{each}`' for each in spellings)}."
    return f"| {names} | {default or f'`{field.default}`'} | {meaning} |"


def quoted(values):
    return ", ".join(f"`{each if each != '' else repr(each)}`" for each in values)


def page():
    parts = [INTRODUCTION]
    for section in SECTIONS:
        fields = [f for f in dataclasses.fields(EngineArgs) if ARGUMENTS[f.name].section == section]
        rows = "\n".join(map(row, fields))
        parts.append(f"## {section}\n\n| Argument | Default | Meaning |\n|---|---|---|\n{rows}\n")
    parts.append(ENVIRONMENT)
    idle = "\n".join(
        f"| {quoted(name for name, each in HARMLESS.items() if each.reason == reason)} | {reason} |"
        for reason in GROUPS
    )
    parts.append(
        "## vLLM arguments that have no effect\n\nEach is accepted, with a line in the log."
        f"\n\n| Arguments | Because |\n|---|---|\n{idle}\n"
    )
    lacking = "\n".join(
        f"| {quoted(names)} | {quoted((None, *off))} | {cure} |"
        for (off, cure), names in itertools.groupby(UNSUPPORTED, UNSUPPORTED.get)
    )
    parts.append(
        "## vLLM arguments that are not supported\n\n"
        "Each is accepted only with a value that changes nothing."
        f"\n\n| Argument | Accepted values | Instead |\n|---|---|---|\n{lacking}\n"
    )
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("engine-arguments.md").write_text(page(), encoding="utf-8")
