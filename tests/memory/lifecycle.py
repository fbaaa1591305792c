"""Scenarios that need a process to themselves. Run through `benches.memory_workloads.measure`."""

import gc
import random
import time

import psutil

from benches.memory_workloads import generate, serve_job, start, status_bytes, token_prompts


def holdings():
    process = psutil.Process()
    return {
        "rss": status_bytes("VmRSS"),
        "threads": process.num_threads(),
        "fds": process.num_fds(),
    }


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def idle(engine_args):
    llm = start(engine_args)
    generate(llm, "Hello", max_tokens=2)
    before = status_bytes("VmRSS")
    generate(llm, token_prompts(random.Random(0), 16, 128), max_tokens=1)
    peak = status_bytes("VmHWM")
    # Nothing here calls the engine: it must act by itself.
    wait_until(lambda: status_bytes("VmRSS") <= before + (8 << 20))
    return {"before": before, "busy": peak, "after": status_bytes("VmRSS")}


def many_engines(engine_args):
    """Deleting must suffice, with no collection of cycles."""
    gc.disable()
    import snugllm.llm  # noqa: F401  numpy's own threads start here.

    threads = holdings()["threads"]

    def settled():
        # The kernel counts a thread for a moment after it has been joined.
        wait_until(lambda: holdings()["threads"] == threads)
        return holdings()

    start({**engine_args, "hf_overrides": {}}).close()
    stages = [settled()]
    for ending in ("close", "del", "del"):
        llm = start(engine_args)
        generate(llm, token_prompts(random.Random(0), 4, 64), max_tokens=2)
        if ending == "close":
            llm.close()
        else:
            del llm
        stages.append(settled())
    return {"threads": threads, "stages": stages}


if __name__ == "__main__":
    serve_job({"idle": idle, "many_engines": many_engines})
