"""Measures snugllm and its peers in turn, and rewrites docs/performance.md's table and chart.

    python benches/compare.py --llama-bin DIR [--ik-bin DIR] --gguf DIR [--only '135M.*int4']

Linux only. docs/performance.md says how to build the peers and the GGUF files. Each row of
benches/results.json comes from one run in which the sides take turns; `--only` replaces just
the rows that it matches, unless the rest are from another machine.
"""

import argparse
import json
import os
import re
import statistics
from pathlib import Path

from compare_report import RESULTS, lead, write_report
from compare_sides import FORMATS, MODELS, Case, IkLlamaCpp, LlamaCpp, Snugllm, Workload


def workloads(case):
    small, dense = case.size == "135M", case.weights == "16-bit"
    yield Workload("decode", 1, 8, 128 if small else 32, {"decode": "decode"})
    yield Workload("prefill", 1, 512 if small else 256, 1, {"prefill": "prefill"})
    yield Workload("batch", 16, 128, 64, {"total": "16 x (128 in + 64 out)"})
    if small:
        yield Workload("few", 6, 8, 64, {"decode": "decode, 6 sequences"})
    if dense:
        labels = {"prefill": "prefill 4,096", "decode": "decode at 4,096"}
        yield Workload("long", 1, 4096, 64 if small else 16, labels)
    yield Workload("start", 1, 0, 1, {"peak": "peak MiB"})


def alternate(sides, workload, repeats):
    """Each side's figures from every repeat. None always goes first."""
    ours, runs = sides[0], {side.name: [] for side in sides}
    # Decode is short, and swings with the other users of the host's memory.
    for repeat in range(repeats * (3 if workload.name == "decode" else 1)):
        for turn in range(len(sides)):
            side = sides[(repeat + turn) % len(sides)]
            run = side.launch() if workload.name == "start" else side.time(workload)
            if side is ours and workload.name in ("decode", "prefill"):
                run["ceiling"] = ours.ceilings()[workload.name == "prefill"]
            runs[side.name].append(run)
    return runs


def measure(case, wanted, options, results):
    gguf = options.gguf / case.gguf_name
    peer = LlamaCpp(options.llama_bin, gguf, options.threads)
    fork = [IkLlamaCpp(options.ik_bin, gguf, options.threads)] if options.ik_bin else []
    with Snugllm(case, options.threads) as ours:
        machine = {**ours.describe(), **peer.describe()}
        if results.get("machine") != machine:
            results.update(machine=machine, rows={})
        for workload in wanted:
            sides = [ours, peer, *fork * (workload.name != "start")]
            runs = alternate(sides, workload, options.repeats)
            for figure, label in workload.labels.items():
                values = {name: [run[figure] for run in side] for name, side in runs.items()}
                row = {
                    **{name: statistics.median(side) for name, side in values.items()},
                    "runs": [[round(each, 2) for each in side] for side in values.values()],
                    "weights_bytes": ours.weights_bytes,
                    "ceilings": [round(it["ceiling"]) for it in runs[ours.name] if "ceiling" in it],
                }
                results["rows"][f"{case.size}|{case.weights}|{label}"] = row
                print(
                    case.size, case.weights, f"{label}: {lead(row):.2f}x", row["runs"], flush=True
                )
            options.results.write_text(json.dumps(results, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--llama-bin", type=Path, help="A natively built llama.cpp's programs.")
    parser.add_argument("--ik-bin", type=Path, help="The same of ik_llama.cpp.")
    parser.add_argument("--gguf", type=Path, help="Holds SmolLM2-135M-Instruct-F16.gguf and so on.")
    parser.add_argument("--only", default="", help="A regex over 'MODEL WEIGHTS WORKLOAD'.")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--results", type=Path, default=RESULTS, help="Outside benches/, it leaves the docs be."
    )
    parser.add_argument("--report-only", action="store_true", help="Measure nothing.")
    options = parser.parse_args()
    if not options.report_only and not (options.llama_bin and options.gguf):
        parser.error("give --llama-bin and --gguf, or --report-only")
    results = json.loads(options.results.read_text()) if options.results.exists() else {"rows": {}}
    for size in () if options.report_only else MODELS:
        for weights, peer_weights in FORMATS.items():
            case = Case(size, weights, peer_weights)
            names = {f"{size} {weights} {each.name}": each for each in workloads(case)}
            if wanted := [each for name, each in names.items() if re.search(options.only, name)]:
                measure(case, wanted, options, results)
    if options.results.resolve().parent == RESULTS.resolve().parent:
        write_report(results, options.results.name)


if __name__ == "__main__":
    main()
