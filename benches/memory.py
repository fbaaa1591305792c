"""Measures what docs/conserving-memory.md reports, and prints it as Markdown. Linux only.

python benches/memory.py plans      planned against measured peaks, and their chart
python benches/memory.py options    what each option saves and costs
python benches/memory.py life       RSS from loading to closing, and what a call's inputs add
"""

import argparse
import json
import tempfile
from pathlib import Path

from memory_workloads import measure

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "tests/checkpoints/full_size"
MIB = 1 << 20
SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{n}-Instruct" for n in ("135M", "360M", "1.7B"))
RANDOM = {"load_format": "dummy", "tokenizer": SMALL, "language_model_only": True}
GEMMA_270M = {
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 18,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}

PLANS = {
    "135M, 450 MiB budget": (SMALL, {"memory_budget": "450MiB"}),
    "135M, 2 x 1,024 tokens": (SMALL, {"max_model_len": 1024, "max_num_seqs": 2}),
    "135M, float32": (SMALL, {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 2}),
    "135M, int4, int8 KV, 200 MiB budget": (
        SMALL,
        {"quantization": "int4", "kv_cache_dtype": "int8", "memory_budget": "200MiB"},
    ),
    "135M, 2 ranks": (SMALL, {"tensor_parallel_size": 2, "max_model_len": 512, "max_num_seqs": 4}),
    "360M, int8, fp8 KV": (
        MEDIUM,
        {"quantization": "int8", "kv_cache_dtype": "fp8", "max_model_len": 512, "max_num_seqs": 2},
    ),
    "1.7B, int4, 1.3 GiB budget": (LARGE, {"quantization": "int4", "memory_budget": "1.3GiB"}),
    "Gemma 3 270M shape, sliding windows": (
        CONFIGS / "gemma-3-27b-it",
        {
            **RANDOM,
            "hf_overrides": {"text_config": GEMMA_270M},
            "max_model_len": 1536,
            "max_num_seqs": 2,
        },
    ),
    "Granite MoE, int8": (
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        {"quantization": "int8", "max_model_len": 512, "max_num_seqs": 4},
    ),
    "Qwen3.5-0.8B shape, int8, recurrent state": (
        CONFIGS / "Qwen3.5-0.8B",
        {**RANDOM, "quantization": "int8", "max_model_len": 512, "max_num_seqs": 8},
    ),
    "SmolVLM-256M, 12 MP photos": (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        {
            "max_model_len": 512,
            "max_num_seqs": 2,
            "mm_processor_cache_gb": 0.002,
            "mm_processor_kwargs": {"size": {"longest_edge": 512}},
        },
    ),
}

OPTIONS = [
    {},
    {"quantization": "int8"},
    {"quantization": "int4"},
    {"kv_cache_dtype": "int8"},
    {"kv_cache_dtype": "fp8"},
    {"max_model_len": 128, "max_num_seqs": 8},
    {"max_model_len": 128, "max_num_seqs": 1},
    {"kv_cache_memory_bytes": "32MiB"},
    {"max_num_batched_tokens": 64},
    {"skip_tokenizer_init": True},
    {"memory_budget": "360MiB"},
    {"quantization": "int4", "kv_cache_dtype": "int8", "memory_budget": "180MiB"},
]


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def mib(num_bytes):
    return f"{num_bytes / MIB:,.0f}"


def write_photos(folder):
    """As a phone held upright saves them. Turning one takes a second copy: the worst case."""
    from PIL import ExifTags, Image

    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    paths = [str(Path(folder) / name) for name in ("a.jpg", "b.jpg", "c.png")]
    for path in paths:
        channels = [Image.effect_noise((252, 189), 64) for _ in "RGB"]
        Image.merge("RGB", channels).resize((4032, 3024)).save(path, exif=turned, compress_level=1)
    return paths


def plans(options):
    header("Case", "Planned MiB", "Measured MiB", "Share")
    results = (
        json.loads(options.results.read_text()) if options.only and options.results.exists() else {}
    )
    for label, (model, arguments) in PLANS.items():
        if options.only not in label:
            continue
        with tempfile.TemporaryDirectory() as folder:
            work = {"photos": write_photos(folder)} if "photos" in label else {}
            results[label] = result = measure(
                "fill", model, options=work, device="cpu", **arguments
            )
        planned, peak = result["plan"]["needed_bytes"], result["peak_rss_bytes"]
        row(label, mib(planned), mib(peak), f"{peak / planned:.1%}")
    options.results.parent.mkdir(exist_ok=True)
    options.results.write_text(json.dumps(results))
    if set(PLANS) <= set(results):
        from memory_chart import draw_chart

        draw_chart({label: results[label] for label in PLANS}, options.chart)


def options_table(options):
    header("Option", "Planned MiB", "Measured MiB", "Tokens/s", "Same output")
    work = {"count": 32, "length": 96, "max_tokens": 32}
    outputs = []
    for arguments in OPTIONS:
        label = ", ".join(f"`{name}={value!r}`" for name, value in arguments.items())
        if arguments and options.only not in label:
            continue
        result = measure("batch", SMALL, options=work, device="cpu", **arguments)
        outputs.append(result["outputs"])
        row(
            label.replace("'", '"') or "none",
            mib(result["plan"]["peak_bytes"]),
            mib(result["peak_rss_bytes"]),
            f"{result['tokens_per_second']:.0f}",
            "yes" if outputs[-1] == outputs[0] else "no",
        )


def life(_):
    result = measure("give_back", SMALL, options={"count": 64, "length": 128}, device="cpu")
    header("After", "RSS MiB", "Seconds")
    for stage, rss in result["rss"].items():
        row(stage, mib(rss), f"{result['seconds'].get(stage, 0):.2f}")
    print(f"\nOne short request commits {result['usage']['kv_cache_bytes'] / MIB:.1f} MiB of KV.\n")

    header("64 x (192 + 64) tokens", "Peak MiB", "KV MiB", "Preemptions", "Output hash")
    for budget in (None, "450MiB"):
        work = {"count": 64, "length": 192, "max_tokens": 64}
        result = measure("batch", SMALL, options=work, device="cpu", memory_budget=budget)
        peak, kv = mib(result["peak_rss_bytes"]), mib(result["usage"]["kv_cache_bytes"])
        row(budget or "no budget", peak, kv, result["preemptions"], result["outputs"])

    # These depend on no model, so a very small one makes them quick to measure.
    small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
    engine = {**RANDOM, "hf_overrides": small, "kv_cache_memory_bytes": "1MiB", "device": "cpu"}
    print()
    header("Each", "Adds bytes")
    for label, units, calls in (
        ("request", 9000, [{"count": n} for n in (1000, 10000)]),
        ("prompt token", 450000, [{"count": 1000, "length": n} for n in (50, 500)]),
        ("output token", 90000, [{"count": 500, "max_tokens": n} for n in (20, 200)]),
        (
            "token with 5 logprobs",
            18000,
            [{"count": 100, "max_tokens": n, "logprobs": 5} for n in (20, 200)],
        ),
    ):
        few, many = measure("growth", SMALL, options={"calls": calls}, **engine)["peaks"]
        row(label, f"{(many - few) / units:,.0f}")


if __name__ == "__main__":
    parts = {"plans": plans, "options": options_table, "life": life}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--only", default="", help="Run only the cases whose label has this text.")
    parser.add_argument("--chart", default=ROOT / "docs/planned-memory.svg")
    parser.add_argument(
        "--results",
        type=Path,
        default=ROOT / "target/planned-memory.json",
        help="Where `plans` keeps its figures, so that --only can redo one case of the chart.",
    )
    given = parser.parse_args()
    parts[given.part](given)
