import contextlib
import socket
import threading
from contextlib import closing

import pytest

from snugllm.server.http import connections, intake
from tests.server.servers import ThreadServer, answer_on, assert_error, events_of, wait_until

SHORT = {"prompt": "Hi", "max_tokens": 4}
ENDLESS = {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True}
# A stream of 3 KB a token.
WORDY = ENDLESS | {"stream": True, "logprobs": 20, "n": 64, "return_tokens_as_token_ids": True}


def test_a_full_queue_refuses_the_rest_and_finishes_what_it_accepted(server):
    refused_before = server.metric("snugllm:requests_refused_total")
    with server.stepping():
        accepted = [server.send(SHORT) for _ in range(16)]
        wait_until(lambda: server.service.queue.num_requests == 16)
        for _ in range(50):
            response = answer_on(server.send(b"{", length=1000))  # Its body is never needed.
            assert_error(response, 429, saying="--max-queued-requests")
            assert response.headers["retry-after"] == "1"
        assert server.http.get("/health").status_code == 200
    assert [answer_on(each).status_code for each in accepted] == [200] * 16
    assert server.metric("snugllm:requests_refused_total") == refused_before + 50
    server.wait_until_idle()


def test_the_queue_is_capped_in_bytes_too(server):
    heavy = SHORT | {"user": "x" * (1 << 20)}
    with server.stepping():
        accepted = [server.send(heavy) for _ in range(2)]
        wait_until(lambda: server.service.queue.used_bytes > 5 << 20)
        assert_error(server.http.post("/v1/completions", json=heavy), 429, saying="8.00 MiB")
        accepted.append(server.send(SHORT))
    assert [answer_on(each).status_code for each in accepted] == [200] * 3
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["upload", "queue", "prefill", "decode"])
def test_a_hang_up_stops_the_work_and_frees_its_memory(server, phase, stream):
    async_engine, queue = server.service.async_engine, server.service.queue
    before, computed = async_engine.engine.stats(), server.metric("vllm:iteration_tokens_total_sum")
    body = ENDLESS | {"stream": stream, "cache_salt": f"{phase}{stream}"}
    with server.stepping() as gate:
        sockets = []
        if phase == "queue":
            sockets.append(server.send(ENDLESS | {"n": 8}))
            gate.reached.wait()
        if phase == "prefill":
            body["prompt"] = [7] * 500
        sockets.append(server.send(body, length=10_000 if phase == "upload" else None))
        wait_until(lambda: queue.num_requests == len(sockets))
        if phase != "upload":
            gate.reached.wait()
        if phase == "decode":
            gate.release(3)
            wait_until(lambda: async_engine.stats.generation_tokens >= before.generation_tokens + 3)
        for each in sockets:
            each.close()
        wait_until(lambda: queue.num_requests == 0)
    server.wait_until_idle()
    after = async_engine.engine.stats()
    assert after.generation_tokens - before.generation_tokens <= (16 if phase == "queue" else 5)
    assert server.metric("vllm:iteration_tokens_total_sum") - computed <= 128


@contextlib.contextmanager
def small_send_buffers(server):
    """So that the kernel does not hide megabytes of a stream from the server."""
    option = (socket.SOL_SOCKET, socket.SO_SNDBUF)
    before = server.listener.getsockopt(*option)
    server.listener.setsockopt(*option, 4096)
    yield
    server.listener.setsockopt(*option, before)


def test_a_slow_reader_is_cut_off_and_told_why(server):
    async_engine, queue = server.service.async_engine, server.service.queue
    with small_send_buffers(server):
        reader = server.send(WORDY, buffer_bytes=4096)
        wait_until(async_engine.engine.has_work)
    wait_until(lambda: not async_engine.engine.has_work())
    assert queue.used_bytes < 3 << 20
    assert server.complete().choices
    *tokens, last = events_of(answer_on(reader).text)
    assert 0 < len(tokens) < 64 * 500 // 4
    assert "too slowly" in last["error"]["message"]
    server.wait_until_idle()


def test_clients_that_stall_lose_their_place(server, monkeypatch):
    for module in (intake, connections):
        monkeypatch.setattr(module, "STALL_SECONDS", 0.5)
    with small_send_buffers(server), server.send(WORDY, buffer_bytes=4096):
        wait_until(lambda: server.service.queue.num_requests)
        server.wait_until_idle()
    assert_error(answer_on(server.send(b"{", length=100)), 408)
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as silent:
        assert silent.recv(1) == b""


def test_a_reader_that_stalls_gives_way_to_a_request_that_needs_its_bytes(server, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0)
    queue = server.service.queue
    with small_send_buffers(server), server.send(WORDY, buffer_bytes=4096):
        wait_until(lambda: queue.used_bytes > 1 << 20)
        assert answer_on(server.send(SHORT | {"user": "x" * 2_090_000})).status_code == 200
        server.wait_until_idle()


def test_a_result_too_large_for_the_queue_fails_alone(tiny):
    with closing(ThreadServer(tiny("llama"), max_queued_bytes="1MiB")) as small:
        response = small.http.post("/v1/completions", json=WORDY | {"stream": False})
        assert_error(response, 413, saying="logprobs")
        small.wait_until_idle()
        assert small.complete().choices


def test_tokenizing_does_not_stall_other_requests(server, monkeypatch):
    tokenizer, entered, release = server.service.tokenizer, threading.Event(), threading.Event()
    encode = tokenizer.encode

    def slow_encode(text, *args, **kwargs):
        if text == "slow":
            entered.set()
            release.wait(120)
        return encode(text, *args, **kwargs)

    monkeypatch.setattr(tokenizer, "encode", slow_encode)
    waiting = server.send(SHORT | {"prompt": "slow"})
    entered.wait(120)
    assert server.complete().choices
    assert server.service.queue.num_requests >= 1
    release.set()
    assert answer_on(waiting).status_code == 200


def test_a_dead_engine_fails_its_requests_and_the_health_check(tiny, monkeypatch):
    with closing(ThreadServer(tiny("llama"))) as doomed:
        with doomed.stepping() as gate:
            streaming = doomed.send(ENDLESS | {"stream": True})
            gate.reached.wait()
            waiting = doomed.send(ENDLESS)
            monkeypatch.setattr(doomed.service.engine, "step", lambda: 1 / 0)
        assert events_of(answer_on(streaming).text)[-1]["error"]["code"] == 503
        assert_error(answer_on(waiting), 503)
        assert_error(doomed.http.get("/health"), 503)
        assert_error(doomed.http.post("/v1/completions", json=SHORT), 503, saying="restart")
        assert wait_until(lambda: doomed._server.engine_failed)
