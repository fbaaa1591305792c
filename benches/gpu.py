"""Checks and measures the CUDA backend on the first visible GPU, with no network.

    python benches/gpu.py

Runs the tests marked `gpu`, then measures dummy weights of Llama-3.1-8B's shape, which need a GPU
of 24 GiB. Each measurement has a process of its own, so that one's memory cannot affect the next.
`--device cpu --model FOLDER` rehearses the measurements on torch's CPU device.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
LLAMA_8B = ROOT / "tests/checkpoints/full_size/Llama-3.1-8B-Instruct"
PROMPT_TOKENS = NEW_TOKENS = 128
BATCH = 64
REPEATS = 3
GRAPH_SETTINGS = {
    "enforce_eager": {"enforce_eager": True},
    "compiled, no graphs": {"compilation_config": {"cudagraph_mode": "NONE"}},
    "sizes [1]": {"compilation_config": {"cudagraph_capture_sizes": [1]}},
    "sizes [1, 2, 4, 8, 16]": {"compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 8, 16]}},
    "default": {},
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


def prompt_ids(count):
    return np.random.default_rng(0).integers(10, 500, (count, PROMPT_TOKENS))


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


def measure_snugllm(options, arguments, batch):
    import torch

    from snugllm import LLM, SamplingParams

    def free_bytes():
        return torch.cuda.mem_get_info()[0] if options.device == "cuda" else 0

    def seconds(num_prompts, max_tokens):
        prompts = [{"prompt_token_ids": each} for each in prompt_ids(num_prompts).tolist()]
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False
        )
        return best_seconds(lambda: llm.generate(prompts, params, use_tqdm=False))

    arguments = {
        "model": options.model,
        "device": options.device,
        "backend": "torch",
        "dtype": "bfloat16",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": PROMPT_TOKENS + NEW_TOKENS,
        "max_num_seqs": BATCH,
        # Fixed, so that the settings differ in nothing but their graphs.
        "max_num_batched_tokens": 4096,
        "num_gpu_blocks_override": BATCH * (PROMPT_TOKENS + NEW_TOKENS) // 16,
        "block_size": 16,
        **arguments,
    }
    before, start = free_bytes(), time.perf_counter()
    with LLM(**arguments) as llm:
        start_seconds, plan = time.perf_counter() - start, llm.memory_plan
        torch.cuda.empty_cache()
        idle_bytes = before - free_bytes()
        step_seconds = (seconds(1, NEW_TOKENS) - seconds(1, 1)) / (NEW_TOKENS - 1)
        table = unread_bytes(arguments, plan.model())
        cache = plan.kv_bytes_per_token * (PROMPT_TOKENS + NEW_TOKENS // 2)
        return {
            "start_seconds": start_seconds,
            "idle_bytes": idle_bytes,
            "planned_graph_bytes": plan.graph_bytes,
            "decode_tokens_per_second": 1 / step_seconds,
            "decode_bytes_per_second": (plan.weights_bytes - table + cache) / step_seconds,
            "batch_tokens_per_second": batch and BATCH * NEW_TOKENS / seconds(BATCH, NEW_TOKENS),
        }


def unread_bytes(arguments, model):
    """The token table, of which a step reads one row, unless it is also the head."""
    from snugllm.backends.torch.layout import stacks
    from snugllm.config import EngineArgs
    from snugllm.config.model_config import load_model_config
    from snugllm.weights import find_source

    args = EngineArgs.create(**arguments)
    formats = find_source(load_model_config(args), args).formats(model)
    return sum(
        stack.num_bytes
        for stack in stacks(model, formats, "bfloat16")
        if stack.specs[0].role == "embedding" and stack.specs[0].name not in model.head.weights
    )


def measure_transformers(options):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(options.model)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ids = torch.from_numpy(prompt_ids(BATCH)).to(options.device)
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    settings |= {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    return BATCH * NEW_TOKENS / best_seconds(lambda: model.generate(ids, **settings).cpu())


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(results):
    device, runs = results["device"], results["snugllm"]
    bandwidth = device["bytes_per_second"]
    print(f"\n{device['name']}, torch {device['torch']}: {bandwidth / 1e9:.0f} GB/s measured\n")
    print("| Setting | Start, s | Batch 1, tokens/s | Share of bandwidth |", end="")
    print(" Over eager, MiB | Planned graphs, MiB |\n|---|---|---|---|---|---|")
    for name, run in runs.items():
        extra = (run["idle_bytes"] - runs["enforce_eager"]["idle_bytes"]) / 2**20
        cells = (
            name,
            f"{run['start_seconds']:.0f}",
            f"{run['decode_tokens_per_second']:.1f}",
            f"{run['decode_bytes_per_second'] / bandwidth:.0%}",
            f"{extra:.0f}" if name in GRAPH_SETTINGS else "",
            f"{run['planned_graph_bytes'] / 2**20:.0f}",
        )
        print(f"| {' | '.join(cells)} |")
    ours, theirs = runs["default"]["batch_tokens_per_second"], results["transformers"]
    print("\nThe aim for the default setting is 80% of the bandwidth.")
    print(f"{BATCH} x ({PROMPT_TOKENS} in + {NEW_TOKENS} out), in output tokens a second: ", end="")
    print(f"snugllm {ours:.0f}, transformers {theirs:.0f} ({ours / theirs:.1f}x)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=str(LLAMA_8B), help="a folder with a config.json")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", choices=["tests", "measurements"])
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"

    from snugllm.backends.torch.probe import probe_gpus

    status = 0
    if options.device == "cuda":
        if not probe_gpus():
            sys.exit("No NVIDIA GPU is visible. Check the driver and CUDA_VISIBLE_DEVICES.")
        if options.only != "measurements":
            tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/torch_backend"]
            status = subprocess.run(tests, cwd=ROOT).returncode
    if options.only != "tests":
        settings = GRAPH_SETTINGS | {each: {"quantization": each} for each in ("int8", "int4")}
        results = {
            "device": in_new_process(measure_device, options),
            "snugllm": {
                name: in_new_process(measure_snugllm, options, arguments, name == "default")
                for name, arguments in settings.items()
            },
            "transformers": in_new_process(measure_transformers, options),
        }
        report(results)
        if options.json:
            options.json.write_text(json.dumps(results, indent=2))
    if status:
        sys.exit("Some GPU tests failed: see above.")


if __name__ == "__main__":
    main()
