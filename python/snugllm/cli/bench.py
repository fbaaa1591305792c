"""`snugllm bench`: a model's speed and peak memory on this machine, beside what was planned."""

from __future__ import annotations

import argparse
import json
import random
import statistics
import time
from typing import TYPE_CHECKING, Any

from snugllm.cli.engine_flags import add_engine_flags, engine_arguments
from snugllm.config.sizes import format_size
from snugllm.errors import ConfigError
from snugllm.heap import peak_resident_bytes
from snugllm.logs import log_only_warnings
from snugllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from snugllm.llm import LLM

_SIZES = {
    "input_len": (256, 1, "Tokens in each prompt."),
    "output_len": (64, 2, "Tokens in each answer."),
    "batch_size": (8, 1, "Requests in the batch. 1 leaves the batch out."),
    "num_iters": (3, 1, "Runs of each measure, of which the median counts."),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (default, _, help) in _SIZES.items():
        flag, help = f"--{name.replace('_', '-')}", f"{help} Unset is {default}."
        parser.add_argument(flag, type=int, default=default, metavar="N", help=help)
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON.")
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> int:
    for name, (_, least, _) in _SIZES.items():
        if getattr(options, name) < least:
            raise ConfigError(f"--{name.replace('_', '-')} must be at least {least}.")
    if options.model_tag in ("latency", "throughput") and options.model:
        options.model_tag = None  # vLLM's two offline benchmarks, which this one covers.
    log_only_warnings()
    from snugllm.llm import LLM

    started = time.perf_counter()
    arguments: dict[str, Any] = {"enable_prefix_caching": False, **engine_arguments(options)}
    with LLM(**arguments) as llm:
        figures: dict[str, Any] = {name: getattr(options, name) for name in _SIZES}
        figures["load_seconds"] = time.perf_counter() - started
        plan = llm.memory_plan
        if plan.model().pools:
            raise ConfigError("snugllm bench measures generation, but this is a pooling model.")
        if options.input_len + options.output_len > plan.max_model_len:
            raise ConfigError(
                f"--input-len and --output-len add up to more than the context of "
                f"{plan.max_model_len} tokens. Lower them, or allow more memory."
            )
        figures |= _measure(llm, options)
    is_one_process = plan.device == "cpu" and plan.tensor_parallel_size == 1
    figures |= {
        "peak_rss_bytes": peak_resident_bytes() if is_one_process else None,
        "planned_peak_bytes": plan.peak_bytes,
        "expected_tokens_per_second": plan.tokens_per_second(
            num_context_tokens=options.input_len + options.output_len // 2
        ),
    }
    if options.json:
        print(json.dumps(figures, indent=2))
    else:
        from snugllm.memory.table import describe_run

        print(describe_run(plan), "", *_rows(figures), sep="\n")
    return 0


def _measure(llm: LLM, options: argparse.Namespace) -> dict[str, float | None]:
    tokens, vocab_size = random.Random(0), llm.memory_plan.model().vocab_size

    def run_once(num_prompts: int, input_len: int, output_len: int) -> tuple[float, float]:
        """The seconds up to the first token, and from there to the last."""
        prompts = [tokens.choices(range(vocab_size), k=input_len) for _ in range(num_prompts)]
        params = SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True)
        outputs = llm.generate(prompts, params, use_tqdm=False)
        times = [each.metrics for each in outputs if each.metrics is not None]
        first = min(each.first_token_ts for each in times)
        return first - times[0].queued_ts, max(each.last_token_ts for each in times) - first

    def runs(num_prompts: int) -> list[tuple[float, float]]:
        sizes = (num_prompts, options.input_len, options.output_len)
        return [run_once(*sizes) for _ in range(options.num_iters)]

    run_once(1, min(options.input_len, 16), 2)
    reading, writing = map(statistics.median, zip(*runs(1), strict=True))
    figures: dict[str, float | None] = {
        "first_token_seconds": reading,
        "prefill_tokens_per_second": options.input_len / reading,
        "decode_tokens_per_second": (options.output_len - 1) / writing,
        "batch_tokens_per_second": None,
    }
    if options.batch_size > 1:
        seconds = statistics.median(map(sum, runs(options.batch_size)))
        figures["batch_tokens_per_second"] = options.batch_size * options.output_len / seconds
    return figures


def _rows(figures: dict[str, Any]) -> list[str]:
    def rate(name: str) -> str:
        return f"{figures[f'{name}_tokens_per_second']:,.1f} tokens/s"

    wait = f"{figures['first_token_seconds']:.2f} s for a prompt of {figures['input_len']:,} tokens"
    expected = (
        f"the plan expects {rate('expected')}" if figures["expected_tokens_per_second"] else ""
    )
    rows = [
        ("loading", f"{figures['load_seconds']:.1f} s", ""),
        ("reading", rate("prefill"), wait),
        ("writing", rate("decode"), expected),
    ]
    if figures["batch_tokens_per_second"]:
        rows.append(
            (f"{figures['batch_size']} at once", rate("batch"), "written, reading included")
        )
    if peak := figures["peak_rss_bytes"]:
        ceiling = f"the plan allows {format_size(figures['planned_peak_bytes'])}"
        rows.append(("peak memory", format_size(peak), ceiling))
    return [f"  {label:<12}{value:>17}  {remark}".rstrip() for label, value, remark in rows]
