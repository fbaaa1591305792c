"""Whatever is sent, a server with the least budget keeps to it, and serves the next request."""

import contextlib
import json
import os
import random
import socket
from collections import Counter

import pytest

import snugllm
from benches.fields import field_requests
from benches.hostile import COMPLETIONS, ORDINARY, Server, costly_requests, read_answer
from tests.server.servers import wait_until

BODY_BYTES = 1 << 20
VOCAB_SIZE = 8192
ARGS = {
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_queued_bytes": 4 * BODY_BYTES,
    "num_threads": 1,
}
DESCRIPTORS = 256


@pytest.fixture(scope="module")
def tight(tiny, tmp_path_factory):
    """It has room for structured outputs, and for nothing more."""
    model = tiny("llama", vocab_size=VOCAB_SIZE)
    roomy = snugllm.plan(model, serving=True, device="cpu", **ARGS)
    least = snugllm.plan(model, serving=True, device="cpu", memory_budget=roomy.peak_bytes, **ARGS)
    budget = least.peak_bytes - least.loading_bytes + least.structured_outputs_bytes
    flags = [f"--{name}={value}" for name, value in (ARGS | {"memory_budget": budget}).items()]
    limited = ("sh", "-c", f'ulimit -n {DESCRIPTORS} && exec "$@"', "sh")
    log = tmp_path_factory.mktemp("tight") / "log"
    with contextlib.closing(Server(model, log, *flags, prefix=limited)) as server:
        server.budget, server.plain_budget = budget, least.peak_bytes - least.loading_bytes
        yield server


def assert_within_budget(server, what=None):
    assert server.peak.take() <= server.budget, what
    assert server.peak.own_bytes <= server.plain_budget, what


def assert_sound(server):
    assert server.get("/health")[0] == 200
    assert server.post(COMPLETIONS, ORDINARY)[0] == 200
    assert_within_budget(server)
    assert "Traceback" not in server.log.read_text("utf-8")


def wait_until_empty(server):
    wait_until(lambda: server.usage()["queued_requests"] == 0)


def test_large_bodies_whose_clients_hang_up_leave_nothing(tight):
    body = {"messages": [{"role": "user", "content": "a " * (BODY_BYTES // 2 - 100)}]}
    for number in range(60):
        tight.send("/v1/chat/completions", body, missing_bytes=number % 2).close()
    wait_until_empty(tight)
    assert_sound(tight)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"POST /v1/completions HTTP/1.1\r\nx: " + b"x" * 60_000,
        b"GET /health HTTP/1.1\r\nhost: localhost\r\n" + b"a:b\r\n" * 500 + b"\r\n",
        b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 1000000\r\n\r\n{",
        b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\ncontent-length: 1000000\r\n\r\n"
        + b" " * 60_000,
    ],
    ids=["idle", "unfinished head", "many headers", "promised body", "stalled body"],
)
def test_more_connections_than_descriptors_turn_nobody_away(tight, data):
    with contextlib.ExitStack() as stack:
        for _ in range(2 * DESCRIPTORS):
            stack.enter_context(tight.open(data))
        assert_sound(tight)
    wait_until_empty(tight)


def test_a_slow_upload_outlasts_those_that_stall(tight):
    body = json.dumps(ORDINARY).encode()
    honest = tight.send(COMPLETIONS, body[:1], missing_bytes=len(body) - 1)
    honest.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.ExitStack() as stack:
        for byte in body[1:]:
            assert tight.get("/health")[0] == 200
            honest.sendall(bytes([byte]))
            for _ in range(10):
                stack.enter_context(tight.send(COMPLETIONS, b"{", missing_bytes=1000))
        assert read_answer(honest)[0] == 200
    wait_until_empty(tight)


CASES = {name: case for name, *case in costly_requests(random.Random(0), VOCAB_SIZE, BODY_BYTES)}
SERVED = (
    "a regex that grows",
    "a bias on every token",
    "a long salt",
    "blanks",
    "blanks in a chat",
)


@pytest.mark.parametrize("name", CASES)
def test_a_costly_request_is_answered_or_refused(tight, name):
    status, text = tight.post(*CASES[name])
    assert status in ((200,) if name in SERVED else (200, 400)), text
    assert_sound(tight)
    choice = ORDINARY | {"guided_choice": ["yes"]}
    assert json.loads(tight.post(COMPLETIONS, choice)[1])["choices"][0]["text"] == "yes"


def test_every_field_of_every_route_at_the_body_limit(tight):
    """FIELD_SEED draws other values."""
    rng, statuses = random.Random(os.environ.get("FIELD_SEED", "0")), Counter()
    seen = set()
    for path, place, make in field_requests(json.loads(tight.get("/openapi.json")[1]), rng):
        # The worst is the largest that is let in.
        for size in (BODY_BYTES, BODY_BYTES // 3, BODY_BYTES // 10):
            status, text = tight.post(path, make(size))
            if status != 413:
                break
        assert status < 500 and status != 429, (path, place, text[:500])
        assert_within_budget(tight, (path, place))
        statuses[status] += 1
        seen.add((path, place))
    assert {(COMPLETIONS, ".logit_bias.many"), ("/detokenize", ".tokens.many")} <= seen
    assert min(statuses[200], statuses[400]) > 50
    wait_until_empty(tight)
    assert_sound(tight)
