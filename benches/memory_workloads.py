"""Workloads whose memory is measured, each in a process that does nothing else. Linux only.

`measure(name, model, **engine_args)` runs one in a fresh interpreter and returns its figures.
"""

import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

TOKEN_IDS = list(range(10, 500))
WORDS = "the of a river stone memory lantern counts seven quietly over under bridge, and. why?"


def measure(workload, model, *, script=__file__, options=None, **engine_args):
    job = json.dumps([workload, {"model": str(model), **engine_args}, options or {}])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    several = engine_args.get("tensor_parallel_size", 1) > 1
    peak_pss = 0
    with subprocess.Popen([sys.executable, script, job], **pipes) as child:
        while True:
            try:
                printed, errors = child.communicate(timeout=0.05 if several else None)
                break
            except subprocess.TimeoutExpired:
                peak_pss = max(peak_pss, summed_pss(child.pid))
    if child.returncode:
        raise RuntimeError(f"{workload} failed:\n{errors[-4000:]}")
    figures = json.loads(printed.splitlines()[-1])
    return figures | {"peak_rss_bytes": peak_pss} if several else figures


def summed_pss(pid):
    """Private pages, and library pages once. The kernel keeps no peak of this sum.

    Its own PSS would read lower whenever an unrelated process maps the same libraries.
    """
    import psutil

    try:
        parent = psutil.Process(pid)
        held = [each.memory_info() for each in (parent, *parent.children(True))]
        return sum(each.rss - each.shared for each in held) + max(each.shared for each in held)
    except psutil.Error:
        return 0


def serve_job(workloads):
    """The child's side of `measure`."""
    name, engine_args, options = json.loads(sys.argv[1])
    figures = workloads[name](engine_args, **options)
    print(json.dumps({**figures, "peak_rss_bytes": status_bytes("VmHWM")}))


def status_bytes(field, pid="self"):
    # Unlike getrusage's peak, this one does not start from the parent's.
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    if found is None:
        raise ProcessLookupError(f"process {pid} has ended")
    return int(found[1]) << 10


def start(engine_args):
    from snugllm import LLM

    return LLM(**engine_args)


def generate(llm, prompts, **sampling):
    from snugllm import SamplingParams

    params = SamplingParams(**{"ignore_eos": True, "temperature": 0, **sampling})
    return llm.generate(prompts, params, use_tqdm=False)


def token_prompts(draw, count, length):
    return [{"prompt_token_ids": draw.choices(TOKEN_IDS, k=length)} for _ in range(count)]


def text_prompt(llm, draw, length):
    """Text of very nearly `length` tokens, and no more."""
    tokenizer = llm.get_tokenizer()
    ids = []
    while len(ids) < length:
        ids += tokenizer.encode(" " + " ".join(draw.choices(WORDS.split(), k=100)), False)
    return tokenizer.decode(ids[: length - 4])


def fill(engine_args, photos=()):
    """All that the plan allows: the largest batch, `n > 1`, a full KV cache, the longest prompt."""
    from snugllm import SamplingParams

    llm, draw = start(engine_args), random.Random(0)
    plan = llm.memory_plan
    # The chat template and the progress bar each import a library.
    llm.chat([[{"role": "user", "content": "Hello"}]] * 2, SamplingParams(max_tokens=1))
    sampling = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1}
    pairs = token_prompts(draw, -(-plan.max_num_seqs // 2), 1)
    generate(llm, pairs, n=2, max_tokens=2, **sampling)
    prompt = text_prompt(llm, draw, plan.max_model_len - 2)
    (longest,) = generate(llm, prompt, prompt_logprobs=5, logprobs=5, max_tokens=2)
    # The prefix cache keeps these prompts' blocks until the pools are full.
    length = min(plan.max_model_len - 1, 128)
    for _ in range(plan.kv_cache_tokens // (4 * length) + 1):
        if llm.memory_usage()["kv_cache_bytes"] < plan.kv_cache_bytes:
            generate(llm, token_prompts(draw, 4, length), max_tokens=1)
    if plan.state_slots:
        # Every sequence at once, beside the snapshots that those prompts left.
        generate(llm, token_prompts(draw, plan.max_num_seqs, 30), max_tokens=plan.max_num_seqs)
    llm.get_tokenizer().encode(prompt)
    for photo in photos:
        generate(llm, {"prompt": "<image>", "multi_modal_data": {"image": photo}}, max_tokens=1)
    return {
        "plan": plan.to_dict(),
        "usage": llm.memory_usage(),
        "longest_prompt": len(longest.prompt_logprobs),
    }


def batch(engine_args, count, length, max_tokens):
    """Greedy completions of distinct prompts."""
    llm = start(engine_args)
    prompts = token_prompts(random.Random(0), count, length)
    started = time.perf_counter()
    outputs = generate(llm, prompts, max_tokens=max_tokens)
    seconds = time.perf_counter() - started
    metrics = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    return {
        "plan": llm.memory_plan.to_dict(),
        "usage": llm.memory_usage(),
        "tokens_per_second": count * (length + max_tokens) / seconds,
        "preemptions": metrics["vllm:num_preemptions"],
        "outputs": hash(tuple(token for each in outputs for token in each.outputs[0].token_ids)),
    }


def give_back(engine_args, count, length):
    """RSS after each stage of an engine's life."""
    import snugllm.llm  # noqa: F401  The libraries stay, so the first figure includes them.

    rss = {"imported": status_bytes("VmRSS")}
    llm = start(engine_args)
    seconds = {}

    def stage(name, action):
        started = time.perf_counter()
        action()
        seconds[name], rss[name] = time.perf_counter() - started, status_bytes("VmRSS")

    def answer():
        return generate(llm, "The capital of France is", max_tokens=8)[0].outputs[0].token_ids

    answers = []
    stage("loaded", lambda: None)
    stage("one_request", lambda: answers.append(answer()))
    usage = llm.memory_usage()
    prompts = token_prompts(random.Random(0), count, length)
    stage("burst", lambda: generate(llm, prompts, max_tokens=2))
    stage("reset_prefix_cache", llm.reset_prefix_cache)
    stage("sleep", llm.sleep)
    stage("wake_up", llm.wake_up)
    answers.append(answer())
    stage("close", llm.close)
    plan = llm.memory_plan.to_dict()
    return {"plan": plan, "usage": usage, "rss": rss, "seconds": seconds, "answers": answers}


def growth(engine_args, calls):
    """The peak after each of several calls, whose inputs and results are then dropped."""
    llm, peaks = start(engine_args), []
    for call in calls:
        sampling = {"count": 1, "length": 1, "max_tokens": 1, **call}
        count, length = sampling.pop("count"), sampling.pop("length")
        generate(llm, token_prompts(random.Random(0), count, length), **sampling)
        peaks.append(status_bytes("VmHWM"))
    return {"peaks": peaks, "plan": llm.memory_plan.to_dict()}


if __name__ == "__main__":
    serve_job({"fill": fill, "batch": batch, "give_back": give_back, "growth": growth})
