"""Real servers on loopback: on a thread of this process, or in a process of their own."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from http.client import HTTPResponse

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from snugllm import AsyncLLM
from snugllm.server.http.launch import HttpServer
from snugllm.server.service import Service
from snugllm.server.settings import ApiSettings, HttpSettings

MODEL = "tiny"
HELLO = [{"role": "user", "content": "Hello"}]
PATIENCE = 120


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def events_of(text):
    *events, done = [line.removeprefix("data: ") for line in text.split("\n\n") if line]
    assert done == "[DONE]"
    return [json.loads(each) for each in events]


def assert_error(response, status, param=None, saying=""):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["code"] == status
    assert saying in error["message"]
    assert param is None or error["param"] == param


class Client:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        # Loading the certificates takes longer than most tests, and there is no TLS here.
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="secret",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
        )

    def close(self):
        self.http.close()
        self.openai.close()

    def anthropic(self):
        import anthropic

        http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key="secret", max_retries=0, http_client=http
        )

    def chat(self, messages=HELLO, extra=None, **fields):
        fields = {"model": MODEL, "max_tokens": 8, "temperature": 0} | fields
        return self.openai.chat.completions.create(messages=messages, extra_body=extra, **fields)

    def complete(self, prompt="Once upon a time", extra=None, **fields):
        fields = {"model": MODEL, "max_tokens": 8, "temperature": 0} | fields
        with warnings.catch_warnings():  # OpenAI has deprecated the route. vLLM's users have not.
            warnings.simplefilter("ignore", DeprecationWarning)
            return self.openai.completions.create(prompt=prompt, extra_body=extra, **fields)

    def usage(self):
        return self.http.get("/memory").json()["usage"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return value

    def send(self, body, path="/v1/completions", length=None, buffer_bytes=None):
        """An open socket with a request written to it, whose answer has not been read."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection = socket.socket()
        connection.settimeout(PATIENCE)
        if buffer_bytes:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_bytes)
        connection.connect(("127.0.0.1", self.port))
        size = length or len(data)
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {size}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection


def answer_on(connection):
    """The response to `Client.send`. Closes the socket."""
    with connection, HTTPResponse(connection) as raw:
        raw.begin()
        return httpx.Response(raw.status, headers=raw.getheaders(), content=raw.read())


class ThreadServer(Client):
    def __init__(self, model, api=None, http=None, **engine_args):
        defaults = {"max_model_len": 512, "max_num_seqs": 8, "num_threads": 1, "device": "cpu"}
        self.llm = AsyncLLM(model, **defaults | engine_args)
        self.service = Service(self.llm, ApiSettings(served_model_name=(MODEL,), **api or {}))
        self._server = HttpServer(
            self.service, HttpSettings(**{"shutdown_timeout": 0} | (http or {}))
        )
        self.listener = socket.create_server(("127.0.0.1", 0))
        self._thread = threading.Thread(target=self._server.run, args=([self.listener],))
        self._thread.start()
        wait_until(lambda: self._server.started)
        super().__init__(self.listener.getsockname()[1])

    def close(self):
        super().close()
        self.interrupt()
        self._thread.join()
        self.llm.shutdown()

    def interrupt(self):
        with contextlib.suppress(RuntimeError):  # It has stopped already.
            self._server.handle_exit(signal.SIGTERM, None)

    @contextlib.contextmanager
    def stepping(self):
        """Within this, the engine stops after each step, until the semaphore lets it go on."""
        async_engine, gate, reached = (
            self.service.async_engine,
            threading.Semaphore(0),
            threading.Event(),
        )
        before = async_engine.on_step

        def pause(_):
            reached.set()
            gate.acquire()

        gate.reached, async_engine.on_step = reached, pause
        try:
            yield gate
        finally:
            async_engine.on_step = before
            gate.release()

    def wait_until_idle(self):
        async_engine, queue = self.service.async_engine, self.service.queue
        wait_until(lambda: queue.num_requests == 0 and not async_engine.engine.has_work())
        assert queue.used_bytes == 0
        assert self.usage()["used_kv_blocks"] == 0


def command(*words, device="cpu"):
    flags = [f"--device={device}", "--num-threads=1"]
    return [sys.executable, "-m", "snugllm", *map(str, words), *flags]


class ProcessServer(Client):
    def __init__(self, model, log_path, *flags, env=None, device="cpu"):
        self._log_path = log_path
        flags = ("--port=0", "--served-model-name", MODEL, *flags)
        words = command("serve", model, *flags, device=device)
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(words, stdout=log, stderr=log, env=env)
        try:
            super().__init__(int(wait_until(self._port)[1]))
        except BaseException:
            self.process.kill()
            raise

    @property
    def log(self):
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    def close(self):
        super().close()
        self.process.kill()
        self.process.wait()

    def _port(self):
        assert self.process.poll() is None, self.log
        return re.search(r"Serving .* on https?://127.0.0.1:(\d+)\n", self.log)
