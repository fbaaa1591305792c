"""Milliseconds for a step of 1 to 8 rows, and that over the larger of one row's and prefill's time.

    python benches/few_rows.py [--only int8]

Each round times every count, so that the host's moods touch all alike. Figures are medians.
"""

import argparse
import os
import random
import statistics
import time

from snugllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
COUNTS, STEPS, PROMPT_TOKENS = range(1, 9), 3, 64


def timed(llm, num_sequences, num_prompt_tokens, num_steps):
    """Seconds to the first tokens, and for each later step."""
    ids = (random.choices(range(100, 40000), k=num_prompt_tokens) for _ in range(num_sequences))
    prompts = [{"prompt_token_ids": each} for each in ids]
    params = SamplingParams(temperature=0, max_tokens=num_steps + 1, ignore_eos=True)
    started = time.monotonic()
    results = llm.generate(prompts, params, use_tqdm=False)
    first = max(each.metrics.first_token_ts for each in results)
    return first - started, (time.monotonic() - first) / max(num_steps, 1)


def one_round(llm):
    steps = [timed(llm, count, 1, STEPS)[1] for count in COUNTS]
    row = timed(llm, 1, PROMPT_TOKENS, 0)[0] / PROMPT_TOKENS
    return [(it, it / max(steps[0], count * row)) for count, it in zip(COUNTS, steps, strict=True)]


def main(options):
    print(f"| Rows | {' | '.join(map(str, COUNTS))} |\n|---{'|--:' * len(COUNTS)}|")
    for weights in options.only:
        method = None if weights == "16-bit" else weights
        with LLM(MODEL, quantization=method, max_model_len=128, enable_prefix_caching=False) as llm:
            _, *rounds = (one_round(llm) for _ in range(options.repeats + 1))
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
