"""Speed against budget, with weights that stay on disk. Draws docs/paging.svg.

    python benches/paging.py granite
    python benches/paging.py thirty DIR      # DIR is from scripted_mixture.py
    python benches/paging.py stream
    python benches/paging.py granite --disk 1.5     # on a model of a disk of 1.5 GB/s: slow_disk.c
    python benches/paging.py granite --threads 1    # leaves a virtual disk the other core's time

Each run is a process of its own, whose files were dropped from the page cache. The bound is
1 / max(a resident token's time, the time that the best rate of the disk takes for the misses).
A shared disk's rate changes by the second, so each answer is followed by it and a new estimate.
"Stolen" is the share of the CPUs' time that a virtual machine's host withheld while they had work.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from compare_sides import wait_until_idle
from figures import BLUE, GREEN, ORANGE, keep_figures, panels, read_figures, save
from prompts import VARIED

from snugllm.heap import peak_resident_bytes

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DENSE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE_BUDGETS = {"int4": (250, 400, 550, 700), "16-bit": (700, 1200, 1800)}
THIRTY_BUDGETS = (4096, 8192, 12288)
# The token that begins the script of uniform routing.
UNIFORM_FIRST = 0
MIB = 1 << 20
SLOW_RATE = "SLOW_DISK_RATE"


def best_disk_rate(path):
    """The best of several depths and sizes of direct reads, at random places."""
    from snugllm.memory.speed import read_buffer

    descriptor, size = os.open(path, os.O_RDONLY | os.O_DIRECT), os.path.getsize(path)

    def rate(readers, length):
        def read(buffer):
            starts = (random.randrange((size - length) // 4096) * 4096 for _ in range(count))
            return sum(os.preadv(descriptor, [memoryview(buffer)[:length]], at) for at in starts)

        buffers = [read_buffer(4 * MIB) for _ in range(readers)]
        count, started = 512 * MIB // readers // length, time.perf_counter()
        with ThreadPoolExecutor(readers) as pool:
            return sum(pool.map(read, buffers)) / (time.perf_counter() - started)

    return max(rate(readers, length * MIB) for readers in (2, 4, 8) for length in (1, 2, 4))


def slow_the_disk(rate, folder):
    """For the processes that are started from now on."""
    source, library = Path(__file__).with_name("slow_disk.c"), f"{folder}/slow_disk.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    os.environ.update({"LD_PRELOAD": library, SLOW_RATE: str(rate)})


def weight_files():
    links = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
    return [Path(each) for each in links if each.endswith(".weights")]


def in_child(function, *arguments):
    command = [sys.executable, __file__, "--child", json.dumps([function.__name__, *arguments])]
    return json.loads(subprocess.check_output(command))


def greedy(count):
    from snugllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)


def answer(llm, prompt, count):
    """The last token, and for each after the first: its seconds and the growth of the metrics."""

    def counters():
        values = {it.name.removeprefix("snugllm:"): it.value for it in llm.get_metrics()}
        stolen = psutil.cpu_times().steal / psutil.cpu_count()
        return values | {"seconds": time.monotonic(), "stolen_seconds": stolen}

    engine = llm.llm_engine
    engine.add_request("timed", prompt, greedy(count))
    while not engine.step():
        pass
    before = counters()
    while engine.has_unfinished_requests():
        outputs = engine.step()
    growth = {
        name: (value - before.get(name, 0)) / (count - 1) for name, value in counters().items()
    }
    return outputs[0].outputs[0].token_ids[-1], growth


def decode(llm, files, script):
    """The figures of each answer but the first, which fills the slots."""
    from snugllm.memory import memory_plan

    if script:
        first, steps, count = script
        runs = [({"prompt_token_ids": [first + at * steps]}, steps) for at in range(count)]
    else:
        chats = ([{"role": "user", "content": each}] for each in VARIED[::3])
        apply = llm.get_tokenizer().apply_chat_template
        runs = [(apply(each, tokenize=False, add_generation_prompt=True), 48) for each in chats]
    plan, slow_rate = llm.memory_plan, float(os.environ.get(SLOW_RATE, 0))
    if slow_rate:
        memory_plan.measure_disk = lambda path: slow_rate
    expert_mib = plan.paged_bytes / sum(it.num_experts for it in plan.model().mixtures) / MIB
    for index, (prompt, count) in enumerate(runs):
        last, growth = answer(llm, prompt, count)
        assert not script or last == prompt["prompt_token_ids"][0] + count
        figures = {"speed": 1 / growth["seconds"]}
        if index and files:
            figures["stolen"] = growth["stolen_seconds"] / growth["seconds"]
            queries, hits = growth["expert_queries"], growth["expert_hits"]
            figures["hit"] = hits / queries
            figures["foreseen"] = growth["expert_prefetch_hits"] / queries
            figures["read_mib"] = growth["paged_read_bytes"] / MIB
            figures["missed_mib"] = min((queries - hits) * expert_mib, figures["read_mib"])
            figures["disk_mib_s"] = (slow_rate or in_child(best_disk_rate, str(files[0]))) / MIB
        figures["peak_mib"] = peak_resident_bytes() / MIB
        if index:
            least, usual = plan.speed_range(num_context_tokens=100)
            figures["estimate"] = least if script and script[0] == UNIFORM_FIRST else usual
            figures["of_estimate"] = figures["speed"] / figures["estimate"]
            Path("/proc/self/clear_refs").write_text("5")  # The probe's memory is not the model's.
            yield figures


def prefill(llm):
    for _ in range(3):
        prompts = [{"prompt_token_ids": random.choices(range(9, 40000), k=500)} for _ in range(3)]
        started = time.monotonic()
        llm.generate(prompts, greedy(1), use_tqdm=False)
        yield {
            "speed": 1500 / (time.monotonic() - started),
            "peak_mib": peak_resident_bytes() / MIB,
        }


def long_prompt_speed(llm, script):
    """The median of three, of real text or else of the script's tokens."""
    if script:
        first, steps, count = script
        ids, length = [*range(first, first + steps * count)] * 22, 2000
    else:
        ids, length = llm.get_tokenizer().encode("\n\n".join(VARIED)), 440
    speeds = []
    for start in (1, 50, 100):
        started = time.monotonic()
        llm.generate({"prompt_token_ids": ids[start : start + length]}, greedy(1), use_tqdm=False)
        speeds.append(length / (time.monotonic() - started))
    assert len(ids) >= start + length
    return statistics.median(speeds)


def work(model, arguments, script):
    from snugllm import LLM

    with LLM(model, **arguments) as llm:
        files = weight_files() if llm.memory_plan.paged_bytes else []
        for path in files:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        wait_until_idle()
        if not llm.memory_plan.model().mixtures:
            return list(prefill(llm))
        answers, prompt_speed = list(decode(llm, files, script)), long_prompt_speed(llm, script)
        answers[-1]["peak_mib"] = max(answers[-1]["peak_mib"], peak_resident_bytes() / MIB)
        return [each | {"prompt_speed": prompt_speed} for each in answers]


def measure(group, model, budgets, arguments, script=None):
    """The resident model runs first and last, and the quicker run sets the bound."""

    def run(budget):
        return in_child(
            work, model, {**arguments, "memory_budget": budget and budget * MIB}, script
        )

    def speed(answers):
        return statistics.median(each["speed"] for each in answers)

    first, paged = run(None), {budget: run(budget) for budget in budgets}
    resident = max(first, run(None), key=speed)
    for budget, answers in {None: resident, **paged}.items():
        for each in answers:
            reading = each.get("missed_mib", 0) / each.get("disk_mib_s", 1)
            each["of_bound"] = each["speed"] * max(1 / speed(resident), reading)
        medians = {name: statistics.median(each[name] for each in answers) for name in answers[0]}
        medians["peak_mib"] = max(each["peak_mib"] for each in answers)
        figures = {name: round(value, 3) for name, value in medians.items()}
        print(group, budget, figures, flush=True)
        keep_figures("paging", group, str(budget or "resident"), figures)


def draw():
    results = read_figures("paging")
    canvas, row = panels(2)
    for axes, model in zip(row, ("Granite MoE", "30B"), strict=True):
        names = [name for name in results if name.startswith(model) and "threads" not in name]
        # The third line is the first on a slower disk, and has its hits.
        lines = ((BLUE, (-4, 5), "right"), (ORANGE, (4, -10), "left"), (GREEN, None, None))
        for name, (colour, shift, side) in zip(names, lines, strict=False):
            rows = results[name]
            points = sorted(
                (it["peak_mib"] / 1024, it["speed"], it.get("hit")) for it in rows.values()
            )
            axes.plot(*list(zip(*points, strict=True))[:2], "o-", color=colour, label=name, ms=4)
            for size, speed, hit in points if shift else ():
                text = "resident" if hit is None else f"{hit:.0%} hit"
                style = {"size": 7, "color": colour, "ha": side}
                axes.annotate(text, (size, speed), shift, textcoords="offset points", **style)
        axes.set(xlabel="Peak memory, GiB", ylabel="Tokens a second", xmargin=0.18)
        axes.set_ylim(bottom=0)
        axes.legend(frameon=False)
    save(canvas, "paging")


def main(options):
    # On a modelled disk, each model has only its first line.
    suffix, count = (f", at {options.disk} GB/s", 1) if options.disk else ("", None)
    suffix += f", threads: {options.threads}" if options.threads else ""
    arguments = {"num_threads": options.threads}
    if options.what == "granite":
        for weights, budgets in [*GRANITE_BUDGETS.items()][:count]:
            arguments["quantization"] = None if weights == "16-bit" else weights
            measure(f"Granite MoE, {weights}{suffix}", GRANITE, budgets, arguments)
    elif options.what == "thirty":
        from scripted_mixture import STEPS

        arguments |= {"skip_tokenizer_init": True, "max_model_len": 2048}
        # Each script's first token, the tokens of an answer, and the answers.
        scripts = (("real locality", (STEPS, 36, 6)), ("uniform", (UNIFORM_FIRST, 16, 6)))
        for name, script in scripts[:count]:
            measure(f"30B, {name}{suffix}", options.folder, THIRTY_BUDGETS, arguments, script)
    elif options.what == "stream":
        arguments |= {"weight_paging": "all", "max_model_len": 512, "max_num_batched_tokens": 512}
        measure(f"1.7B, prefill{suffix}", DENSE, (1024,), arguments)
    draw()


if __name__ == "__main__":
    os.environ.setdefault("SNUGLLM_LOGGING_LEVEL", "WARNING")
    if sys.argv[1:2] == ["--child"]:
        name, *given = json.loads(sys.argv[2])
        sys.exit(print(json.dumps(globals()[name](*given))))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("granite", "thirty", "stream", "chart"))
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--disk", type=float, metavar="GB/S", help="models a slower disk")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.disk:
            slow_the_disk(options.disk * 1e9, folder)
        main(options)
