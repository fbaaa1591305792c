"""Mixed, hostile and abandoned requests against a server with a tight budget, for a long time.

    python -m benches.soak MODEL --minutes 20 -- --memory-budget 160MiB --max-model-len 512
    python -m benches.soak MODEL --once -- --quantization int4 --memory-budget 260MiB

`--once` sends each costly request alone, or those whose names match a pattern, and reports what it
cost. The flags after `--` are the server's. The exit status is 1 after a 500, a traceback, a peak
over the budget, growth, or with `--once` a stream that has paused for 2 s.
"""

import argparse
import contextlib
import json
import random
import re
import resource
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any

from benches.fields import field_requests
from benches.hostile import (
    CHAT,
    COMPLETIONS,
    MIB,
    ORDINARY,
    PAUSE_SECONDS,
    STALLED,
    Bystander,
    Server,
    costly_requests,
    get_bytes,
)

ROUNDS = 10
GROWTH_BYTES = 6 * MIB
CONNECTIONS, DESCRIPTORS = 1500, 1024
_AHEAD = get_bytes("/openapi.json") * 4


class Trial:
    def __init__(self, server: Server, vocab_size: int) -> None:
        self.server = server
        self.plan = json.loads(server.get("/memory")[1])["plan"]
        self.body_bytes = self.plan["max_queued_bytes"] // 4
        rng = random.Random(0)
        self.costly = list(costly_requests(rng, vocab_size, self.body_bytes))
        self.fields = list(field_requests(json.loads(server.get("/openapi.json")[1]), rng))

    def bystanders(self, rest: float) -> list[Bystander]:
        """One with a plain stream, and one with a constrained stream."""
        kinds: list[dict[str, Any]] = [{}, {"guided_regex": "a{999}"}]
        return [Bystander(self.server, 30, rest, **each) for each in kinds]

    def once(self, only: str) -> bool:
        print("| Request | Status | Seconds | Peak MiB | Longest pause: plain, constrained |")
        print("|---|---|---|---|---|")
        holds, server = True, self.server
        for name, send in (each for each in self._rows() if re.search(only, each[0])):
            others, started = self.bystanders(rest=0), time.monotonic()
            time.sleep(0.5)
            status = send()
            seconds = time.monotonic() - started - 0.5
            holds &= self._answers() == 200
            for each in others:
                each.close()
            peak, pauses = server.peak.take(), [each.longest_pause for each in others]
            shown = ", ".join(f"{each:.2f}" for each in pauses)
            print(f"| {name} | {status} | {seconds:.1f} | {peak / MIB:.0f} | {shown} |", flush=True)
            holds &= peak <= self.plan["limit_bytes"] and max(pauses) < PAUSE_SECONDS
        return holds

    def _rows(self) -> Iterator[tuple[str, Callable[[], object]]]:
        for name, path, body in self.costly:
            yield name, partial(self._status, path, body)
        yield "large bodies whose clients hang up", self._hang_up
        for name, data in STALLED.items():
            yield f"{CONNECTIONS:,} connections: {name}", partial(self._crowd, data)
        yield "a stored response that nobody reads", lambda: self._unread(self._stored())
        yield "requests sent ahead and never read", partial(self._unread, _AHEAD)
        yield "every field", self._every_field

    def _status(self, path: str, body: Any) -> int:
        return self.server.post(path, body)[0]

    def _answers(self) -> int:
        """The worse status of /health and of an ordinary request."""
        return max(self.server.get("/health")[0], self._status(COMPLETIONS, ORDINARY))

    def _hang_up(self) -> str:
        body = {"messages": [{"role": "user", "content": "a " * (self.body_bytes // 2 - 100)}]}
        for number in range(200):
            self.server.send(CHAT, body, missing_bytes=number % 2).close()
        while self.server.usage()["queue_bytes"] > self.body_bytes // 2:
            time.sleep(0.05)
        return "abandoned"

    def _crowd(self, data: bytes) -> int:
        with contextlib.ExitStack() as stack:
            for _ in range(CONNECTIONS):
                stack.enter_context(self.server.open(data))
            return self._answers()

    def _stored(self) -> bytes:
        return get_bytes(self.server.stored_path(self.body_bytes // 2))

    def _unread(self, data: bytes) -> int:
        with self.server.unread(data, CONNECTIONS // 3):
            return self._answers()

    def _every_field(self) -> object:
        post, size = self.server.post_largest, self.body_bytes
        return dict(Counter(post(path, make, size)[0] for path, _, make in self.fields))

    def soak(self, minutes: float, num_clients: int, rest: float, cores: float | None) -> bool:
        outcomes: Counter[Any] = Counter()
        done, others = threading.Event(), self.bystanders(8 * rest)
        started = time.monotonic()

        def client(rng: random.Random) -> None:
            while not done.wait(rng.expovariate(1 / rest)):
                used = self.server.cpu_seconds() + time.process_time()
                if cores is None or used < cores * (time.monotonic() - started):
                    outcomes[self._one_request(rng)] += 1

        threads = [
            threading.Thread(target=client, args=(random.Random(i),)) for i in range(num_clients)
        ]
        for thread in threads:
            thread.start()
        peaks, lows = [], []
        for _ in range(ROUNDS):
            ends, readings = time.monotonic() + 60 * minutes / ROUNDS, []
            while time.monotonic() < ends:
                outcomes[f"health {self.server.get('/health')[0]}"] += 1
                readings.append(self.server.usage()["rss_bytes"])
                time.sleep(1)
            peaks.append(self.server.peak.take())
            lows.append(min(readings))
            print(f"peak {peaks[-1] // MIB} MiB, server's least {lows[-1] // MIB} MiB", flush=True)
        done.set()
        for each in threads:
            each.join()
        for other in others:
            other.close()
        time.sleep(2)
        usage = self.server.usage()
        held = {name: usage[name] for name in ("queued_requests", "queue_bytes", "used_kv_blocks")}
        print(dict(outcomes), held)
        print(f"Longest pauses: {', '.join(f'{each.longest_pause:.2f} s' for each in others)}")
        expected = {200, 400, 404, 408, 413, 429, "abandoned", "health 200"}
        return (
            outcomes.keys() <= expected
            and not any(held.values())
            and max(peaks) <= self.plan["limit_bytes"]
            and min(lows[-2:]) <= max(lows[2:4]) + GROWTH_BYTES
        )

    def _one_request(self, rng: random.Random) -> Any:
        kinds: list[Callable[[random.Random], tuple[str, Any]]] = [
            self._ordinary,
            self._field,
            lambda rng: rng.choice(self.costly)[1:],
            lambda rng: (CHAT, rng.choice([b"{", b"[" * 5000, b"\xff\xfe", b"null"])),
        ]
        path, body = rng.choices(kinds, (60, 30, 2, 8))[0](rng)
        try:
            if rng.random() > 0.25:
                return self.server.post(path, body)[0]
            with contextlib.ExitStack() as stack:
                for _ in range(rng.choice((0, 0, 50))):
                    stack.enter_context(self.server.send(path, b"{", missing_bytes=1000))
                stack.enter_context(self.server.send(path, body, missing_bytes=rng.randrange(2)))
                time.sleep(rng.random() / 2)
            return "abandoned"
        except (OSError, HTTPException) as error:
            return type(error).__name__

    def _ordinary(self, rng: random.Random) -> tuple[str, Any]:
        text = " ".join(str(rng.random()) for _ in range(rng.randrange(1, 8)))
        schema = {"properties": {text[:9]: {"type": "boolean"}}, "required": [text[:9]]}
        body = {"max_tokens": rng.randrange(1, 40), "stream": rng.random() < 0.5}
        body |= rng.choice([{}, {"n": 3}, {"logprobs": True}, {"guided_json": schema}])
        if rng.random() < 0.5:
            return COMPLETIONS, ORDINARY | body | {"prompt": text}
        return CHAT, body | {"messages": [{"role": "user", "content": text}]}

    def _field(self, rng: random.Random) -> tuple[str, Any]:
        path, _, make = rng.choice(self.fields)
        return path, make(self.body_bytes // rng.choice((1, 3, 10, 100)))


def main() -> int:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--once", nargs="?", const="", metavar="PATTERN")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rest", type=float, default=2, help="Seconds between a client's requests")
    parser.add_argument("--cores", type=float, help="Clients wait while more are used on average")
    options = parser.parse_args(sys.argv[1:split])
    from snugllm import plan

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    vocab_size = plan(options.model, device="cpu").model().vocab_size
    with tempfile.TemporaryDirectory() as folder:
        log_path, flags = Path(folder) / "log", sys.argv[split + 1 :]
        server = Server(options.model, log_path, *flags, descriptors=DESCRIPTORS)
        with contextlib.closing(server):
            trial = Trial(server, vocab_size)
            print(f"Budget: {trial.plan['limit_bytes'] // MIB} MiB", flush=True)
            if options.once is not None:
                holds = trial.once(options.once)
            else:
                holds = trial.soak(options.minutes, options.clients, options.rest, options.cores)
            log = server.log.read_text("utf-8")
    if "Traceback" in log:
        print(log[log.index("Traceback") - 200 :][:5000])
        holds = False
    print("It holds." if holds else "It does not hold.")
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
