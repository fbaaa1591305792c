"""Decode speed with speculation, against the same engine without it and against llama.cpp's own.

    python benches/speculation.py [--only int4] [--llama-server PATH --gguf DIR]

Both sides stay loaded and take each prompt in turn. A row is the median, over the prompts, of their
ratio. Time runs from the first token to the last, so it includes the draft's reading of the prompt.
"""

import argparse
import contextlib
import os
import random
import re
import socket
import statistics
import subprocess
import time
from pathlib import Path

import httpx
from compare_sides import wait_until_idle
from prompts import CHAT, CODE, EDITS, VARIED

from snugllm import LLM, SamplingParams, StructuredOutputsParams

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
METHODS = {"draft": {"model": DRAFT, "quantization": "int4"}, "ngram": {"method": "ngram"}}
PEER_FORMATS = {"16-bit": "F16", "int8": "Q8_0", "int4": "Q4_0"}
INT4 = {"model": TARGET, "quantization": "int4"}
MIXTURE = INT4 | {"model": "ibm-granite/granite-3.1-1b-a400m-instruct"}
TARGETS = {
    "16-bit": {"model": TARGET},
    "int8": INT4 | {"quantization": "int8"},
    "int4": INT4,
    "streamed": INT4 | {"weight_paging": "all", "memory_budget": "500MiB"},
    "mixture": MIXTURE,
    "paged": MIXTURE | {"memory_budget": "400MiB"},
}
CROWD = 32
ANSWER = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}


def engine(target, config=None):
    return LLM(**TARGETS[target], max_model_len=512, speculative_config=config)


def decode(llm, prompts, params):
    chats = [[{"role": "user", "content": each}] for each in prompts]
    results = llm.chat(chats, params, use_tqdm=False)
    first = min(each.metrics.first_token_ts for each in results)
    tokens = [each.outputs[0].token_ids for each in results]
    return (sum(map(len, tokens)) - len(tokens)) / (time.monotonic() - first), tokens


def compare(plain, guessing, batches, **settings):
    def counts():
        found = {each.name: each for each in guessing.get_metrics()}
        return [found[f"vllm:spec_decode_num_{it}_tokens"].value for it in ("accepted", "draft")]

    speeds, before = [], counts()
    for index, prompts in enumerate(batches):
        params = SamplingParams(seed=index, **settings)
        order = (plain, guessing) if index % 2 else (guessing, plain)
        runs = {llm: decode(llm, prompts, params) for llm in order}
        assert runs[plain][1] == runs[guessing][1], "speculation changed the output"
        speeds.append((runs[plain][0], runs[guessing][0]))
    accepted, drafted = (now - then for now, then in zip(counts(), before, strict=True))
    return f"{summary(speeds)} | {accepted} of {drafted}"


def summary(speeds):
    plain, guessing = (statistics.median(each) for each in zip(*speeds, strict=True))
    return f"{plain:.1f} | {guessing:.1f} | {statistics.median(b / a for a, b in speeds):.2f}"


def cases(method, options):
    alone, length = [[each] for each in VARIED], {"max_tokens": options.tokens}
    if method == "ngram":
        yield "edits 0", [[each] for each in EDITS], {"temperature": 0, **length}
    for temperature in (0, 0.7):
        yield f"varied {temperature}", alone, {"temperature": temperature, **length}
        if method == "ngram":
            fresh = [[each] for each in CHAT + CODE]
            yield f"fresh {temperature}", fresh, {"temperature": temperature, **length}
        else:
            held = {"structured_outputs": StructuredOutputsParams(json=ANSWER), **length}
            yield f"json {temperature}", alone, {"temperature": temperature, **held}
        # The drafters know nothing of a bias, and the penalty keeps the text from repeating.
        bias = {each: random.Random(each).uniform(60, 90) for each in range(1000, 40000, 7)}
        wild = {"logit_bias": bias, "repetition_penalty": 10, "ignore_eos": True}
        yield (
            f"unpredictable {temperature}",
            alone[::2],
            {"temperature": temperature, **length, **wild},
        )
        crowd = [((CHAT + CODE) * 3)[:CROWD]] * 5
        settings = {"temperature": temperature, "max_tokens": options.tokens // 2}
        yield f"crowd {temperature}", crowd, settings


@contextlib.contextmanager
def llama_server(options, weights, drafts):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    model = options.gguf / f"{Path(TARGET).name}-{PEER_FORMATS[weights]}.gguf"
    command = [options.llama_server, "-m", model, "-c", 512, "-np", 1, "--port", port]
    command += ["-t", len(os.sched_getaffinity(0))]
    if drafts:
        command += [
            "-md",
            options.gguf / f"{Path(DRAFT).name}-Q4_0.gguf",
            *options.llama_flags.split(),
        ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    with subprocess.Popen(list(map(str, command)), **quiet) as server, client:
        try:
            while server.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.2)
            yield client
        finally:
            server.terminate()


def compare_peer(options, weights):
    with (
        llama_server(options, weights, False) as plain,
        llama_server(options, weights, True) as own,
    ):
        for temperature in (0, 0.7):
            if re.search(options.only, name := f"{weights} llama.cpp varied {temperature}"):
                speeds = []
                for seed, prompt in enumerate(VARIED):
                    body = {"messages": [{"role": "user", "content": prompt}], "seed": seed}
                    body |= {"temperature": temperature, "max_tokens": options.tokens}
                    answers = (it.post("/v1/chat/completions", json=body) for it in (plain, own))
                    speeds.append([it.json()["timings"]["predicted_per_second"] for it in answers])
                print(f"| {name} | {summary(speeds)} | |", flush=True)


def main(options):
    print(
        "| Case and temperature | Plain | Speculating | Ratio | Accepted |\n|---|--:|--:|--:|--:|"
    )
    for weights, target in TARGETS.items():
        for method, config in METHODS.items():
            if method == "draft" and target["model"] != TARGET:
                continue  # Its vocabulary is another.
            named = (
                (f"{weights} {method} {name}", *rest) for name, *rest in cases(method, options)
            )
            if wanted := [each for each in named if re.search(options.only, each[0])]:
                with engine(weights) as plain, engine(weights, config) as guessing:
                    wait_until_idle()
                    for name, batches, settings in wanted:
                        print(
                            f"| {name} | {compare(plain, guessing, batches, **settings)} |",
                            flush=True,
                        )
        if options.llama_server and weights in PEER_FORMATS:
            compare_peer(options, weights)


if __name__ == "__main__":
    os.environ.setdefault("SNUGLLM_LOGGING_LEVEL", "WARNING")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", help="A regex over the rows' names.")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--llama-flags", default="", help="For the server that has the draft.")
    parser.add_argument("--gguf", type=Path)
    main(parser.parse_args())
