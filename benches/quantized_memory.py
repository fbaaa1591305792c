"""Load time and peak RSS of the quantized 1.7B model, beside llama.cpp's peak. Linux only.

python benches/quantized_memory.py [--llama-bin DIR --gguf DIR] [--only TEXT]
"""

import argparse
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from memory_workloads import generate, measure, serve_job, start, token_prompts

NAME = "SmolLM2-1.7B-Instruct"
CONTEXT, OUTPUT = 2048, 8
PROMPTS = {"short": 8, "full": CONTEXT - OUTPUT}
CASES = [
    ("int4", "short", "1.3GiB"),
    ("int4", "full", "1.6GiB"),
    ("int8", "short", None),
    ("int8", "full", None),
]
PEERS = {"Q4_0": [], "Q4_0 without mmap": ["--load-mode", "none"], "Q8_0": []}


def answer(engine_args, length):
    started = time.perf_counter()
    llm = start(engine_args)
    seconds = time.perf_counter() - started
    (result,) = generate(llm, token_prompts(random.Random(0), 1, length), max_tokens=OUTPUT)
    assert len(result.outputs[0].token_ids) == OUTPUT
    return {"load_seconds": seconds, **llm.memory_usage()}


def peer_peak_bytes(program, gguf, length, flags):
    command = [program, "-m", gguf, "-c", str(CONTEXT), "-n", str(OUTPUT - 1), "-no-cnv", *flags]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([*command, "--ignore-eos", "-p", " the" * length], **quiet) as child:
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, f"{program} failed"
    return usage.ru_maxrss << 10


def main(options):
    print("| Case | Load s | Weights MiB | KV MiB | Peak MiB | The rest |\n" + "|---" * 6 + "|")
    for method, prompt, budget in CASES:
        label = f"{method}, {prompt} prompt" + (f", budget {budget}" if budget else "")
        if options.only not in label:
            continue
        arguments = {"quantization": method, "memory_budget": budget, "device": "cpu"}
        work = {"length": PROMPTS[prompt]}
        found = measure(
            "answer", f"HuggingFaceTB/{NAME}", script=__file__, options=work, **arguments
        )
        weights, kv, peak = (found[f"{k}_bytes"] for k in ("weights", "kv_cache", "peak_rss"))
        sizes = " | ".join(
            f"{each / 2**20:,.0f}" for each in (weights, kv, peak, peak - weights - kv)
        )
        print(f"| {label} | {found['load_seconds']:.1f} | {sizes} |", flush=True)
    for peer, flags in PEERS.items() if options.llama_bin else ():
        for prompt, length in PROMPTS.items():
            label = f"llama.cpp {peer}, {prompt} prompt"
            if options.only in label:
                gguf = options.gguf / f"{NAME}-{peer.split()[0]}.gguf"
                peak = peer_peak_bytes(options.llama_bin / "llama-completion", gguf, length, flags)
                print(f"| {label} | | | | {peak / 2**20:,.0f} | |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 2 and sys.argv[1].startswith("["):
        serve_job({"answer": answer})
        sys.exit()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--llama-bin", type=Path, help="Holds llama-completion.")
    parser.add_argument("--gguf", type=Path, help=f"Holds {NAME}-Q4_0.gguf and -Q8_0.gguf.")
    parser.add_argument("--only", default="", help="Run only the cases whose label has this text.")
    main(parser.parse_args())
