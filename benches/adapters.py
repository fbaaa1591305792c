"""Measures what a LoRA adapter on every projection costs in decode and prefill.

    python benches/adapters.py [MODEL] [--rank 16] [--quantization none int8 int4]

An engine with no room for adapters alternates with one that runs a random adapter. Each figure is
the median of the ratios of neighbouring runs.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from snugllm import LLM, SamplingParams
from snugllm.lora.request import LoRARequest


def write_adapter(folder, room):
    rng, tensors = np.random.default_rng(0), {}
    for spec in room.sites:
        (outputs, inputs), module = spec.shape, spec.tensor.removesuffix(".weight")
        for half, shape in (("A", (room.max_rank, inputs)), ("B", (outputs, room.max_rank))):
            values = rng.normal(0, 0.01, shape).astype(np.float32)
            tensors[f"base_model.model.{module}.lora_{half}.weight"] = values
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": room.max_rank, "lora_alpha": 16}))
    return LoRARequest("random", 1, folder)


def decode(llm, adapter, num_tokens):
    params = SamplingParams(temperature=0, max_tokens=num_tokens + 1, ignore_eos=True)
    (output,) = llm.generate([5, 6, 7], params, lora_request=adapter, use_tqdm=False)
    return num_tokens / (output.metrics.last_token_ts - output.metrics.first_token_ts)


def prefill(llm, adapter, num_tokens):
    started, params = time.perf_counter(), SamplingParams(max_tokens=1)
    llm.generate(list(range(5, 5 + 4 * num_tokens)), params, lora_request=adapter, use_tqdm=False)
    return 4 * num_tokens / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--quantization", nargs="+", default=["none", "int8", "int4"])
    parser.add_argument("--load-format", default="auto", help="`dummy` starts sooner.")
    parser.add_argument("--tokens", type=int, default=32, help="To decode. Prefill has 4 times.")
    parser.add_argument("--no-prefill", action="store_true")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    print("| Weights | Work | Tokens/s without | With | Slower by |")
    for name in options.quantization:
        shared = {"device": "cpu", "max_model_len": 1024, "enable_prefix_caching": False}
        shared |= {"quantization": None if name == "none" else name}
        shared |= {"load_format": options.load_format}
        with (
            LLM(options.model, **shared) as bare,
            LLM(options.model, enable_lora=True, max_lora_rank=options.rank, **shared) as adapted,
            tempfile.TemporaryDirectory() as folder,
        ):
            adapter = write_adapter(Path(folder), adapted.memory_plan.model().adapters)
            sides = [(bare, None), (adapted, adapter)]
            for work in (decode,) if options.no_prefill else (decode, prefill):
                runs = [
                    [work(*side, options.tokens) for side in sides[::order]][::order]
                    for order in [1, *((-1) ** repeat for repeat in range(options.repeats))]
                ][1:]
                without, with_it = (statistics.median(each) for each in zip(*runs, strict=True))
                loss = 1 - statistics.median(after / before for before, after in runs)
                print(f"| {name} | {work.__name__} | {without:.1f} | {with_it:.1f} | {loss:.1%} |")


if __name__ == "__main__":
    main()
