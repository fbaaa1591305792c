"""Tensor parallelism on a CPU: decode speed, and memory for each rank."""

import argparse
import os
import statistics
import time

from snugllm import LLM, SamplingParams

MIB = 1 << 20
SIZES = {"max_model_len": 1024, "max_num_seqs": 1, "enable_prefix_caching": False, "device": "cpu"}


def seconds_for(llm, num_prompt_tokens, num_new_tokens):
    params = SamplingParams(temperature=0, max_tokens=num_new_tokens, ignore_eos=True)
    prompt = {"prompt_token_ids": list(range(100, 100 + num_prompt_tokens))}
    started = time.perf_counter()
    llm.generate(prompt, params, use_tqdm=False)
    return time.perf_counter() - started


def speed(options):
    """All engines stay loaded and take turns, so that they meet the same noise."""
    engines = {
        "1 rank x 2 threads": LLM(options.model, num_threads=2, **SIZES),
    }
    for name, sharing in (("Gloo alone", "0"), ("shared memory", "1")):
        os.environ["SNUGLLM_SHARED_MEMORY"] = sharing
        llm = LLM(options.model, tensor_parallel_size=2, num_threads=1, **SIZES)
        engines[f"2 ranks x 1 thread, {name}"] = llm
    decode, prefill = ({name: [] for name in engines} for _ in range(2))
    for _ in range(options.repeats):
        for name, llm in engines.items():
            first = seconds_for(llm, 8, 1)
            decode[name].append(16 / (seconds_for(llm, 8, 17) - first))
            prefill[name].append(64 / seconds_for(llm, 64, 1))
    print("| | decode tok/s | prefill tok/s | weights MiB (plan) | KV MiB (bytes a token) |")
    for name, llm in engines.items():
        held, plan = llm.memory_usage(), llm.memory_plan
        print(
            f"| {name} | {statistics.median(decode[name]):.1f} "
            f"| {statistics.median(prefill[name]):.0f} "
            f"| {held['weights_bytes'] / MIB:.0f} ({plan.weights_bytes / MIB:.0f}) "
            f"| {held['kv_cache_bytes'] / MIB:.1f} ({plan.kv_bytes_per_token}) |"
        )
    one, gloo, two = (statistics.median(each) for each in decode.values())
    print(f"Two ranks decode at {two / one:.0%} of one, and at {gloo / one:.0%} over Gloo alone.")


if __name__ == "__main__":
    os.environ.setdefault("SNUGLLM_LOGGING_LEVEL", "WARNING")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    speed(parser.parse_args())
