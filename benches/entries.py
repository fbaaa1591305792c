"""The costly requests of `benches/hostile.py`, through the entries that are not the server.

    python -m benches.entries LLM MODEL --quantization int4 --memory-budget 218MiB

The entry is `LLM`, `AsyncLLM` or `run-batch`, and the flags are the engine's. A peak includes the
caller's own inputs and results. The exit status is 1 after a peak over the budget, a stream of
`AsyncLLM` that has paused for 2 s, or a wrong answer.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import snugllm
from benches.hostile import (
    COMPLETIONS,
    MIB,
    ORDINARY,
    PAUSE_SECONDS,
    SERVED,
    Body,
    TreePeak,
    costly_requests,
)
from snugllm.cli.engine_flags import add_engine_flags, engine_arguments

ENTRIES = ("LLM", "AsyncLLM", "run-batch")
SCHEMAS = "a schema for each prompt"
TEXT_BYTES = 2 * MIB
LONG_RESULT_BYTES = 27 * MIB


@dataclass
class Row:
    name: str
    is_right: bool
    """Whether it was answered, or refused where it may be, and the next request was served."""
    outcome: str
    seconds: float
    peak_bytes: int
    pause: float = 0.0


def measure(entry: str, arguments: dict[str, Any], num_schemas: int) -> Iterator[Row]:
    plan = snugllm.plan(serving=entry != "LLM", **arguments)
    text_bytes = plan.max_queued_bytes // 4 if entry == "run-batch" else TEXT_BYTES
    costly = list(costly_requests(random.Random(0), plan.model().vocab_size, text_bytes))
    schemas = [_schema_request(number) for number in range(num_schemas)]
    if entry == "run-batch":
        yield from _batches(arguments, costly, schemas)
        return
    # What a caller's own large inputs leave in its heap would count against the rows after them.
    for is_constrained in (True, False):
        chosen = {n: [body] for n, _, body in costly if _is_constrained(body) == is_constrained}
        yield from _calls(entry, arguments, chosen)
    yield from _calls(entry, arguments, {SCHEMAS: schemas})


def _is_constrained(body: Body) -> bool:
    return "structured_outputs" in body or "guided_regex" in body


def _schema_request(number: int) -> Body:
    constraint = {"json": {"const": {f"k{number}": 1}}, "disable_any_whitespace": True}
    return {"prompt": f"k{number}", "structured_outputs": constraint}


def _follow_schemas(texts: list[str]) -> bool:
    return all(json.loads(text) == {f"k{i}": 1} for i, text in enumerate(texts))


def _calls(entry: str, arguments: dict[str, Any], calls: dict[str, list[Body]]) -> Iterator[Row]:
    command = [sys.executable, Path(__file__).with_name("caller.py"), entry]
    command.append(json.dumps(arguments, default=str))
    process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(bodies: list[Body]) -> Any:
        process.stdin.write(json.dumps(bodies).encode() + b"\n")
        process.stdin.flush()
        return json.loads(process.stdout.readline())

    with process, contextlib.closing(TreePeak(process.pid)) as peak:
        process.stdout.readline()
        for name, bodies in calls.items():
            started, reply = time.monotonic(), ask(bodies)
            seconds, is_answered = time.monotonic() - started, "texts" in reply
            is_right = is_answered or name not in SERVED
            if name == SCHEMAS:
                is_right = is_answered and _follow_schemas(reply["texts"])
            is_right &= "texts" in ask([ORDINARY])
            outcome = "answered" if is_answered else reply["refusal"]
            yield Row(name, is_right, outcome, seconds, peak.take(), reply.get("pause", 0))


def _batches(
    arguments: dict[str, Any], costly: list[tuple[str, str, Body]], schemas: list[Body]
) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        source, target, config = (Path(folder, name) for name in ("in", "out", "config.yaml"))
        config.write_text(json.dumps(arguments, default=str), "utf-8")
        command = [sys.executable, "-m", "snugllm", "run-batch", "--resume", f"--config={config}"]

        def run(requests: list[tuple[str, str, Body]]) -> tuple[dict[str, Any], float, int]:
            lines = ({"custom_id": name, "url": url, "body": body} for name, url, body in requests)
            source.write_text("\n".join(map(json.dumps, lines)), "utf-8")
            started, process = (
                time.monotonic(),
                subprocess.Popen([*command, "-i", source, "-o", target]),
            )
            with contextlib.closing(TreePeak(process.pid)) as peak:
                process.wait()
            results = map(json.loads, target.read_bytes().splitlines())
            responses = {each["custom_id"]: each["response"] for each in results}
            return responses, time.monotonic() - started, peak.take()

        responses, *costs = run(costly)
        failed = {name for name, _, _ in costly if responses[name]["status_code"] != 200}
        is_right = all(responses[n]["status_code"] == 400 and n not in SERVED for n in failed)
        yield Row("all in one file", is_right, f"{len(failed)} of {len(costly)} refused", *costs)

        long = {"status_code": 200, "body": {"text": "a" * LONG_RESULT_BYTES}}
        record = {"id": "batch_req_0", "custom_id": "long", "response": long, "error": None}
        target.write_text(json.dumps(record) + "\n", "utf-8")
        numbered = [(str(number), COMPLETIONS, body) for number, body in enumerate(schemas)]
        responses, *costs = run([("long", COMPLETIONS, ORDINARY), *numbered])
        texts = [responses[name]["body"]["choices"][0]["text"] for name, _, _ in numbered]
        name = f"{SCHEMAS}, resumed after a result of {LONG_RESULT_BYTES // MIB} MiB"
        yield Row(name, _follow_schemas(texts) and responses["long"] == long, "answered", *costs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entry", choices=ENTRIES)
    parser.add_argument("--schemas", type=int, default=2000)
    add_engine_flags(parser)
    options = parser.parse_args()
    arguments = engine_arguments(options)
    budget_bytes, holds = snugllm.plan(**arguments).limit_bytes, True
    print("| Request | Outcome | Seconds | Peak MiB | Longest pause |\n|---|---|---|---|---|")
    for row in measure(options.entry, arguments, options.schemas):
        figures = f"{row.seconds:.1f} | {row.peak_bytes / MIB:.0f} | {row.pause:.2f}"
        print(f"| {row.name} | {row.outcome} | {figures} |", flush=True)
        holds &= row.is_right and row.peak_bytes <= budget_bytes and row.pause < PAUSE_SECONDS
    print("It holds." if holds else "It does not hold.")
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
