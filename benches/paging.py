"""Speed against budget, with weights that stay on disk. Draws docs/paging.svg.

    python benches/paging.py granite
    python benches/paging.py thirty DIR      # DIR is from scripted_mixture.py
    python benches/paging.py stream

Each run is a process of its own, whose files were dropped from the page cache. The bound is
1 / max(a resident token's time, the time that the best rate of the disk takes for the misses).
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from figures import BLUE, GREEN, ORANGE, keep_figures, panels, read_figures, save
from prompts import VARIED

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DENSE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE_BUDGETS = {"int4": (250, 400, 550, 700), "16-bit": (700, 1200, 1800)}
THIRTY_BUDGETS = (4096, 8192, 12288)
MIB = 1 << 20


def best_disk_rate(path):
    """The best of several depths and sizes of direct reads, at random places."""
    from snugllm.memory.speed import read_buffer

    descriptor, size = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size

    def rate(readers, length):
        def read(buffer):
            starts = (random.randrange((size - length) // 4096) * 4096 for _ in range(count))
            return sum(os.preadv(descriptor, [memoryview(buffer)[:length]], at) for at in starts)

        buffers = [read_buffer(4 * MIB) for _ in range(readers)]
        count, started = 512 * MIB // readers // length, time.perf_counter()
        with ThreadPoolExecutor(readers) as pool:
            return sum(pool.map(read, buffers)) / (time.perf_counter() - started)

    return max(rate(readers, length * MIB) for readers in (2, 4, 8) for length in (1, 2, 4))


def weight_files():
    links = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
    return [Path(each) for each in links if each.endswith(".weights")]


def wait_until_idle():
    """Mapped weights move to huge pages, from a second after the start."""
    time.sleep(1.5)
    used = 0
    while (now := time.process_time()) - used > 0.02:
        used = now
        time.sleep(0.5)


def work(kind, model, arguments, first_token=0, steps=0):
    """Runs in the child."""
    from snugllm import LLM, SamplingParams

    def counters():
        return {it.name.removeprefix("snugllm:"): it.value for it in llm.get_metrics()}

    def greedy(count):
        return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)

    llm = LLM(model, **arguments)
    files = weight_files() if llm.memory_plan.paged_bytes else []
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    wait_until_idle()
    if kind == "prefill":
        prompts = [{"prompt_token_ids": random.choices(range(9, 40000), k=500)} for _ in range(3)]
        started = time.monotonic()
        llm.generate(prompts, greedy(1), use_tqdm=False)
        figures = {"speed": 1500 / (time.monotonic() - started)}
    else:
        if kind == "script":
            runs = [({"prompt_token_ids": [first_token + at * steps]}, steps) for at in range(2)]
        else:
            chats = ([{"role": "user", "content": each}] for each in VARIED[::4])
            apply = llm.get_tokenizer().apply_chat_template
            runs = [(apply(each, tokenize=False, add_generation_prompt=True), 48) for each in chats]
        totals, seconds, tokens = {}, 0.0, 0
        # The first run fills the slots. The prompt is read first, and then comes from the cache.
        for index, (prompt, count) in enumerate(runs):
            llm.generate(prompt, greedy(1), use_tqdm=False)
            before = counters()
            (result,) = llm.generate(prompt, greedy(count), use_tqdm=False)
            ended, after = time.monotonic(), counters()
            if kind == "script":
                assert result.outputs[0].token_ids[-1] == first_token + (index + 1) * steps
            if index:
                seconds, tokens = (
                    seconds + ended - result.metrics.first_token_ts,
                    tokens + count - 1,
                )
                totals = {it: totals.get(it, 0) + after[it] - before.get(it, 0) for it in after}
        figures = {"speed": tokens / seconds}
        if queries := totals.get("expert_queries"):
            figures["hit"] = totals["expert_hits"] / queries
            figures["foreseen"] = totals["expert_prefetch_hits"] / queries
            figures["read_mib"] = totals["paged_read_bytes"] / MIB / (tokens + len(runs) - 1)
    figures["peak_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if files:
        figures["disk_mib_s"] = best_disk_rate(files[0]) / MIB
    if kind != "prefill":
        figures["estimate"] = llm.memory_plan.tokens_per_second(num_context_tokens=100)
    llm.close()
    return figures


def measure(group, kind, model, budgets, arguments, **more):
    resident = None
    for budget in (None, *budgets):
        own = {**arguments, "memory_budget": budget and budget * MIB}
        call = json.dumps([kind, model, own, more])
        output = subprocess.check_output([sys.executable, __file__, "--child", call])
        figures = json.loads(output)
        resident = resident or figures["speed"]
        reading = figures.get("read_mib", 0) / figures.get("disk_mib_s", 1)
        figures["of_bound"] = figures["speed"] * max(1 / resident, reading)
        figures = {name: round(value, 3) for name, value in figures.items()}
        print(group, budget, figures, flush=True)
        keep_figures("paging", group, str(budget or "resident"), figures)


def draw():
    results = read_figures("paging")
    canvas, row = panels(2)
    for axes, model in zip(row, ("Granite MoE", "30B"), strict=True):
        groups = [(name, rows) for name, rows in results.items() if name.startswith(model)]
        for (name, rows), colour in zip(groups, (BLUE, ORANGE, GREEN), strict=False):
            points = sorted(
                (it["peak_mib"] / 1024, it["speed"], it.get("hit")) for it in rows.values()
            )
            axes.plot(*list(zip(*points, strict=True))[:2], "o-", color=colour, label=name, ms=4)
            for size, speed, hit in points:
                text = "resident" if hit is None else f"{hit:.0%} hit"
                axes.annotate(text, (size, speed), (4, -10), textcoords="offset points", size=7)
        axes.set(xlabel="Peak memory, GiB", ylabel="Tokens a second", xmargin=0.12)
        axes.set_ylim(bottom=0)
        axes.legend(frameon=False)
    save(canvas, "paging")


def main(options):
    if options.what == "granite":
        for weights, budgets in GRANITE_BUDGETS.items():
            arguments = {"quantization": None if weights == "16-bit" else weights}
            measure(f"Granite MoE, {weights}", "chat", GRANITE, budgets, arguments)
    elif options.what == "thirty":
        from scripted_mixture import STEPS

        for name, first, steps in (("real locality", STEPS, 72), ("uniform", 0, 32)):
            arguments = {"skip_tokenizer_init": True, "max_model_len": 2048}
            more = {"first_token": first, "steps": steps}
            measure(f"30B, {name}", "script", options.folder, THIRTY_BUDGETS, arguments, **more)
    elif options.what == "stream":
        arguments = {"weight_paging": "all", "max_model_len": 512, "max_num_batched_tokens": 512}
        measure("1.7B, prefill", "prefill", DENSE, (1024,), arguments)
    draw()


if __name__ == "__main__":
    os.environ.setdefault("SNUGLLM_LOGGING_LEVEL", "WARNING")
    if sys.argv[1:2] == ["--child"]:
        *given, more = json.loads(sys.argv[2])
        sys.exit(print(json.dumps(work(*given, **more))))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("granite", "thirty", "stream", "chart"))
    parser.add_argument("folder", nargs="?")
    main(parser.parse_args())
