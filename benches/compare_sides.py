"""The sides of benches/compare.py. Each times a workload, and most their own launch."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PROMPT = "The capital of France is"
FORMATS = {"16-bit": "F16", "int8": "Q8_0", "int4": "Q4_0"}
"""Our weights, and those of llama.cpp that they meet."""


@dataclass(frozen=True)
class Model:
    source: str
    """A repository or a folder. Its last part also begins the names of the GGUF files."""
    title: str
    projection_weights: int
    """Those that a prompt token is multiplied by: no embedding, and only its own experts."""


MODELS = {
    "135M": Model("HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M", 106_168_320),
    "1.7B": Model("HuggingFaceTB/SmolLM2-1.7B-Instruct", "SmolLM2-1.7B", 1_610_612_736),
    "Granite MoE": Model("ibm-granite/granite-3.1-1b-a400m-instruct", "Granite MoE", 378_273_792),
    # Written by benches/random_weights.py.
    "Qwen3.5": Model("target/Qwen3.5-0.8B", "Qwen3.5-0.8B, random", 497_614_848),
}


@dataclass(frozen=True)
class Case:
    size: str
    weights: str
    peer_weights: str

    @property
    def model(self):
        return MODELS[self.size].source

    @property
    def gguf_name(self):
        return f"{Path(self.model).name}-{self.peer_weights}.gguf"

    @property
    def quantization(self):
        return None if self.weights == "16-bit" else self.weights

    @property
    def flags(self):
        return ["--quantization", self.quantization] if self.quantization else []


@dataclass(frozen=True)
class Workload:
    name: str
    sequences: int
    prompt_tokens: int
    output_tokens: int
    labels: dict[str, str]
    """The figures to report, and what to call each."""

    @property
    def attention_matters(self):
        return self.name in ("decode", "long")


def cpu_info(key):
    found = re.search(rf"^(?:{key})\s*:\s*(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return found[1] if found else "unknown"


def generate_command(case):
    command = [sys.executable, "-m", "snugllm", "generate", case.model, "--device", "cpu"]
    return [*command, "--prompt", PROMPT, "--max-tokens", "1", "--temperature", "0", *case.flags]


def time_launch(command, environment=None):
    """Seconds until the first byte on stdout, and the peak resident MiB."""
    started = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **pipes) as child:
        first = child.stdout.read(1)
        seconds = time.perf_counter() - started
        child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status or not first:
        raise SystemExit(f"{command[0]} failed")
    return {"seconds": seconds, "peak": usage.ru_maxrss / 1024}


def wait_until_idle():
    """Mapped weights move to huge pages, from a second after the start."""
    time.sleep(1.5)
    used = 0
    while (now := time.process_time()) - used > 0.02:
        used = now
        time.sleep(0.5)


def batched_bench(programs, work):
    context = work.sequences * (work.prompt_tokens + work.output_tokens + 255 & ~255)
    sizes = {"-npl": work.sequences, "-npp": work.prompt_tokens, "-ntg": work.output_tokens}
    flags = (str(each) for pair in {**sizes, "-c": context}.items() for each in pair)
    return [programs / "llama-batched-bench", *flags]


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, programs, gguf, threads):
        self._programs = programs
        self._flags = ["-m", gguf, "-t", str(threads), "-tb", str(threads)]
        self._completion = [programs / "llama-completion", *self._flags, "-c", "2048", "-no-cnv"]
        self._completion += ["-p", PROMPT, "-n", "1", "--temp", "0", "--no-display-prompt"]
        log = subprocess.run(self._completion, capture_output=True, text=True, check=True).stderr
        self._features = re.findall(r"(\w+) = 1", re.search(r"system_info.*CPU :(.*)", log)[1])
        for flag, feature in {"avx2": "AVX2", "avx512f": "AVX512", "asimddp": "DOTPROD"}.items():
            if flag in cpu_info("flags|Features").split() and feature not in self._features:
                raise SystemExit(f"This llama.cpp lacks {feature}. Build it with GGML_NATIVE=ON.")

    def describe(self):
        return {"llama.cpp features": " ".join(self._features)}

    def launch(self, mmap=True):
        return time_launch(self._completion + ([] if mmap else ["--load-mode", "none"]))

    def time(self, work):
        """Flash attention speeds its prefill and slows its decode, so each gets the better run."""
        command = [*batched_bench(self._programs, work), *self._flags, "--output-format", "jsonl"]
        runs = []
        for flash in ("on", "off") if work.attention_matters else ("auto",):
            output = subprocess.run(
                [*command, "-fa", flash], capture_output=True, check=True
            ).stdout
            runs.append(json.loads(re.search(rb"\{.*\}", output)[0]))
        keys = {"prefill": "speed_pp", "decode": "speed_tg", "total": "speed"}
        return {figure: max(run[key] for run in runs) for figure, key in keys.items()}


class IkLlamaCpp:
    name = "ik_llama.cpp"

    def __init__(self, programs, gguf, threads):
        self._programs = programs.resolve()
        self._flags = ["-m", gguf.resolve(), "-t", str(threads), "-tb", str(threads)]
        self._best_modes = {}

    def time(self, work):
        """Each figure is of the mode that did best in two trials, which do not count."""
        if work.name not in self._best_modes:
            flashes = ("on", "off") if work.attention_matters else ("on",)
            modes = [("-fa", it, *repack) for it in flashes for repack in ((), ("-rtr",))]
            trials = [(mode, self._run(work, mode)) for mode in 2 * modes]
            self._best_modes[work.name] = {
                figure: max(trials, key=lambda it: it[1][figure])[0] for figure in work.labels
            }
        modes = self._best_modes[work.name]
        runs = {mode: self._run(work, mode) for mode in set(modes.values())}
        return {figure: runs[mode][figure] for figure, mode in modes.items()}

    def _run(self, work, mode):
        command = [*batched_bench(self._programs, work), *self._flags, *mode]
        with tempfile.TemporaryDirectory() as folder:  # It leaves a log where it runs.
            output = subprocess.check_output(command, stderr=subprocess.STDOUT, cwd=folder)
        log = output.decode(errors="replace")
        if "avx512_vnni" in cpu_info("flags").split() and "HAVE_FANCY_SIMD is defined" not in log:
            raise SystemExit("This ik_llama.cpp lacks AVX-512. Build it with GGML_NATIVE=ON.")
        cells = re.search(r"^\|\s*\d.*", log, re.M)[0].split("|")
        return {"prefill": float(cells[6]), "decode": float(cells[8]), "total": float(cells[10])}


class Snugllm:
    """Keeps the model loaded in a process of its own, which sleeps while a peer runs."""

    name = "snugllm"

    def __init__(self, case, threads):
        self._case, self._threads = case, threads
        self._environment = os.environ | {
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(threads),
            "SNUGLLM_LOGGING_LEVEL": "WARNING",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._worker = subprocess.Popen([sys.executable, __file__], env=self._environment, **pipes)
        self.weights_bytes = self._ask("load", case.model, case.quantization)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._worker.communicate()

    def _ask(self, *call):
        print(json.dumps(call), file=self._worker.stdin, flush=True)
        return json.loads(self._worker.stdout.readline())

    def describe(self):
        name = f"{cpu_info('model name')} (family {cpu_info('cpu family')})"
        return {"cpu": name, "threads": self._threads, **self._ask("describe")}

    def ceilings(self):
        return self._ask("ceilings", self._threads)

    def time(self, work):
        return self._ask("time", work.sequences, work.prompt_tokens, work.output_tokens)

    def launch(self):
        return time_launch(generate_command(self._case), self._environment)


class Worker:
    """Times whole calls of the public API. Only the first token's moment comes from its metrics."""

    def __init__(self):
        # Imported here, because a child's peak RSS starts from its parent's.
        import snugllm
        from snugllm import _native

        self._snugllm, self._native, self._random = snugllm, _native, random.Random(0)

    def load(self, model, quantization):
        limits = {"max_model_len": 4352, "max_num_seqs": 16, "enable_prefix_caching": False}
        self._llm = self._snugllm.LLM(model, quantization=quantization, device="cpu", **limits)
        self.time(1, 16, 2)
        wait_until_idle()
        return self._llm.memory_plan.active_weights_bytes

    def describe(self):
        from snugllm.backends.cpu.loading import instruction_set

        return {"snugllm": self._snugllm.__version__, "kernels": instruction_set()}

    def ceilings(self, threads):
        return self._native.read_bandwidth(threads, 1 << 30), self._native.fma_rate(threads)

    def time(self, sequences, prompt_tokens, output_tokens):
        ids = [self._random.choices(range(100, 40000), k=prompt_tokens) for _ in range(sequences)]
        # llama-batched-bench runs one step for each output token, after the prompt's.
        steps = output_tokens + 1
        params = self._snugllm.SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)
        started = time.monotonic()
        results = self._llm.generate([{"prompt_token_ids": x} for x in ids], params, use_tqdm=False)
        ended = time.monotonic()
        assert all(len(each.outputs[0].token_ids) == steps for each in results)
        prefilled = max(each.metrics.first_token_ts for each in results)
        return {
            "prefill": sequences * prompt_tokens / (prefilled - started),
            "decode": sequences * output_tokens / (ended - prefilled),
            "total": sequences * (prompt_tokens + output_tokens) / (ended - started),
        }


if __name__ == "__main__":
    worker = Worker()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), flush=True)
