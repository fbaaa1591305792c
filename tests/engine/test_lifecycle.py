"""Interrupting, sleeping, idling, failing and closing."""

import _thread
import gc
import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from snugllm import LLM, SamplingParams
from snugllm.backends.cpu import CpuBackend
from snugllm.engine import offline, stats
from snugllm.errors import EngineError

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
LONG = SamplingParams(temperature=0, max_tokens=200, ignore_eos=True)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def slow(monkeypatch):
    """Makes steps slow until it is cleared, so that a call is surely still running."""
    step, flag = CpuBackend.step, threading.Event()

    def step_slowly(*args):
        time.sleep(0.05 * flag.is_set())
        return step(*args)

    flag.set()
    monkeypatch.setattr(CpuBackend, "step", step_slowly)
    return flag


def test_ctrl_c_stops_its_own_call_and_no_other(start, slow, metric):
    llm = start(max_num_seqs=4)

    def interrupt():
        wait_until(lambda: metric(llm, "num_requests_waiting") > 0)
        _thread.interrupt_main()

    with ThreadPoolExecutor(2) as pool:
        other = pool.submit(llm.generate, "other", LONG, use_tqdm=False)
        wait_until(lambda: metric(llm, "num_requests_running") == 1)
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["a"] * 50, LONG, use_tqdm=False)
        assert (metric(llm, "num_requests_running"), metric(llm, "num_requests_waiting")) == (1, 0)
        slow.clear()
    assert other.result()[0].outputs == llm.generate("other", LONG)[0].outputs
    assert metric(llm, "kv_cache_usage_perc") == 0


def test_sleep_gives_back_the_weights_and_pauses_running_requests(start, slow, metric):
    llm = start()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            llm.generate, "a", SamplingParams(seed=3, max_tokens=200, ignore_eos=True)
        )
        wait_until(lambda: metric(llm, "generation_tokens") > 2)
        llm.sleep()
        usage = llm.memory_usage()
        assert llm.is_sleeping()
        assert usage["weights_bytes"] == usage["kv_cache_bytes"] == usage["activation_bytes"] == 0
        with pytest.raises(EngineError, match="wake_up"):
            llm.generate("a")
        assert llm.reset_prefix_cache()
        slow.clear()
        llm.wake_up()
    assert llm.memory_usage()["weights_bytes"] == llm.memory_plan.weights_bytes
    again = llm.generate("a", SamplingParams(seed=3, max_tokens=200, ignore_eos=True))
    assert running.result()[0].outputs == again[0].outputs


def test_reset_prefix_cache_gives_the_blocks_back(start, prompts):
    llm = start()
    llm.generate(prompts, GREEDY)
    assert llm.memory_usage()["kv_cache_bytes"] > 0
    assert llm.reset_prefix_cache()
    assert llm.memory_usage()["kv_cache_bytes"] == 0
    assert llm.generate(prompts[7], GREEDY)[0].num_cached_tokens == 0


def test_idle_blocks_go_back_by_themselves_and_then_nothing_runs(start, prompts, monkeypatch):
    trimmed = threading.Event()
    llm = start(prefix_cache_idle_seconds=0.2)
    monkeypatch.setattr(CpuBackend, "trim", lambda self: trimmed.set())
    llm.generate(prompts, GREEDY)
    assert trimmed.wait(60)
    assert llm.memory_usage()["kv_cache_bytes"] == 0
    assert llm._thread.call(llm._engine.idle).result() is None
    assert llm.generate(prompts[7], GREEDY)[0].num_cached_tokens == 0


@pytest.mark.parametrize("how", ["close", "with", "del"])
def test_closing_returns_threads_and_descriptors(tiny, how):
    def held():
        process = psutil.Process()
        return process.num_threads(), len(process.open_files())

    def use():
        llm = LLM(tiny("llama"), device="cpu", num_threads=3)
        llm.generate("a", GREEDY)
        if how == "close":
            llm.close()
        elif how == "with":
            with llm:
                llm.generate("b", GREEDY)
        return None if how == "del" else llm

    use()
    gc.collect()
    before = held()
    gc.disable()
    try:
        closed = use()
        wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    finally:
        gc.enable()
    if closed is not None:
        closed.close()
        with pytest.raises(EngineError, match="closed"):
            closed.generate("a")


def test_closing_ends_the_calls_of_other_threads(start, slow, metric):
    llm = start()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(llm.generate, "a", LONG, use_tqdm=False)
        wait_until(lambda: metric(llm, "num_requests_running") == 1)
        llm.close()
    with pytest.raises(EngineError, match="closed"):
        running.result()


def test_a_script_that_never_closes_exits_cleanly(tiny):
    script = f"""
import snugllm
llm = snugllm.LLM({str(tiny("llama"))!r}, device="cpu")
print(len(llm.generate("a", snugllm.SamplingParams(ignore_eos=True))[0].outputs[0].token_ids))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "16\n")
    assert "Traceback" not in done.stderr


def test_long_work_shows_progress_and_logs_throughput(start, slow, capsys, caplog, monkeypatch):
    monkeypatch.setattr(offline, "_BAR_AFTER_SECONDS", 0)
    monkeypatch.setattr(stats, "_LOG_INTERVAL_SECONDS", 0.1)
    caplog.set_level(logging.INFO, "snugllm")
    llm = start(disable_log_stats=False)
    llm.generate(["a", "b"], GREEDY, use_tqdm=False)
    assert "Generating" not in capsys.readouterr().err
    assert "2 running, 0 waiting" in caplog.text
    llm.generate(["a", "b"], GREEDY)
    captured = capsys.readouterr()
    assert "2/2" in captured.err
    assert captured.out == ""


@pytest.mark.parametrize("budget", [None, "4GiB"])
def test_torch_keeps_no_freed_blocks_under_a_budget(start, monkeypatch, budget):
    calls = []
    monkeypatch.setattr("snugllm.heap.keep_heap_tight", lambda: calls.append(None))
    start(backend="torch", memory_budget=budget)
    assert len(calls) == bool(budget)
