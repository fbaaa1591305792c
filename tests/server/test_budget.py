"""Whatever is sent, a server with the least budget keeps to it, and serves the next request."""

import contextlib
import itertools
import json
import os
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import snugllm
from benches.fields import PLAIN, field_requests
from benches.hostile import (
    COMPLETIONS,
    ORDINARY,
    SERVED,
    STALLED,
    Server,
    costly_requests,
    get_bytes,
    post_bytes,
    read_answer,
)
from tests.pooling.conftest import write_model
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


@contextlib.contextmanager
def tight_server(model, folder, **args):
    """It has room for structured outputs, and for nothing more."""
    args = ARGS | args
    roomy = snugllm.plan(model, serving=True, device="cpu", **args)
    least = snugllm.plan(model, serving=True, device="cpu", memory_budget=roomy.peak_bytes, **args)
    plain_budget = least.peak_bytes - least.loading_bytes
    budget = max(least.peak_bytes, plain_budget + least.structured_outputs_bytes)
    flags = [f"--{name}={value}" for name, value in (args | {"memory_budget": budget}).items()]
    server = Server(model, folder / "log", *flags, descriptors=DESCRIPTORS)
    with contextlib.closing(server):
        server.budget, server.plain_budget = budget, plain_budget
        yield server


@pytest.fixture(scope="module")
def tight(tiny, tmp_path_factory):
    model = tiny("llama", vocab_size=VOCAB_SIZE)
    with tight_server(model, tmp_path_factory.mktemp("tight")) as server:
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


@pytest.mark.parametrize("data", STALLED.values(), ids=STALLED)
def test_more_connections_than_descriptors_turn_nobody_away(tight, data):
    with contextlib.ExitStack() as stack:
        for _ in range(2 * DESCRIPTORS):
            stack.enter_context(tight.open(data))
        assert_sound(tight)
    wait_until_empty(tight)


def test_answers_that_nobody_reads_hold_little(tight):
    for data in (get_bytes(tight.stored_path(BODY_BYTES // 2)), get_bytes("/openapi.json") * 4):
        with tight.unread(data, DESCRIPTORS // 2):
            assert_sound(tight)
        wait_until_empty(tight)


def test_requests_that_are_sent_ahead_wait_unread_and_are_all_answered(tight):
    data = post_bytes("/detokenize", {"tokens": [5]})
    count = 400
    # Were all this read, it would pass the budget.
    connection, rest = tight.open(), data * count + post_bytes("/ping", b" " * (1 << 20)) * 40
    with connection, connection.makefile("rb") as answers, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(connection.sendall, rest)
        statuses = (line for line in answers if b"HTTP/1.1 " in line)
        assert all(b"200 OK" in next(statuses) for _ in range(count + 40))
        sending.result()
    assert_sound(tight)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (b"POST /ping HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n", b"?\r\n"),
        (b"GET /memory HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n", b"?"),
        (post_bytes(COMPLETIONS, ORDINARY | {"stream": True}).replace(b"1.1", b"1.0"), b"?"),
    ],
    ids=["a bad chunk", "after the last request", "during a stream"],
)
def test_bytes_that_are_no_http_leave_no_traceback(tight, first, then):
    with tight.open(first + then) as together, tight.open(first) as apart:
        assert together.recv(9) == apart.recv(9) == b"HTTP/1.1 "
        with contextlib.suppress(ConnectionError):
            apart.sendall(then)
    assert_sound(tight)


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


@pytest.mark.parametrize("name", CASES)
def test_a_costly_request_is_answered_or_refused(tight, name):
    status, text = tight.post(*CASES[name])
    assert status in ((200,) if name in SERVED else (200, 400)), text
    assert_sound(tight)
    choice = ORDINARY | {"guided_choice": ["yes"]}
    assert json.loads(tight.post(COMPLETIONS, choice)[1])["choices"][0]["text"] == "yes"


def plain_statuses(server):
    document = json.loads(server.get("/openapi.json")[1])
    requests = list(field_requests(document, random.Random(os.environ.get("FIELD_SEED", "0"))))
    plain = {path: server.post(path, make(0)) for path, place, make in requests if place == PLAIN}
    return requests, plain


def test_every_field_of_every_route_at_the_body_limit(tight, tiny, tmp_path):
    """A route is tried on the first kind of model that serves it. FIELD_SEED draws other values."""
    seen, unserved = set(), {}
    poolers = (("BertModel", {}), ("BertForSequenceClassification", {"num_labels": 1}))
    others = [write_model(tmp_path / name, name, **config) for name, config in poolers]
    servers = (
        tight_server(each, tmp_path, max_model_len=400) for each in (*others, tiny("whisper"))
    )
    for opened in itertools.chain([contextlib.nullcontext(tight)], servers):
        with opened as server:
            requests, plain = plain_statuses(server)
            served = {path for path in plain if plain[path][0] == 200} - {path for path, _ in seen}
            unserved |= plain
            statuses = Counter()
            for path, place, make in (each for each in requests if each[0] in served):
                status, text = server.post_largest(path, make, BODY_BYTES)
                assert status < 500 and status != 429, (path, place, text[:500])
                assert_within_budget(server, (path, place))
                statuses[status] += 1
                seen.add((path, place))
            assert min(statuses[200], statuses[400]) > 2 * len(served) > 0
            wait_until_empty(server)
            assert server.get("/health")[0] == 200
            assert all(plain_statuses(server)[1][path][0] == 200 for path in list(served)[:1])
            assert "Traceback" not in server.log.read_text("utf-8")
    assert {(COMPLETIONS, ".logit_bias.many"), ("/detokenize", ".tokens.many")} <= seen
    for path in unserved.keys() - {path for path, _ in seen}:
        assert b"This route is off" in unserved[path][1], (path, unserved[path])
