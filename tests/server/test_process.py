"""`snugllm serve` as a process: its flags, its log and its signals."""

import json
import os
import signal
import socket
import ssl
from contextlib import closing
from http.client import HTTPSConnection

import psutil
import pytest
import trustme

from snugllm.cli import command_parser, main
from snugllm.errors import ConfigError
from snugllm.server.http import launch
from snugllm.server.settings import HttpSettings
from tests.server.servers import (
    HELLO,
    ProcessServer,
    ThreadServer,
    answer_on,
    assert_error,
    events_of,
    wait_until,
)

LONG = {"prompt": "Hi", "max_tokens": 300, "ignore_eos": True}


def test_safe_defaults_are_logged_and_sigterm_exits_cleanly(tiny, tmp_path):
    env = os.environ | {"VLLM_API_KEY": "secret"}
    with closing(ProcessServer(tiny("llama"), tmp_path / "log", env=env)) as server:
        (listener,) = psutil.Process(server.process.pid).net_connections("tcp")
        assert listener.laddr.ip == "127.0.0.1"
        assert "--host 0.0.0.0" in server.log and "--public-metrics" in server.log
        assert_error(server.http.get("/metrics"), 401)
        stream = server.complete(stream=True, max_tokens=1500, extra={"ignore_eos": True})
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert sum(1 for _ in stream) == 1499
        assert server.process.wait(120) == 0
        assert "secret" not in server.log and "Traceback" not in server.log


@pytest.mark.parametrize("flags", [[], ["--scheduling-policy=priority"]])
def test_a_client_goes_ahead_of_others_only_if_the_operator_says_so(tiny, monkeypatch, flags):
    given = []
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(launch, "serve", lambda args, api, http: given.append(api) or 0)
    assert main(["serve", str(tiny("llama")), *flags]) == 0
    api = {"trust_request_priority": given[0].trust_request_priority}
    with closing(ThreadServer(tiny("llama"), api=api)) as server:
        assert server.complete(extra={"priority": 1}).choices
        for path in ("/v1/chat/completions", "/v1/messages"):
            body = {"messages": HELLO, "max_tokens": 1, "priority": "-1", "stream": True}
            response = server.http.post(path, json=body)
            assert response.status_code == (200 if flags else 400)
            assert flags or "--scheduling-policy priority" in response.text


def test_https_drains_whole_answers_and_waits_for_no_idle_client(tiny, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    flags = (f"--ssl-certfile={tmp_path / 'pem'}", "--shutdown-timeout=5")
    with closing(ProcessServer(tiny("llama"), tmp_path / "log", *flags)) as server:
        with closing(HTTPSConnection("127.0.0.1", server.port, context=context)) as client:
            client.request("GET", "/health")
            assert client.getresponse().status == 200
            # Most of this one's answer is still in the server's buffers.
            slow, raw = HTTPSConnection("127.0.0.1"), socket.socket()
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
            raw.connect(("127.0.0.1", server.port))
            slow.sock = context.wrap_socket(raw, server_hostname="127.0.0.1")
            body = json.dumps({"prompt": [*range(5, 75)], "max_tokens": 1, "prompt_logprobs": 20})
            slow.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            wait_until(lambda: "POST /v1/completions" in server.log)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: "Stopping" in server.log)
            with closing(slow):
                assert json.load(slow.getresponse())["usage"]["prompt_tokens"] == 70
            assert server.process.wait(120) == 0
        assert "Traceback" not in server.log and "ERROR" not in server.log


@pytest.mark.parametrize("is_unix", [False, True])
def test_an_address_is_held_while_the_model_loads(tmp_path, monkeypatch, is_unix):
    monkeypatch.chdir(tmp_path)
    with launch._bound_socket(HttpSettings(port=0, uds="s" if is_unix else None)) as first:
        same = HttpSettings(uds="s") if is_unix else HttpSettings(port=first.getsockname()[1])
        with pytest.raises(ConfigError, match="Cannot listen"), launch._bound_socket(same):
            pass
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind("s")
    with launch._bound_socket(same):
        pass


@pytest.mark.parametrize(("value", "is_on"), [("1", True), ("0", False), ("false", False)])
def test_the_operational_routes_need_a_yes(tmp_path, monkeypatch, value, is_on):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", value)
    assert command_parser("serve").parse_args(["m"]).dev_mode == is_on
    (tmp_path / "off.yaml").write_text("dev-mode: false")
    assert not command_parser("serve").parse_args([f"--config={tmp_path / 'off.yaml'}"]).dev_mode


def test_public_metrics_opens_nothing_else(tiny):
    http = {"api_key": ("secret",), "public_metrics": True}
    with closing(ThreadServer(tiny("llama"), http=http)) as server:
        assert server.metric("vllm:num_requests_running") == 0
        assert_error(server.http.get("/memory"), 401)


@pytest.mark.parametrize("impatient", [False, True])
def test_a_drain_takes_no_new_work_and_ends_on_a_second_signal(tiny, impatient):
    with closing(ThreadServer(tiny("llama"), http={"shutdown_timeout": 120})) as server:
        with server.stepping() as gate:
            streaming = server.send(LONG | {"stream": True})
            gate.reached.wait()
            server.interrupt()
            wait_until(lambda: server.listener.fileno() == -1)
            if impatient:
                server.interrupt()
                wait_until(lambda: server.service.async_engine.failure)
        events = events_of(answer_on(streaming).text)
        assert events[-1]["error"]["code"] == 503 if impatient else len(events) == 300


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        (["--port={port}"], "Cannot listen on 127.0.0.1:"),
        (["--port=70000"], "65535"),
        (["--api-key", ""], "empty"),
        (["--ssl-certfile=missing.pem"], "certificate"),
        (["--fingerprint-value=mine"], "need each other"),
        (["--h11-max-incomplete-event-size=-1"], "above 0"),
        (["--tool-call-parser=nonesuch"], "hermes"),
    ],
)
def test_a_bad_option_is_refused_before_the_model_is_looked_for(capsys, monkeypatch, flags, saying):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [each.format(port=taken.getsockname()[1]) for each in flags]
        assert main(["serve", "./no-such-model", *flags]) == 2
    assert saying in capsys.readouterr().err


@pytest.mark.parametrize("name", ["SNUGLLM_API_KEY", "VLLM_API_KEY"])
def test_a_key_that_came_out_empty_does_not_open_the_server(capsys, monkeypatch, name):
    monkeypatch.setenv(name, "")
    assert main(["serve", "./no-such-model"]) == 2
    assert "API key is empty" in capsys.readouterr().err
