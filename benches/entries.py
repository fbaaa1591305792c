"""The costly requests of `benches/hostile.py`, through the entries that are not the server.

    python -m benches.entries LLM MODEL --quantization int4 --memory-budget 200MiB

The entry is `LLM`, `AsyncLLM` or `run-batch`, and the flags are the engine's. The exit status is 1
after a peak over the budget, a stream of `AsyncLLM` that has paused for 2 s, or a wrong answer.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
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
from snugllm import SamplingParams
from snugllm.cli.engine_flags import add_engine_flags, engine_arguments
from snugllm.errors import RequestError

SCHEMAS = "a schema for each prompt"
TEXT_BYTES = 2 * MIB
LONG_RESULT_BYTES = 27 * MIB


class Table:
    def __init__(self, budget_bytes: int) -> None:
        self.holds, self._budget_bytes, self._started = True, budget_bytes, time.monotonic()
        print(f"Budget: {budget_bytes / MIB:.0f} MiB")
        print("| Request | Outcome | Seconds | Peak MiB | Longest pause |\n|---|---|---|---|---|")

    def add(self, name: str, outcome: str, peak: TreePeak, pause: float | None = None) -> None:
        seconds, peak_bytes = time.monotonic() - self._started, peak.take()
        shown = "" if pause is None else f"{pause:.2f}"
        print(f"| {name} | {outcome} | {seconds:.1f} | {peak_bytes / MIB:.0f} | {shown} |")
        self.holds &= peak_bytes <= self._budget_bytes and (pause or 0) < PAUSE_SECONDS
        self.holds &= outcome == "answered" or (
            outcome == "refused" and name not in (*SERVED, SCHEMAS)
        )
        self._started = time.monotonic()


def schema_request(number: int) -> Body:
    constraint = {"json": {"const": {f"k{number}": 1}}, "disable_any_whitespace": True}
    return {"prompt": f"k{number}", "structured_outputs": constraint}


def judge_schemas(texts: list[str]) -> str:
    is_right = all(json.loads(text) == {f"k{i}": 1} for i, text in enumerate(texts))
    return "answered" if is_right else "wrong"


def calls(body: Body) -> tuple[str, list[Any], SamplingParams, dict[str, Any]]:
    """A request of the API as a method's name, its prompts, its settings and its other options."""
    fields, options = dict(body), {}
    if keep := fields.pop("truncate_prompt_tokens", None):
        options["tokenization_kwargs"] = {"truncate_prompt_tokens": keep}
    if regex := fields.pop("guided_regex", None):
        fields["structured_outputs"] = {"regex": regex}
    if messages := fields.pop("messages", None):
        return "chat", [messages], SamplingParams(**fields), options
    texts, salt = fields.pop("prompt"), fields.pop("cache_salt", None)
    texts = [texts] if isinstance(texts, str) else texts
    prompts = [{"prompt": text, "cache_salt": salt} for text in texts]
    return "generate", prompts, SamplingParams(**fields), options


def requests_for(plan: snugllm.MemoryPlan, text_bytes: int) -> Iterator[tuple[str, str, Body]]:
    return costly_requests(random.Random(0), plan.model().vocab_size, text_bytes)


def through_llm(arguments: dict[str, Any], num_schemas: int) -> bool:
    peak, llm = TreePeak(os.getpid()), snugllm.LLM(**arguments)
    table = Table(llm.memory_plan.limit_bytes)

    def outcome(body: Body) -> str:
        method, prompts, params, options = calls(body)
        try:
            getattr(llm, method)(prompts, params, use_tqdm=False, **options)
        except RequestError:
            return "refused"
        return "answered"

    for name, _, body in requests_for(llm.memory_plan, TEXT_BYTES):
        result = outcome(body)
        table.add(name, result if outcome(ORDINARY) == "answered" else "broken", peak)
    each = (calls(schema_request(number)) for number in range(num_schemas))
    prompts, params = zip(*((call[1][0], call[2]) for call in each), strict=True)
    outputs = llm.generate(prompts, params, use_tqdm=False)
    table.add(SCHEMAS, judge_schemas([output.outputs[0].text for output in outputs]), peak)
    return table.holds


async def through_async_llm(arguments: dict[str, Any], num_schemas: int) -> bool:
    peak, llm = TreePeak(os.getpid()), snugllm.AsyncLLM(**arguments)
    table, pauses = Table(llm.memory_plan.limit_bytes), [0.0]

    async def bystand() -> None:
        while True:
            last = None
            async for _ in llm.generate("Hi", SamplingParams(max_tokens=30, ignore_eos=True)):
                pauses[0] = max(pauses[0], time.monotonic() - (last or time.monotonic()))
                last = time.monotonic()

    async def text_of(outputs: Any) -> str:
        async for output in outputs:
            text: str = output.outputs[0].text
        return text

    async def outcome(body: Body) -> str:
        method, prompts, params, options = calls(body)
        if method == "chat":
            prompts = [llm.get_tokenizer().apply_chat_template(prompts[0], tokenize=False)]
        try:
            await asyncio.gather(*(text_of(llm.generate(p, params, **options)) for p in prompts))
        except RequestError:
            return "refused"
        return "answered"

    async def constrained(number: int) -> str:
        _, prompts, params, _ = calls(schema_request(number))
        return await text_of(llm.generate(prompts[0], params))

    other = asyncio.ensure_future(bystand())
    for name, _, body in requests_for(llm.memory_plan, TEXT_BYTES):
        result = await outcome(body)
        result = result if await outcome(ORDINARY) == "answered" else "broken"
        table.add(name, result, peak, pauses[0])
        pauses[0] = 0
    texts = await asyncio.gather(*map(constrained, range(num_schemas)))
    table.add(SCHEMAS, judge_schemas(texts), peak, pauses[0])
    return table.holds and other.cancel()


def through_batch(arguments: dict[str, Any], num_schemas: int, flags: list[str]) -> bool:
    plan = snugllm.plan(serving=True, **arguments)
    table = Table(plan.limit_bytes)
    costly = list(requests_for(plan, plan.max_queued_bytes // 4))
    schemas = [(str(i), COMPLETIONS, schema_request(i)) for i in range(num_schemas)]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")

        def run(requests: list[tuple[str, str, Body]]) -> tuple[dict[str, Any], TreePeak]:
            lines = ({"custom_id": name, "url": url, "body": body} for name, url, body in requests)
            source.write_text("\n".join(map(json.dumps, lines)), "utf-8")
            command = [sys.executable, "-m", "snugllm", "run-batch", "-i", source, "-o", target]
            with subprocess.Popen([*command, "--resume", "--model", *flags]) as process:
                peak = TreePeak(process.pid)
            peak.close()
            results = map(json.loads, target.read_bytes().splitlines())
            return {each["custom_id"]: each["response"] for each in results}, peak

        results, peak = run(costly)
        statuses = {name: results[name]["status_code"] for name, _, _ in costly}
        is_right = all(s == 200 or (s == 400 and n not in SERVED) for n, s in statuses.items())
        table.add("all the costly requests", "answered" if is_right else str(statuses), peak)
        response = {"status_code": 200, "body": {"text": "a" * LONG_RESULT_BYTES}}
        long = {"id": "batch_req_0", "custom_id": "long", "response": response, "error": None}
        target.write_text(json.dumps(long) + "\n", "utf-8")
        results, peak = run([("long", COMPLETIONS, ORDINARY), *schemas])
        outcome = judge_schemas([results[name]["body"]["choices"][0]["text"] for name, *_ in schemas])
        name = f"{SCHEMAS}, resumed after a result of {LONG_RESULT_BYTES // MIB} MiB"
        table.add(name, outcome if results["long"] == response else "wrong", peak)
    return table.holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entry", choices=("LLM", "AsyncLLM", "run-batch"))
    parser.add_argument("--schemas", type=int, default=2000)
    options, flags = parser.parse_known_args()
    engine_parser = argparse.ArgumentParser()
    add_engine_flags(engine_parser)
    arguments = engine_arguments(engine_parser.parse_args(flags))
    if options.entry == "LLM":
        holds = through_llm(arguments, options.schemas)
    elif options.entry == "AsyncLLM":
        holds = asyncio.run(through_async_llm(arguments, options.schemas))
    else:
        holds = through_batch(arguments, options.schemas, flags)
    print("It holds." if holds else "It does not hold.")
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
