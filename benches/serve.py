"""Throughput and latency of `snugllm serve`, beside llama-server and our own offline engine.

    python benches/serve.py MODEL --llama-server PATH/llama-server --gguf MODEL-F16.gguf

Each client sends its next request when its last one ends. Prompts are random token ids, so no
cache can help. The sides take turns, and every figure is the median over the repeats.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import platform
import random
import re
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import httpx
import numpy as np

from snugllm import LLM, SamplingParams

CONTEXT = 2048
LONG_PROMPT = 1024


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--llama-server", type=Path, help="Built with GGML_NATIVE=ON.")
    parser.add_argument("--gguf", type=Path, help="The same model, for llama-server.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 8, 32])
    parser.add_argument("--requests", type=int, default=2, help="For each client.")
    parser.add_argument("--input-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-long-prompt", action="store_true")
    parser.add_argument("--serve-flags", type=shlex.split, default=[], help="For snugllm serve.")
    parser.add_argument("--llama-flags", type=shlex.split, default=[], help="For llama-server.")
    options = parser.parse_args()
    if (options.llama_server is None) != (options.gguf is None):
        parser.error("--llama-server and --gguf go together")
    return options


def commands(options, clients):
    """llama-server gets as many slots as there are clients. snugllm keeps its defaults."""
    ours = [sys.executable, "-m", "snugllm", "serve", options.model, "--device=cpu"]
    ours += [f"--num-threads={options.threads}", f"--max-model-len={CONTEXT}"]
    yield "snugllm", [*ours, *options.serve_flags]
    if options.llama_server:
        theirs = [options.llama_server, "-m", options.gguf, "-t", options.threads, "-np", clients]
        theirs += ["-c", clients * CONTEXT, "--cache-ram", 0, *options.llama_flags]
        yield "llama-server", list(map(str, theirs))


@contextlib.contextmanager
def serving(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log, httpx.Client(trust_env=False) as client:
        words = [*command, "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(words, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if client.get(f"http://127.0.0.1:{port}/health").is_success:
                        break
                time.sleep(0.1)
            else:
                log.seek(0)
                sys.exit(log.read().decode(errors="replace"))
            yield port
        finally:
            process.terminate()
            process.wait()


async def stream(port, prompt, num_tokens, times):
    """Appends when the request began and when each event came. A bare socket keeps the client's
    share of the cores small."""
    body = {"prompt": prompt, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
    data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    times.append(time.perf_counter())
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(
            b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data)
        )
        status = await reader.readline()
        assert b" 200 " in status, status
        counted = None
        while b"data: [DONE]" not in (event := await reader.readuntil(b"\n\n")):
            if b'"finish_reason":null' in event:
                times.append(time.perf_counter())
            elif match := re.search(rb'"completion_tokens":(\d+)', event):
                counted = int(match[1])
        assert counted == num_tokens, f"{counted} tokens came, not {num_tokens}"


async def load(port, prompts_by_client, num_tokens):
    requests = []

    async def client(prompts):
        for prompt in prompts:
            requests.append(times := [])
            await stream(port, prompt, num_tokens, times)

    started = time.perf_counter()
    await asyncio.gather(*map(client, prompts_by_client))
    seconds = time.perf_counter() - started
    firsts = [1000 * (times[1] - times[0]) for times in requests]
    gaps = [1000 * gap for times in requests for gap in np.diff(times[1:])]
    rate = len(requests) * num_tokens / seconds
    return [rate, *np.percentile(firsts, [50, 99]), *np.percentile(gaps, [50, 99])]


async def interruption(port, short_prompt, long_prompt):
    """The longest pause in one stream while a long prompt is read, and how long that takes."""
    flowing, arriving = [], []
    background = asyncio.ensure_future(stream(port, short_prompt, 1000, flowing))

    async def more_events():
        wanted = len(flowing) + 3
        while len(flowing) < wanted and not background.done():
            await asyncio.sleep(0.01)

    await more_events()
    await stream(port, long_prompt, 2, arriving)
    await more_events()
    background.cancel()
    await asyncio.wait([background])
    return [1000 * max(np.diff(flowing[1:])), 1000 * (arriving[1] - arriving[0])]


def offline(llm, prompts_by_client, num_tokens):
    """The same requests, as many at a time as there are clients."""
    params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)
    started = time.perf_counter()
    for wave in zip(*prompts_by_client, strict=True):
        llm.generate([{"prompt_token_ids": each} for each in wave], params, use_tqdm=False)
    return [sum(map(len, prompts_by_client)) * num_tokens / (time.perf_counter() - started)]


def compare(options, clients, measure, measure_offline=None):
    """For each side, the median of each figure."""
    runs = defaultdict(list)
    with contextlib.ExitStack() as stack:
        sides = commands(options, clients)
        ports = {name: stack.enter_context(serving(command)) for name, command in sides}
        for port in ports.values():
            asyncio.run(stream(port, list(range(100, 132)), 4, []))
        for _ in range(options.repeats):
            for name, port in ports.items():
                runs[name].append(asyncio.run(measure(port)))
            if measure_offline:
                runs["snugllm, offline"].append(measure_offline())
    return {
        name: [statistics.median(column) for column in zip(*rows, strict=True)]
        for name, rows in runs.items()
    }


def print_row(*cells):
    print("|", " | ".join(f"{c:,.0f}" if isinstance(c, float) else str(c) for c in cells), "|")
    sys.stdout.flush()


def print_header(*names):
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def cpu_name():
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor()


def main():
    options, rng = parse_options(), random.Random(0)
    llm = LLM(options.model, device="cpu", num_threads=options.threads, max_model_len=CONTEXT)
    offline(llm, [[list(range(100, 132))]], 4)
    vocabulary, num_tokens = range(1000, llm.get_tokenizer().vocab_size), options.output_tokens

    def prompts(clients):
        draw = (rng.choices(vocabulary, k=options.input_tokens) for _ in itertools.count())
        return [list(itertools.islice(draw, options.requests)) for _ in range(clients)]

    print(f"{options.model} on {cpu_name()}, {options.threads} threads")
    latencies = [f"{kind} {rank} (ms)" for kind in ("TTFT", "ITL") for rank in ("median", "p99")]
    print_header("Clients", "Engine", "Output tokens/s", "snugllm's ratio", *latencies)
    for clients in options.clients:
        medians = compare(
            options,
            clients,
            lambda port, clients=clients: load(port, prompts(clients), num_tokens),
            lambda clients=clients: offline(llm, prompts(clients), num_tokens),
        )
        for name, (rate, *times) in medians.items():
            ratio = "" if name == "snugllm" else f"{medians['snugllm'][0] / rate:.2f}"
            print_row(clients, name, rate, ratio, *times or [""] * len(latencies))
    if not options.no_long_prompt:
        print_header("Engine", "Longest pause in a stream (ms)", "The long prompt's TTFT (ms)")
        lengths = (16, LONG_PROMPT)
        medians = compare(
            options,
            2,
            lambda port: interruption(port, *(rng.choices(vocabulary, k=k) for k in lengths)),
        )
        for name, figures in medians.items():
            print_row(name, *figures)


if __name__ == "__main__":
    main()
