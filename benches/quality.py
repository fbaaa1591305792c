"""Perplexity ratio and mean KL of each quantization, beside llama.cpp's, as a Markdown table.

    python benches/quality.py --size 135M --llama-bin DIR --gguf DIR --work DIR

Both engines are scored by llama-perplexity's method, on its tokens, against its F16 logprobs:
12 chunks of 512 tokens of Python's documentation, of which each chunk's second half counts.
The importance matrix is made from the end of the same documentation, which is not scored.
llama.cpp's logs and logprobs are kept in --work, and are reused if they are there. The figures are
added to quality.json, which quality_chart.py draws.
"""

import argparse
import re
import subprocess
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from figures import keep_figures

from snugllm._native import Scheduler
from snugllm.backends import create_backend
from snugllm.backends.interface import SamplerSettings, Scoring, Step
from snugllm.config import EngineArgs, load_model_config
from snugllm.memory import make_plan
from snugllm.weights import open_weights

CHUNKS, CONTEXT = 12, 512
LIMITS = {"max_model_len": CONTEXT, "max_num_seqs": 1, "max_num_batched_tokens": CONTEXT}
SCORED = np.arange(CONTEXT // 2, CONTEXT - 1, dtype=np.int32)
# llama-perplexity leaves tokens below this logprob out of the divergence.
FLOOR = -16
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
MODELS["granite-moe"] = "ibm-granite/granite-3.1-1b-a400m-instruct"
IMPORTANCE = "+imatrix"
CURVE = ("Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K")
PEERS = ("Q4_0", *CURVE, "Q8_0", *(kind + IMPORTANCE for kind in CURVE[1:-1]))
CASES = {
    "16-bit": {},
    **{name: {"quantization": name} for name in ("int3", "int4", "int5", "int6", "int8", "fp8")},
    "kv-int8": {"kv_cache_dtype": "int8"},
    "kv-fp8": {"kv_cache_dtype": "fp8"},
    "kv-fp8_e5m2": {"kv_cache_dtype": "fp8_e5m2"},
}


def run(options, program, *arguments):
    command = [options.llama_bin / f"llama-{program}", *map(str, arguments)]
    return subprocess.check_output(command, stderr=subprocess.STDOUT)


def peer_file(options, kind):
    """One that --gguf lacks is made from its F16 file, and lasts until the next is."""
    name, made = Path(MODELS[options.size]).name, options.work / f"{options.size}.gguf"
    if (given := options.gguf / f"{name}-{kind}.gguf").exists() or kind == "F16":
        return given
    source, matrix, flags = peer_file(options, "F16"), made.with_suffix(".imatrix.gguf"), []
    if kind.endswith(IMPORTANCE):
        flags = ["--imatrix", matrix]
        if not matrix.exists():
            text = text_file(options, reverse=True)
            sizes = ("-c", CONTEXT, "--chunks", CHUNKS, "--no-ppl")
            run(options, "imatrix", "-m", source, "-f", text, "-o", matrix, *sizes)
    run(options, "quantize", *flags, source, made, kind.removesuffix(IMPORTANCE))
    return made


def text_file(options, reverse=False):
    path = options.work / f"topics{'-reversed' * reverse}.txt"
    path.write_text("\n".join(topics[key] for key in sorted(topics, reverse=reverse)), "utf-8")
    return path


def peer_log(options, kind, base):
    log = options.work / f"quality-{options.size}-{kind}.txt"
    if not log.exists():
        from gguf import GGUFReader

        path = peer_file(options, kind)
        flags = ["-m", path, "-f", text_file(options), "-c", CONTEXT, "--chunks", CHUNKS]
        flags += ["--kl-divergence-base", base, *([] if kind == "F16" else ["--kl-divergence"])]
        size = path.stat().st_size - GGUFReader(path).data_offset
        log.write_bytes(run(options, "perplexity", *flags) + b"\nTensor bytes: %d" % size)
    return log.read_text(errors="replace")


def figure(log, label):
    return float(re.search(rf"{label}\s*[:=]\s*([\d.]+)", log)[1])


def read_base(path):
    """Each chunk's tokens, and the F16 model's logprobs at its scored positions."""
    context, vocab_size, num_chunks = np.fromfile(path, "<i4", 3, offset=8).tolist()
    assert (context, num_chunks) == (CONTEXT, CHUNKS), f"{path} was made with other settings"
    tokens = np.fromfile(path, "<i4", CHUNKS * CONTEXT, offset=20).reshape(CHUNKS, CONTEXT)
    row = [("step", "<f4"), ("least", "<f4"), ("codes", "<u2", (vocab_size + vocab_size % 2,))]
    rows = np.memmap(path, row, "r", 20 + tokens.nbytes, (CHUNKS, len(SCORED)))
    for ids, chunk in zip(tokens, rows, strict=True):
        yield ids, (each["codes"] * each["step"] + each["least"] for each in chunk)


def score_chunk(plan, backend, tokens):
    """Whole distributions, which through `LLM` would each become a dict of the vocabulary."""
    model = plan.model()
    scheduler = Scheduler(model.kv_groups, plan.num_blocks, block_size=plan.block_size, **LIMITS)
    scheduler.add(0, tokens[:-1], max_tokens=1)
    backend.add_sequence(0, SamplerSettings(tokens[:-1], seed=0))
    scoring = Scoring(SCORED, tokens[SCORED + 1], np.full_like(SCORED, model.vocab_size))
    result = backend.submit(Step(scheduler.schedule(), scoring=scoring))()
    backend.remove_sequence(0)
    return result.scores


def evaluate(model, base, arguments):
    """Weight bytes, perplexity and mean KL."""
    args = EngineArgs.create(model=model, device="cpu", **LIMITS, **arguments)
    config = load_model_config(args)
    plan = make_plan(args, config)
    losses, divergences = [], []
    with closing(create_backend(plan.model(), plan.backend_settings())) as backend:
        with open_weights(plan.model(), config, args, plan.num_threads) as weights:
            backend.load(weights)
        for tokens, references in read_base(base):
            scores = score_chunk(plan, backend, tokens)
            for (ids, logprobs, _), reference in zip(scores, references, strict=True):
                losses.append(-logprobs[0])
                exact = reference[ids[1:]]
                terms = np.exp(exact) * (exact - logprobs[1:])
                divergences.append(terms[exact > FLOOR].sum())
        weights_bytes = backend.memory_usage()["weights_bytes"]
    return weights_bytes, np.exp(np.mean(losses)), np.mean(divergences)


def main(options):
    name, base = Path(MODELS[options.size]).name, options.work / f"base-{options.size}.kld"
    options.work.mkdir(exist_ok=True)
    exact = figure(peer_log(options, "F16", base), "Final estimate: PPL")

    def report(label, size_bytes, perplexity, divergence):
        row = [round(size_bytes / 2**20, 1), round(perplexity / exact, 3), round(divergence, 4)]
        print(f"| {label} | {' | '.join(map(str, row))} |", flush=True)
        keep_figures("quality", options.size, label, row)

    print(f"| {name} | MiB | Perplexity ratio | Mean KL |\n|---|---|---|---|")
    for kind in options.peers:
        log = peer_log(options, kind, base)
        report(kind, *(figure(log, it) for it in ("Tensor bytes", r"Mean PPL\(Q\)", "Mean +KLD")))
    for case in options.cases:
        report(case, *map(float, evaluate(MODELS[options.size], base, CASES[case])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", default="135M", choices=MODELS)
    parser.add_argument("--llama-bin", type=Path, required=True, help="Holds llama-perplexity.")
    parser.add_argument("--gguf", type=Path, required=True, help="Holds MODEL-F16.gguf.")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--cases", nargs="*", default=list(CASES), choices=CASES)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    main(parser.parse_args())
