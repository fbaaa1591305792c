"""Downloads, against a hub of our own on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download, hf_hub_download

from snugllm import LLM, SamplingParams, plan
from snugllm.errors import ModelError

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
GREEDY = SamplingParams(temperature=0, max_tokens=4)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        if self.server.fault == "silent":
            self.server.done.wait(30)
            return
        if self.server.fault == "slow" and self.path.endswith("config.json"):
            self.server.fault = None
            self.server.done.wait(3)
        status, headers, body = self.answer(self.path.split("?")[0].split("/")[1:])
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def answer(self, parts):
        if self.server.fault == "overloaded":
            return 503, {}, b""
        if parts[:3] == ["api", "models", "org"] and parts[3] != "absent":
            siblings = [{"rfilename": each.name} for each in self.server.folder.iterdir()]
            return 200, {}, json.dumps({"id": "org/tiny", "siblings": siblings}).encode()
        if parts[0] != "org" or parts[1] == "absent":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if parts[1] == "gated" and self.headers["Authorization"] != "Bearer hf_right":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if parts[1] == "broken":
            return 418, {}, b""
        commit = COMMITS.get(parts[3], parts[3])
        if commit not in COMMITS.values():
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        path = self.server.folder / parts[4]
        if not path.exists() and parts[1] == "mirrored":
            return 404, {}, b""
        if not path.exists():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        body = path.read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder = shutil.copytree(tiny("llama"), tmp_path / "repository")
    server.requests, server.fault, server.done = [], None, threading.Event()
    for unwanted in ("pytorch_model.bin", "model.onnx", "README.md"):
        (server.folder / unwanted).write_text("unwanted")
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    # Releases before 1.0 keep a copy.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    resolve = socket.getaddrinfo

    def only_the_mock(host, port, *rest, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"The client tried to reach {host}:{port}.")
        return resolve(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.done.set()
    server.shutdown()
    server.server_close()


def downloaded(hub):
    return {
        p.rsplit("/", 1)[1] for method, p in hub.requests if method == "GET" and "/api" not in p
    }


def tokens(model, **arguments):
    with LLM(model, device="cpu", **arguments) as llm:
        return llm.generate("Hello", GREEDY)[0].outputs[0].token_ids


def test_downloads_only_what_is_needed_and_then_starts_without_the_hub(hub, tiny):
    assert tokens("org/tiny") == tokens(tiny("llama"))
    assert downloaded(hub) == {each.name for each in tiny("llama").iterdir()}
    hub.requests.clear()
    script = (
        "import sys, snugllm; snugllm.LLM('org/tiny', device='cpu').generate('Hi');"
        "assert not {'huggingface_hub', 'torch', 'PIL', 'jinja2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert hub.requests == []


def test_a_mirror_s_bare_404_means_that_a_file_is_absent(hub, tiny):
    assert tokens("org/mirrored") == tokens(tiny("llama"))
    hub.requests.clear()
    tokens("org/mirrored")
    assert hub.requests == []


def fill_cache(*names):
    for name in ("config.json", "model.safetensors", "tokenizer.json", *names):
        hf_hub_download("org/tiny", name, cache_dir=os.environ["HF_HUB_CACHE"])


def test_small_files_that_another_tool_left_out_are_fetched(hub, tiny):
    first = tokens(tiny("llama"))[0]
    (hub.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, first]}))
    (hub.folder / "chat_template.jinja").write_text("the newer template")
    fill_cache("tokenizer_config.json")
    assert list(tokens("org/tiny")) == [first]
    with LLM("org/tiny", device="cpu") as llm:
        assert llm.get_tokenizer().chat_template == "the newer template"


@pytest.mark.parametrize("fault", ["silent", "overloaded", "closed"])
def test_a_hub_that_is_down_is_asked_once_and_the_cache_is_used(hub, tiny, fault, monkeypatch):
    monkeypatch.setenv("SNUGLLM_HUB_TIMEOUT", "1")
    fill_cache()
    hub.requests.clear()
    hub.fault = fault
    if fault == "closed":
        hub.shutdown()
        hub.socket.close()
        # The port stays ours, and refuses connections.
        hub.socket = socket.socket()
        hub.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        hub.socket.bind(hub.server_address)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("The client retried."))
    assert tokens("org/tiny") == tokens(tiny("llama"))
    with pytest.raises(ModelError, match=r"Cannot download config.json of org/other.*network"):
        tokens("org/other")
    assert len(hub.requests) <= {"silent": 4, "overloaded": 2, "closed": 0}[fault]


def test_a_mirror_that_is_slow_over_a_file_is_not_down(hub, monkeypatch):
    monkeypatch.setenv("SNUGLLM_HUB_TIMEOUT", "2")
    hub.fault = "slow"
    assert tokens("org/tiny")


def test_plans_dummies_and_misfits_download_no_weights(hub):
    assert plan("org/tiny", device="cpu").fits
    tokens("org/tiny", load_format="dummy")
    with pytest.raises(ValueError, match="does not fit"):
        tokens("org/tiny", memory_budget="10MiB")
    assert "model.safetensors" not in downloaded(hub)


def test_a_cache_with_weights_but_no_tokenizer_is_completed(hub):
    LLM("org/tiny", device="cpu", skip_tokenizer_init=True).close()
    assert "tokenizer.json" not in downloaded(hub)
    with LLM("org/tiny", device="cpu") as llm:
        assert llm.get_tokenizer().chat_template


def test_revision_and_download_dir(hub, tmp_path):
    tokens("org/tiny", revision="v2", download_dir=tmp_path / "here")
    assert (tmp_path / "here/models--org--tiny/snapshots" / COMMITS["v2"] / "config.json").exists()
    assert not (tmp_path / "cache").exists()


def test_a_gated_model_needs_its_token(hub):
    with pytest.raises(ModelError, match=r"org/gated is gated.*hf_token"):
        tokens("org/gated")
    assert tokens("org/gated", hf_token="hf_right")


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("org/absent", {}, "org/absent is neither a local folder nor a repository"),
        ("org/tiny", {"revision": "v9"}, "no revision 'v9'"),
        ("org/broken", {}, r"Cannot download config.json of org/broken.*418"),
    ],
)
def test_hub_errors_name_the_cause(hub, model, arguments, message):
    with pytest.raises(ModelError, match=message):
        tokens(model, **arguments)


def test_offline_uses_the_cache_or_says_why_it_cannot(hub, monkeypatch):
    expected = tokens("org/tiny")
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert tokens("org/tiny") == expected
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        tokens("org/other")
    assert hub.requests == []


def test_xet_is_tried_only_for_a_file_that_plain_http_refuses(hub, monkeypatch):
    real, calls = file_download.http_get, []

    def http_get(url, *args, expected_size, **options):
        calls.append((url.rpartition("/")[2], constants.HF_HUB_DISABLE_XET))
        is_huge = calls[-1] == ("model.safetensors", True)
        size = constants.MAX_HTTP_DOWNLOAD_SIZE + 1 if is_huge else expected_size
        return real(url, *args, expected_size=size, **options)

    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(file_download, "http_get", http_get)
    LLM("org/tiny", device="cpu").close()
    assert [name for name, is_plain in calls if not is_plain] == ["model.safetensors"]
