"""A server in a process of its own, what is watched beside it, and the requests that try it.

`benches/soak.py` and the tests share these. Everything goes to 127.0.0.1. Linux only.
"""

import base64
import contextlib
import json
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

Body = dict[str, Any]
MIB = 1 << 20
PAUSE_SECONDS = 2
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ORDINARY: Body = {"prompt": "Once upon a time", "max_tokens": 4}
_PROMISE = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 1000000\r\n\r\n"


class Form(Body):
    """A body that goes as multipart/form-data. A value in bytes is a file."""

    BOUNDARY = b"snugllm-part"

    def encode(self) -> bytes:
        parts = []
        for name, value in self.items():
            is_file = isinstance(value, bytes)
            head = f'content-disposition: form-data; name="{name}"' + '; filename="a"' * is_file
            data = value if is_file else str(value).encode()
            parts.append(b"--%b\r\n%b\r\n\r\n%b\r\n" % (self.BOUNDARY, head.encode(), data))
        return b"".join(parts) + b"--%b--\r\n" % self.BOUNDARY


def post_bytes(path: str, body: Body | bytes, missing_bytes: int = 0) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\n"
    if isinstance(body, Form):
        head += f"content-type: multipart/form-data; boundary={Form.BOUNDARY.decode()}\r\n"
        body = body.encode()
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"{head}content-length: {len(data) + missing_bytes}\r\n\r\n".encode() + data


def get_bytes(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode()


def status_bytes(field: str, pid: int) -> int:
    try:
        found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return int(found[1]) << 10 if found else 0


class TreePeak:
    """The largest sum so far of a process's RSS and its workers', with shared pages counted twice.

    Samples would miss a brief peak, so each process's own high-water mark is read, and reset.
    """

    def __init__(self, pid: int) -> None:
        self._pid, self._peak, self._lock = pid, 0, threading.Lock()
        self.own_bytes = 0
        """The first process's own peak, ever."""
        self._done = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def take(self) -> int:
        """The peak since the last call."""
        self._sample()
        with self._lock:
            peak, self._peak = self._peak, 0
        return peak

    def close(self) -> None:
        self._done.set()

    def _watch(self) -> None:
        while not self._done.wait(0.05):
            self._sample()

    def _sample(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            lists = Path(f"/proc/{self._pid}/task").glob("*/children")
            children = [int(each) for path in lists for each in path.read_text().split()]
            # Until it has replaced its image, a child shows its parent's pages.
            workers = [
                each
                for each in children
                if b"snugllm-worker" in Path(f"/proc/{each}/cmdline").read_bytes()
            ]
            marks = [status_bytes("VmHWM", each) for each in (self._pid, *workers)]
            self._peak, self.own_bytes = max(self._peak, sum(marks)), max(self.own_bytes, marks[0])
            for each in (self._pid, *workers):
                Path(f"/proc/{each}/clear_refs").write_text("5")


class Server:
    def __init__(self, model: object, log: Path, *flags: object, descriptors: int = 1024):
        limited = ("sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh")
        command = [*limited, sys.executable, "-m", "snugllm", "serve", model, "--port=0", *flags]
        command += ["--device=cpu", "--disable-uvicorn-access-log"]
        with log.open("wb") as file:
            self.process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file)
        self.log, self.peak = log, TreePeak(self.process.pid)
        while not (found := re.search(r"on http://127.0.0.1:(\d+)\n", log.read_text("utf-8"))):
            if self.process.poll() is not None:
                raise RuntimeError(log.read_text("utf-8"))
            time.sleep(0.05)
        self.port = int(found[1])

    def close(self) -> None:
        self.peak.close()
        self.process.kill()
        self.process.wait()

    def cpu_seconds(self) -> float:
        """With those of the workers that have ended."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")

    def open(self, data: bytes = b"") -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=300)
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
        return connection

    def send(self, path: str, body: Body | bytes, missing_bytes: int = 0) -> socket.socket:
        return self.open(post_bytes(path, body, missing_bytes))

    def post(self, path: str, body: Body | bytes) -> tuple[int, bytes]:
        return read_answer(self.send(path, body))

    def get(self, path: str) -> tuple[int, bytes]:
        return read_answer(self.open(get_bytes(path)))

    def post_largest(
        self, path: str, make: Callable[[int], Body], body_bytes: int
    ) -> tuple[int, bytes]:
        """The worst of a kind is the largest that is let in."""
        for divisor in (1, 2, 4, 12):
            status, text = self.post(path, make(body_bytes // divisor))
            if status == 429:
                # A thread may still be at work on the request before, whose bytes count until then.
                time.sleep(1)
                status, text = self.post(path, make(body_bytes // divisor))
            if status != 413:
                break
        return status, text

    @contextlib.contextmanager
    def unread(self, data: bytes, count: int) -> Iterator[None]:
        """Clients that send as much of `data` as is taken, and read nothing."""
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                connection = stack.enter_context(socket.socket())
                # Small segments keep the kernel's buffers as small as a real network's would be.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
                connection.connect(("127.0.0.1", self.port))
                with contextlib.suppress(BlockingIOError, ConnectionError):
                    connection.send(data, socket.MSG_DONTWAIT)
            yield

    def stored_path(self, num_bytes: int) -> str:
        """That of a stored response of about this size."""
        body = {"input": "Hi", "max_output_tokens": 1, "metadata": {"a": "a" * num_bytes}}
        return f"/v1/responses/{json.loads(self.post('/v1/responses', body)[1])['id']}"

    def usage(self) -> dict[str, int]:
        return dict(json.loads(self.get("/memory")[1])["usage"])


def read_answer(connection: socket.socket) -> tuple[int, bytes]:
    with connection, HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


class Bystander:
    """Another client, which streams without end and notes its longest pause between two tokens."""

    def __init__(self, server: Server, max_tokens: int, rest: float = 0, **fields: Any) -> None:
        self.longest_pause = 0.0
        self._body = ORDINARY | {"max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        self._body |= fields
        self._port, self._rest, self._done = server.port, rest, threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._done.wait(self._rest):
            connection = HTTPConnection("127.0.0.1", self._port, timeout=300)
            with contextlib.closing(connection), contextlib.suppress(OSError, HTTPException):
                connection.request("POST", COMPLETIONS, json.dumps(self._body))
                response, last = connection.getresponse(), time.monotonic()
                for _ in response if response.status == 200 else ():
                    self.longest_pause = max(self.longest_pause, time.monotonic() - last)
                    last = time.monotonic()


def reference_chain(length: int) -> Body:
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "boolean"}}}


STALLED = {
    "idle": b"",
    "unfinished head": b"POST /v1/completions HTTP/1.1\r\nx: " + b"x" * 60_000,
    "many headers": b"GET /health HTTP/1.1\r\nhost: localhost\r\n" + b"a:b\r\n" * 500 + b"\r\n",
    "promised body": _PROMISE + b"{",
    "stalled body": _PROMISE + b" " * 60_000,
}
"""What a connection sends before it falls silent."""


def costly_constraints(rng: random.Random) -> dict[str, Body]:
    """Values of `structured_outputs`."""
    words = (base64.b32encode(rng.randbytes(5)).decode() for _ in range(10_000))
    doubling = {
        f"d{i}": {"allOf": [{"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}, {"minLength": i}]}] * 2}
        for i in range(40)
    }
    return {
        "a chain of references": {"json": reference_chain(2000)},
        "a schema that doubles": {"json": {"$ref": "#/$defs/d0", "$defs": doubling | {"d40": {}}}},
        "a long regex": {"regex": "|".join(rf"\w{each}" for each in words)},
        "a repeated repeat": {"regex": "(a{1000}){1000000}"},
        "a deep grammar": {"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000},
        "a pattern that backtracks": {
            "json": {"const": "a" * 40, "not": {"pattern": "(?=(a*)*b)"}}
        },
    }


SERVED = (
    "a regex that grows",
    "a bias on every token",
    "a long salt",
    "blanks",
    "blanks in a chat",
)
"""Those that must be answered. The others may be refused."""


def costly_requests(
    rng: random.Random, vocab_size: int, body_bytes: int
) -> Iterator[tuple[str, str, Body]]:
    """Each with its name and its route."""
    for name, constraint in costly_constraints(rng).items():
        yield name, COMPLETIONS, ORDINARY | {"structured_outputs": constraint, "max_tokens": 60}
    sampled = ORDINARY | {"temperature": 1}
    growing = {"guided_regex": r"(\w+\s?){50,200}", "n": 64, "max_tokens": 12}
    yield "a regex that grows", COMPLETIONS, sampled | growing
    bias = {"logit_bias": dict.fromkeys(range(vocab_size), 1), "n": 256, "max_tokens": 1}
    yield "a bias on every token", COMPLETIONS, sampled | bias
    salted = {"cache_salt": "s" * (body_bytes // 2), "prompt": ["Hi"] * 200, "max_tokens": 1}
    yield "a long salt", COMPLETIONS, salted
    blanks, keep = " " * (body_bytes - 1000), {"truncate_prompt_tokens": -1, "max_tokens": 1}
    yield "blanks", COMPLETIONS, {"prompt": blanks} | keep
    yield "blanks in a chat", CHAT, {"messages": [{"role": "user", "content": blanks}]} | keep
    stops = {"stop": ["a" + f"{i:b>1023}" for i in range(63)] + ["a" * 1023 + "b"], "n": 16}
    yield (
        "long stop strings",
        COMPLETIONS,
        sampled | stops | {"guided_regex": "a+", "max_tokens": 60},
    )
