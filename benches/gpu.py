"""Checks and measures the CUDA backend on the first visible GPU, with no network.

    python benches/gpu.py

Runs the tests marked `gpu`, then measures dummy weights of full-size models, which need a GPU of
24 GiB. Each measurement has a process of its own, so that one's memory cannot affect the next.
`--device cpu --model FOLDER` rehearses the measurements on torch's CPU device.
"""

import argparse
import json
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from memory_workloads import status_bytes

ROOT = Path(__file__).resolve().parent.parent
SHAPES = ROOT / "tests/checkpoints/full_size"
LLAMA_8B = SHAPES / "Llama-3.1-8B-Instruct"
MIXTURE = SHAPES / "Qwen3-30B-A3B"
PROMPT_TOKENS = NEW_TOKENS = 128
LONG_TOKENS = 4096
DRAFTED_TOKENS = 256
BATCH = 64
REPEATS = 3
MIB = 1 << 20
MODELS = [
    (LLAMA_8B, None),
    (LLAMA_8B, "int8"),
    (LLAMA_8B, "int4"),
    (MIXTURE, "int4"),
    (SHAPES / "Qwen3.5-0.8B", None),
]
GRAPH_SETTINGS = {
    "enforce_eager": {"enforce_eager": True},
    "no graphs": {"compilation_config": {"cudagraph_mode": "NONE"}},
    "sizes [1, 2, 4, 8, 16]": {"cudagraph_capture_sizes": [1, 2, 4, 8, 16]},
    "default": {},
    "default, by torch.compile": {"compilation_config": {"mode": "STOCK_TORCH_COMPILE"}},
}


def best_seconds(work):
    """`work` must return only once the device is done. The first call is not timed."""
    work()
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def prompt_ids(count, length=PROMPT_TOKENS):
    return np.random.default_rng(0).integers(10, 500, (count, length))


def measure_device(options):
    """Bandwidth is the better of a sum and a copy, which both reads and writes."""
    import torch

    on_gpu = options.device == "cuda"
    source = torch.ones((1 << 29) if on_gpu else (1 << 22), device=options.device)
    target = torch.empty_like(source)
    reading = best_seconds(lambda: [source.sum() for _ in range(20)][-1].item())
    copying = best_seconds(lambda: [target.copy_(source) for _ in range(20)][-1][0].item())
    return {
        "name": torch.cuda.get_device_name() if on_gpu else "CPU (a rehearsal)",
        "torch": str(torch.__version__),
        "bytes_per_second": 20 * source.nbytes / min(reading, copying / 2),
    }


def engine_arguments(options, folder, **changes):
    return {
        "model": str(folder),
        "device": options.device,
        "backend": "torch",
        "dtype": "bfloat16",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": LONG_TOKENS + 16,
        "max_num_seqs": BATCH,
        "max_num_batched_tokens": LONG_TOKENS,
        "num_gpu_blocks_override": BATCH * (PROMPT_TOKENS + NEW_TOKENS) // 16 + BATCH,
        "block_size": 16,
        **changes,
    }


def taken_bytes(options):
    """Of the whole GPU, with the CUDA context. Nothing else may use it meanwhile."""
    import torch

    free, total = torch.cuda.mem_get_info() if options.device == "cuda" else (0, 0)
    return total - free


def seconds(llm, num_prompts, max_tokens, length=PROMPT_TOKENS, **sampling):
    from snugllm import SamplingParams

    prompts = [{"prompt_token_ids": each} for each in prompt_ids(num_prompts, length).tolist()]
    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False, **sampling
    )
    return best_seconds(lambda: llm.generate(prompts, params, use_tqdm=False))


def step_seconds(llm, batch, steps=NEW_TOKENS):
    return (seconds(llm, batch, steps) - seconds(llm, batch, 1)) / (steps - 1)


def measure_model(options, folder, quantization, bandwidth):
    from snugllm import LLM

    arguments = engine_arguments(options, folder, quantization=quantization)
    with LLM(**arguments) as llm:
        plan, step = llm.memory_plan, step_seconds(llm, 1)
        read = plan.active_weights_bytes - unread_bytes(arguments, plan.model())
        read += plan.kv_bytes_per_token * (PROMPT_TOKENS + NEW_TOKENS // 2)
        return {
            "Model": f"{folder.name}, {quantization or 'bfloat16'}",
            "Decode 1": 1 / step,
            "Of bandwidth, %": 100 * read / step / bandwidth,
            "Decode 8": 8 / step_seconds(llm, 8, 32),
            "First token, ms": 1e3 * seconds(llm, 1, 1),
            "Prefill": LONG_TOKENS / seconds(llm, 1, 1, LONG_TOKENS),
            "Batch": BATCH * NEW_TOKENS / seconds(llm, BATCH, NEW_TOKENS),
            "GPU, MiB": taken_bytes(options) / MIB,
            "Planned": plan.peak_bytes / MIB,
            "Host, MiB": status_bytes("VmHWM") / MIB,
            "Planned host": plan.host_bytes / MIB,
        }


def measure_graphs(options, folder, name):
    from snugllm import LLM

    start = time.time()
    with LLM(**engine_arguments(options, folder, max_num_seqs=256, **GRAPH_SETTINGS[name])) as llm:
        start_seconds = time.time() - start
        return {
            "Setting": name,
            "Start, s": start_seconds,
            "Decode 1": 1 / step_seconds(llm, 1, 32),
            "First token, ms": 1e3 * seconds(llm, 1, 1),
            "GPU, MiB": taken_bytes(options) / MIB,
            "Planned": llm.memory_plan.peak_bytes / MIB,
            "Host, MiB": status_bytes("VmHWM") / MIB,
            "Planned host": llm.memory_plan.host_bytes / MIB,
        }


def measure_speculation(options, folder, name):
    """Random weights' own text, which loops now and then, and one token that a bias forces."""
    from snugllm import LLM

    with tempfile.TemporaryDirectory() as draft:
        one_layer = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 1}
        Path(draft, "config.json").write_text(json.dumps(one_layer))
        config = {"none": None, "ngram": {"method": "ngram"}}.get(name, {"model": draft})
        with LLM(**engine_arguments(options, folder, speculative_config=config)) as llm:
            own = seconds(llm, 1, DRAFTED_TOKENS)
            forced = seconds(llm, 1, DRAFTED_TOKENS, logit_bias={7: 100})
    return {
        "Speculation": name,
        "Its own text": DRAFTED_TOKENS / own,
        "One token repeated": DRAFTED_TOKENS / forced,
    }


def measure_offloading(options, folder):
    """With as many GiB offloaded as there are of experts, which go first."""
    import snugllm
    from snugllm.backends.torch.layout import stacks

    arguments = engine_arguments(options, folder, quantization="int4")
    model = snugllm.plan(**arguments).model()
    held = stacks(model, formats_of(arguments, model), "bfloat16")
    gib = sum(each.num_bytes for each in held if each.specs[0].bank) / (1 << 30)
    with snugllm.LLM(**arguments, cpu_offload_gb=gib) as llm:
        return {
            "Offloaded": f"{folder.name}, int4, {gib:.1f} GiB",
            "Decode 1": 1 / step_seconds(llm, 1, 16),
            "Prefill": LONG_TOKENS / seconds(llm, 1, 1, LONG_TOKENS),
            "GPU, MiB": taken_bytes(options) / MIB,
            "Planned": llm.memory_plan.peak_bytes / MIB,
            "Host, MiB": status_bytes("VmHWM") / MIB,
            "Planned host": llm.memory_plan.host_bytes / MIB,
        }


def measure_start(options, scratch, name):
    """From a packed folder in the page cache, as a weight cache's entry would be."""
    os.environ["TRITON_CACHE_DIR"] = str(scratch / "kernels")
    from snugllm import LLM

    start = time.time()
    with LLM(**engine_arguments(options, scratch / "packed", load_format="auto")) as llm:
        return {
            "Start": name,
            "Seconds": time.time() - start,
            "Host, MiB": status_bytes("VmHWM") / MIB,
            "Planned host": llm.memory_plan.host_bytes / MIB,
        }


def print_starts(options, folder):
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--load-format=dummy", "-q", "int4", "--dtype=bfloat16", "--skip-tokenizer-init"]
        pack = ["snugllm", "pack", folder, "--output", Path(scratch, "packed"), *flags]
        subprocess.run([sys.executable, "-m", *pack], check=True)
        names = ("compiling", "with kernels cached")
        print_table(in_new_process(measure_start, options, Path(scratch), it) for it in names)


def formats_of(arguments, model):
    from snugllm.config import EngineArgs
    from snugllm.config.model_config import load_model_config
    from snugllm.weights import find_source

    args = EngineArgs.create(**arguments)
    return find_source(load_model_config(args), args).formats(model)


def unread_bytes(arguments, model):
    """The token table, of which a step reads one row, unless it is also the head."""
    from snugllm.backends.torch.layout import stacks

    return sum(
        stack.num_bytes
        for stack in stacks(model, formats_of(arguments, model), "bfloat16")
        if stack.specs[0].role == "embedding" and stack.specs[0].name not in model.head.weights
    )


def measure_transformers(options, folder):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ids = torch.from_numpy(prompt_ids(BATCH)).to(options.device)
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    settings |= {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    return BATCH * NEW_TOKENS / best_seconds(lambda: model.generate(ids, **settings).cpu())


def in_new_process(function, *arguments):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, logging.disable, (logging.INFO,)) as pool:
        return pool.submit(function, *arguments).result()


def print_table(rows):
    """Each row appears once it is measured."""
    for index, row in enumerate(rows):
        if index == 0:
            print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
        cells = (each if isinstance(each, str) else f"{each:,.0f}" for each in row.values())
        print(f"| {' | '.join(cells)} |", flush=True)


def run_tests():
    """Most of their time goes on compiling, so they share the GPU, but for those that read it."""
    pytest, alone = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"], "tests/gpu/test_memory.py"
    shared = ["tests/gpu", "--ignore", alone, "--numprocesses", "logical", "--maxprocesses", "14"]
    return max(
        subprocess.run(pytest + each, cwd=ROOT).returncode for each in (shared, ["-s", alone])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", type=Path, help="a folder with a config.json, to measure alone")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parts = ["tests", "models", "transformers", "start", "offloading", "graphs", "speculation"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"

    from snugllm.backends.torch.probe import probe_gpus

    on_gpu, folder = options.device == "cuda", options.model or LLAMA_8B
    if on_gpu and not probe_gpus():
        sys.exit("No NVIDIA GPU is visible. Check the driver and CUDA_VISIBLE_DEVICES.")
    failed = on_gpu and "tests" in options.only and run_tests()
    if "models" in options.only:
        device = in_new_process(measure_device, options)
        bandwidth = device["bytes_per_second"]
        print(f"\n{device['name']}, torch {device['torch']}: {bandwidth / 1e9:,.0f} GB/s measured")
        models = [(folder, each) for each in (None, "int8", "int4")] if options.model else MODELS
        print_table(in_new_process(measure_model, options, *each, bandwidth) for each in models)
    if "transformers" in options.only:
        speed = in_new_process(measure_transformers, options, folder)
        print(f"\ntransformers, the same batch of {folder.name}: {speed:,.0f} tokens a second")
    if "start" in options.only:
        print_starts(options, folder)
    if "offloading" in options.only:
        print_table([in_new_process(measure_offloading, options, options.model or MIXTURE)])
    if "graphs" in options.only:
        print_table(in_new_process(measure_graphs, options, folder, it) for it in GRAPH_SETTINGS)
    if "speculation" in options.only:
        methods = ("none", "ngram", "an unrelated draft model")
        print_table(in_new_process(measure_speculation, options, folder, it) for it in methods)
    if failed:
        sys.exit("Some GPU tests failed: see above.")


if __name__ == "__main__":
    main()
