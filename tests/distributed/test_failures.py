"""Ranks and drivers that are killed, paused or stuck. Only processes started here are signalled."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from snugllm import AsyncLLM, EngineArgs, SamplingParams
from snugllm.distributed import local
from snugllm.errors import ConfigError, EngineError, ModelError
from tests.distributed.scoring import PROMPT, engine, scores

ENDLESS = SamplingParams(max_tokens=2000, n=4, ignore_eos=True)

# No `__main__` guard, on purpose. The forked child keeps the ranks' pipes open.
DRIVER = """
import os, sys, threading, time
from snugllm import LLM, SamplingParams
from snugllm.distributed import local
from snugllm.distributed.group import RankGroup

folder, phase = sys.argv[1:]
def announce(group):
    if not os.fork():
        os.read(0, 1)
        os._exit(0)
    print(*group.pids, "torch" in sys.modules, flush=True)

if phase == "loading":
    stall = "import time, snugllm.distributed.rank as r; r.Rank.load = lambda _: time.sleep(600); "
    local._BOOTSTRAP = local._BOOTSTRAP.replace("serve_driver(", stall + "serve_driver(")
    load = RankGroup.load
    RankGroup.load = lambda self, _: (threading.Timer(0.3, announce, [self]).start(), load(self))
llm = LLM(folder, tensor_parallel_size=2, device="cpu", num_threads=1, skip_tokenizer_init=True)
threading.Timer(0.3, announce, [llm._engine._backend]).start()
while phase == "decoding":
    llm.generate([1, 2, 3], SamplingParams(max_tokens=2000, ignore_eos=True), use_tqdm=False)
time.sleep(600)
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_gone(processes, seconds=5):
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    survivors = list(filter(is_alive, processes))
    for process in survivors:
        process.kill()
    assert not survivors


def ranks_of(engine):
    return [psutil.Process(pid) for pid in engine._backend.pids]


def patch_ranks(monkeypatch, code):
    """Runs the code in each rank that starts from now on, before it serves."""
    start, _, rest = local._BOOTSTRAP.partition("from snugllm")
    monkeypatch.setattr(local, "_BOOTSTRAP", f"{start}exec({code!r}); from snugllm{rest}")


@pytest.mark.parametrize("phase", ["loading", "idle", "decoding"])
def test_no_rank_outlives_a_killed_driver(tiny, tmp_path, phase):
    (script := tmp_path / "driver.py").write_text(DRIVER)
    (temporary := tmp_path / "temporary").mkdir()
    with subprocess.Popen(
        [sys.executable, script, tiny("llama"), phase],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(temporary)},
    ) as driver:
        try:
            *pids, driver_has_torch = driver.stdout.readline().split()
            ranks = [psutil.Process(int(pid)) for pid in pids]
            addresses = {each.laddr.ip for rank in ranks for each in rank.net_connections()}
            shared = [m.path for rank in ranks for m in rank.memory_maps() if "/shm/" in m.path]
        finally:
            driver.kill()
        assert_gone(ranks)
    assert len(ranks) == 2 and driver_has_torch == b"False"
    assert {each.removeprefix("::ffff:") for each in addresses} == {"127.0.0.1"}
    assert not [path for path in shared if os.path.exists(path)]
    assert not [path for path in temporary.rglob("*") if path.is_file()]


def test_a_rank_killed_while_decoding_is_named(tiny, caplog):
    with engine(tiny("llama"), 2) as llm:
        ranks, backend = ranks_of(llm._engine), llm._engine._backend
        submit, steps = backend.submit, iter(range(10_000))
        backend.submit = lambda step: (next(steps) == 5 and ranks[1].kill(), submit(step))[1]
        message = rf"Rank 1 \(pid {ranks[1].pid}\) was killed by SIGKILL"
        for _ in range(2):
            with pytest.raises(EngineError, match=message):
                llm.generate(PROMPT, ENDLESS, use_tqdm=False)
        assert "Rank 1 (pid" in caplog.text
        assert_gone(ranks)


def test_a_paused_rank_fails_requests_and_is_named(tiny):
    with engine(tiny("llama"), 2, distributed_timeout_seconds=4) as llm:
        ranks = ranks_of(llm._engine)
        ranks[1].suspend()
        with pytest.raises(EngineError, match=r"^Rank 1 \(pid \d+\) is stuck"):
            scores(llm)
        assert_gone(ranks)


def test_health_fails_when_an_idle_rank_dies(tiny, caplog):
    async def run():
        args = EngineArgs(model=str(tiny("llama")), tensor_parallel_size=2, device="cpu")
        llm = AsyncLLM.from_engine_args(args)
        try:
            await llm.check_health()
            children = psutil.Process().children()
            (rank,) = [p for p in children if is_alive(p) and "snugllm-rank-0" in p.cmdline()]
            rank.send_signal(signal.SIGTERM)
            with pytest.raises(EngineError, match=r"Rank 0 .* was killed by SIGTERM"):
                for _ in range(600):
                    await llm.check_health()
                    await asyncio.sleep(0.05)
        finally:
            llm.shutdown()

    asyncio.run(run())
    assert "Rank 0 (pid" in caplog.text


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("__import__('time').sleep(600)", "is stuck: a step has made no progress"),
        ("1 / 0", "failed: ZeroDivisionError"),
    ],
)
def test_a_rank_whose_heart_still_beats_is_told_from_those_that_wait(
    tiny, monkeypatch, fault, message
):
    patch_ranks(
        monkeypatch,
        "from snugllm.distributed.rank import Rank\n"
        f"if sys.argv[-1].endswith('1'): Rank.submit = lambda self, step: {fault}",
    )
    with engine(tiny("llama"), 2, distributed_timeout_seconds=4) as llm:
        ranks = ranks_of(llm._engine)
        with pytest.raises(EngineError, match=rf"^Rank 1 \(pid \d+\) {message}"):
            scores(llm)
        assert_gone(ranks)


def test_a_rank_that_cannot_start_is_named(tiny, monkeypatch):
    patch_ranks(monkeypatch, "sys.exit(3) if sys.argv[-1].endswith('1') else None")
    before = set(psutil.Process().children())
    with pytest.raises(EngineError, match=r"Rank 1 .* exited with status 3"):
        engine(tiny("llama"), 2)
    assert_gone(set(psutil.Process().children()) - before)


def test_a_damaged_checkpoint_gives_the_error_that_one_rank_would(pooled, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    os.truncate(folder / "model.safetensors", 20_000)
    with pytest.raises(ModelError, match=r"model\.safetensors is truncated"):
        engine(folder, 2)


@pytest.mark.parametrize(("package", "backend"), [("torch", "mp"), ("ray", "ray")])
def test_a_missing_extra_is_named(tiny, monkeypatch, package, backend):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=rf"snugllm\[{package}\]"):
        engine(tiny("llama"), 2, distributed_executor_backend=backend)
