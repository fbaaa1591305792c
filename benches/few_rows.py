"""Milliseconds for a step of 1 to 8 rows, and that over the larger of one row's and prefill's time.

    python benches/few_rows.py [--only int8]

Each round times every count, so that the host's moods touch all alike. Figures are medians.
"""

import argparse
import os
import random
import statistics

from compare_sides import MODELS, Worker

COUNTS, STEPS, PROMPT_TOKENS = range(1, 9), 3, 64


def one_round(worker):
    # In a fixed order, something that recurs on the host can strike the same count in every round.
    order = random.sample(COUNTS, len(COUNTS))
    seconds = {count: count / worker.time(count, 1, STEPS)["decode"] for count in order}
    steps = [seconds[count] for count in COUNTS]
    row = 1 / worker.time(1, PROMPT_TOKENS, 0)["prefill"]
    return [(it, it / max(steps[0], count * row)) for count, it in zip(COUNTS, steps, strict=True)]


def main(options):
    print(f"| Rows | {' | '.join(map(str, COUNTS))} |\n|---{'|--:' * len(COUNTS)}|")
    for weights in options.only:
        worker = Worker()
        worker.load(MODELS["1.7B"].source, None if weights == "16-bit" else weights)
        _, *rounds = (one_round(worker) for _ in range(options.repeats + 1))
        medians = (
            map(statistics.median, zip(*it, strict=True)) for it in zip(*rounds, strict=True)
        )
        cells = (f"{1e3 * seconds:.0f} ({ratio:.2f})" for seconds, ratio in medians)
        print(f"| {weights} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("SNUGLLM_LOGGING_LEVEL", "WARNING")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=["16-bit", "int8", "int4"])
    parser.add_argument("--repeats", type=int, default=9)
    main(parser.parse_args())
