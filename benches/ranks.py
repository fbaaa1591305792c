"""Tensor parallelism on a CPU: decode speed, memory for each rank, and loading from sharded state.

python benches/ranks.py speed
python benches/ranks.py loading --scratch /tmp/shards [--quantization int4]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from snugllm import LLM, SamplingParams

MIB = 1 << 20
SIZES = {"max_model_len": 1024, "max_num_seqs": 1, "enable_prefix_caching": False, "device": "cpu"}


def seconds_for(llm, num_prompt_tokens, num_new_tokens):
    params = SamplingParams(temperature=0, max_tokens=num_new_tokens, ignore_eos=True)
    prompt = {"prompt_token_ids": list(range(100, 100 + num_prompt_tokens))}
    started = time.perf_counter()
    llm.generate(prompt, params, use_tqdm=False)
    return time.perf_counter() - started


def speed(options):
    """All engines stay loaded and take turns, so that they meet the same noise."""
    engines = {
        "1 rank x 2 threads": LLM(options.model, num_threads=2, **SIZES),
    }
    for name, sharing in (("Gloo alone", "0"), ("shared memory", "1")):
        os.environ["SNUGLLM_SHARED_MEMORY"] = sharing
        llm = LLM(options.model, tensor_parallel_size=2, num_threads=1, **SIZES)
        engines[f"2 ranks x 1 thread, {name}"] = llm
    decode, prefill = ({name: [] for name in engines} for _ in range(2))
    for _ in range(options.repeats):
        for name, llm in engines.items():
            first = seconds_for(llm, 8, 1)
            decode[name].append(16 / (seconds_for(llm, 8, 17) - first))
            prefill[name].append(64 / seconds_for(llm, 64, 1))
    print("| | decode tok/s | prefill tok/s | weights MiB (plan) | KV MiB (bytes a token) |")
    for name, llm in engines.items():
        held, plan = llm.memory_usage(), llm.memory_plan
        print(
            f"| {name} | {statistics.median(decode[name]):.1f} "
            f"| {statistics.median(prefill[name]):.0f} "
            f"| {held['weights_bytes'] / MIB:.0f} ({plan.weights_bytes / MIB:.0f}) "
            f"| {held['kv_cache_bytes'] / MIB:.1f} ({plan.kv_bytes_per_token}) |"
        )
    one, gloo, two = (statistics.median(each) for each in decode.values())
    print(f"Two ranks decode at {two / one:.0%} of one, and at {gloo / one:.0%} over Gloo alone.")


def measure_load(model, **arguments):
    """Seconds to start, seconds to load the weights alone, and the most that a rank read."""
    started = time.perf_counter()
    with LLM(model, **arguments, **SIZES) as llm:
        start_seconds = time.perf_counter() - started
        llm.sleep()
        before, started = own_bytes_read(), time.perf_counter()
        llm.wake_up()
        load_seconds, bytes_read = time.perf_counter() - started, own_bytes_read() - before
        if llm.memory_plan.tensor_parallel_size > 1:
            ranks = llm._thread.call(llm._engine._backend.usage_by_rank).result()
            bytes_read = max(each["bytes_read"] for each in ranks)
    return f"{bytes_read / MIB:.0f} | {load_seconds:.1f} | {start_seconds:.1f}"


def own_bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def shard(model, output, size, quantization):
    """The converter's seconds and peak resident memory."""
    command = [sys.executable, "-m", "snugllm", "shard", model, "--output", output, f"-tp={size}"]
    started = time.perf_counter()
    with subprocess.Popen(command + ["-q", quantization] * bool(quantization)) as process:
        peak_kib = 0
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak_kib = next((int(x.split()[1]) for x in lines if x.startswith("VmHWM")), peak_kib)
            time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return f"{time.perf_counter() - started:.1f} | {peak_kib / 1024:.0f}"


def loading(options):
    if options.scratch:
        os.makedirs(options.scratch, exist_ok=True)
    print("| ranks | checkpoint: MiB read, load s, start s | sharded: the same | save s, MiB |")
    for size in options.ranks:
        arguments = {"tensor_parallel_size": size, "quantization": options.quantization}
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            folder = os.path.join(scratch, "state")
            saving = shard(options.model, folder, size, options.quantization)
            plain, sharded = measure_load(options.model, **arguments), measure_load(folder)
        print(f"| {size} | {plain} | {sharded} | {saving} |", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("SNUGLLM_LOGGING_LEVEL", "WARNING")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["speed", "loading"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--quantization")
    parser.add_argument("--scratch", help="Where to write the sharded state, which is removed.")
    options = parser.parse_args()
    {"speed": speed, "loading": loading}[options.what](options)
