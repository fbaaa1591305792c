"""Seconds from a command to its first token, for Python, the Rust crate and llama.cpp. Linux only.

    python benches/launch.py --llama-bin DIR --gguf DIR

Python starts from a warm weight cache, and Rust from a packed folder. llama.cpp runs with and
without mmap, and gets the quicker. The commands take turns, after one run each that is not counted.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from compare_sides import FORMATS, PROMPT, Case, LlamaCpp, generate_command, time_launch

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/examples/generate"


def measure(case, folder, options):
    """Python's seconds, Rust's and llama.cpp's; then Rust's peak and its weights, in MiB."""
    pack = [sys.executable, "-m", "snugllm", "pack", case.model, "--output", folder, *case.flags]
    subprocess.run(pack, check=True, capture_output=True)
    peer = LlamaCpp(options.llama_bin, options.gguf / case.gguf_name, len(os.sched_getaffinity(0)))
    sides = [
        partial(time_launch, generate_command(case)),
        partial(time_launch, [EXAMPLE, folder, PROMPT]),
        partial(peer.launch, mmap=True),
        partial(peer.launch, mmap=False),
    ]
    _, *rounds = ([side() for side in sides] for _ in range(options.repeats + 1))
    runs = list(zip(*rounds, strict=True))
    python, rust, *peers = (statistics.median(it["seconds"] for it in side) for side in runs)
    weights = sum(each.stat().st_size for each in folder.glob("*.weights")) / 2**20
    return python, rust, min(peers), max(each["peak"] for each in runs[1]), weights


def main(options):
    build = ["cargo", "build", "--release", "-p", "snugllm", "--example", "generate"]
    subprocess.run(build, cwd=ROOT, check=True)
    print("| Model | Weights | Python | Rust | llama.cpp | Rust's peak, MiB | Its weights |")
    print("|---|---" + "|--:" * 5 + "|")
    for size in options.sizes:
        for weights in ("16-bit", "int4"):
            with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
                figures = measure(Case(size, weights, FORMATS[weights]), Path(folder, "m"), options)
            cells = [*(f"{it:.2f}" for it in figures[:3]), *(f"{it:,.0f}" for it in figures[3:])]
            print(f"| {size} | {weights} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--llama-bin", type=Path, required=True, help="Holds llama-completion.")
    parser.add_argument("--gguf", type=Path, required=True, help="As for compare.py.")
    parser.add_argument("--sizes", nargs="*", default=["135M", "1.7B"])
    parser.add_argument("--repeats", type=int, default=9)
    main(parser.parse_args())
