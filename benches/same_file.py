"""Runs snugllm and llama.cpp on the same GGUF files, in turn, and prints a Markdown table.

    python benches/same_file.py --llama-bin DIR FILE...

The method is that of compare.py. llama.cpp's peak is the lower of those with and without mmap.
"""

import argparse
import os
import statistics
from pathlib import Path
from types import SimpleNamespace

from compare_sides import LlamaCpp, Snugllm, Workload

WORKLOADS = (Workload("decode", 1, 8, 24, {}), Workload("prefill", 1, 256, 1, {}))


def row(path, options):
    peer = LlamaCpp(options.llama_bin, path, options.threads)
    cells = [path.stem.rpartition("-")[2]]
    with Snugllm(
        SimpleNamespace(model=str(path), quantization=None, flags=[]), options.threads
    ) as ours:
        for work in WORKLOADS:
            runs = {ours: [], peer: []}
            for repeat in range(options.repeats):
                for side in (peer, ours) if repeat % 2 else (ours, peer):
                    runs[side].append(side.time(work)[work.name])
            mine, theirs = map(statistics.median, runs.values())
            cells += [f"{mine:.3g} / {theirs:.3g}", f"{mine / theirs:.2f}"]
            if work.name == "decode":
                cells.append(f"{mine * ours.weights_bytes / ours.ceilings()[0]:.0%}")
        peaks = ours.launch()["peak"], min(peer.launch(mmap)["peak"] for mmap in (True, False))
    return [*cells, "{:,.0f} / {:,.0f}".format(*peaks)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llama-bin", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| File | Decode | Ratio | Of the ceiling | Prefill | Ratio | Peak MiB |")
    print("|---|" + "--:|" * 6)
    for path in options.files:
        print(f"| {' | '.join(row(path, options))} |", flush=True)
