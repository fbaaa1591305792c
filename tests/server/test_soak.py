"""Ten times the clients that the queue holds, some of them rude, within a memory budget."""

import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import snugllm
from benches.memory_workloads import status_bytes
from tests.server.servers import HELLO, ProcessServer, answer_on, events_of, wait_until

CAPACITY = 8
ROUNDS = int(os.environ.get("SOAK_ROUNDS", "6"))
REQUESTS_IN_A_ROUND = 8
"""For each client."""
ARGS = {
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_queued_requests": CAPACITY,
    "max_queued_bytes": "8MiB",
    "kv_cache_memory_bytes": "512KiB",
}
BAD = (b"{", b"[" * 5000, b'{"prompt": [-1]}', json.dumps({"prompt": "long " * 40_000}).encode())


def one_request(server, rng):
    prompt = [rng.randrange(3, 512) for _ in range(rng.randrange(1, 400))]
    body = {"prompt": prompt, "max_tokens": rng.randrange(1, 30), "stream": rng.random() < 0.5}
    body |= rng.choice([{}, {"n": 3}, {"logprobs": 5, "echo": True}, {"guided_regex": "[a-z]+"}])
    if rng.random() < 0.1:
        body["user"] = "x" * 1_500_000
    kind = rng.choice(["good", "good", "chat", "bad", "hang up"])
    if kind == "hang up":
        with server.send(body | {"max_tokens": 500, "ignore_eos": True}):
            time.sleep(rng.random() / 20)
        return kind
    if kind == "chat":
        body = body | {"prompt": None, "messages": HELLO, "logprobs": None}
    path = "/v1/chat/completions" if kind == "chat" else "/v1/completions"
    response = answer_on(server.send(rng.choice(BAD) if kind == "bad" else body, path))
    if response.status_code == 200:
        last = events_of(response.text)[-1] if body["stream"] else response.json()
        assert last["choices"][0]["finish_reason"] in ("stop", "length")
    elif response.status_code == 429:
        time.sleep(rng.random() / 10)
    assert response.status_code in (429, 400 if kind == "bad" else 200), response.text
    return response.status_code


def test_soak(tiny, tmp_path):
    model = tiny("llama")
    plan = snugllm.plan(model, serving=True, device="cpu", num_threads=1, **ARGS)
    # Only the server's own process is watched here, so the worker's share comes on top.
    budget, whole = plan.peak_bytes, plan.peak_bytes + plan.structured_outputs_bytes
    flags = [f"--{name}={value}" for name, value in (ARGS | {"memory_budget": whole}).items()]
    outcomes, peaks = Counter(), []

    def client(seed):
        rng = random.Random(seed)
        return [one_request(server, rng) for _ in range(REQUESTS_IN_A_ROUND)]

    with (
        closing(ProcessServer(model, tmp_path / "log", *flags)) as server,
        ThreadPoolExecutor(10 * CAPACITY) as pool,
    ):
        assert status_bytes("VmHWM", server.process.pid) <= budget
        for number in range(ROUNDS):
            # Restarts the high-water mark, so that an earlier peak cannot hide growth.
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
            clients = [pool.submit(client, f"{number} {i}") for i in range(10 * CAPACITY)]
            outcomes.update(outcome for each in clients for outcome in each.result())
            peaks.append(status_bytes("VmHWM", server.process.pid))
        held = ("queued_requests", "queue_bytes", "used_kv_blocks")
        wait_until(lambda: not any(map(server.usage().get, held)))
        assert server.metric("vllm:num_requests_running") == 0
        assert server.complete().choices
        assert "Traceback" not in server.log and "ERROR" not in server.log
    print(f"{outcomes}, budget {budget >> 20} MiB, peaks {[each >> 20 for each in peaks]} MiB")
    assert outcomes.keys() == {200, 400, 429, "hang up"}
    assert max(peaks) <= budget
    assert max(peaks[ROUNDS // 2 :]) <= max(peaks[: ROUNDS // 2]) + (6 << 20)
