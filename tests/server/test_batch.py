import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest

from benches.memory_workloads import status_bytes
from snugllm.batch.signals import CancelOnSignal
from snugllm.cli import main
from tests.server.servers import HELLO, command, wait_until

FLAGS = ("--max-model-len=512", "--max-num-seqs=16", "--served-model-name=tiny")


def line(custom_id, url="/v1/completions", **body):
    body = {"model": "tiny", "max_tokens": 4, "temperature": 0} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


class Batch:
    def __init__(self, folder, model):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.command = command("run-batch", "-i", self.input, "-o", self.output, "--model", model)
        self.command += FLAGS

    def write(self, lines):
        self.input.write_text("\n".join(lines), encoding="utf-8")

    def run(self, *flags):
        return main([*self.command[3:], *flags])

    def results(self):
        return [json.loads(each) for each in self.output.read_bytes().splitlines()]


@pytest.fixture
def batch(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return Batch(tmp_path, tiny("llama"))


def test_unseeded_answers_depend_on_their_id_and_not_on_their_place(batch):
    def texts(ids, *flags):
        batch.write([line(each, prompt="Hi", temperature=1, max_tokens=12) for each in ids])
        assert batch.run("--overwrite", *flags) == 0
        return {
            it["custom_id"]: it["response"]["body"]["choices"][0]["text"] for it in batch.results()
        }

    first = texts("abcd")
    assert len(set(first.values())) == 4 and texts("dcba") == first != texts("abcd", "--seed=1")
    batch.write([line("a", prompt=["Hi"] * 3, temperature=1, max_tokens=12)])
    assert batch.run("--overwrite") == 0
    assert len({each["text"] for each in batch.results()[0]["response"]["body"]["choices"]}) == 3


def test_a_file_on_stdin_is_not_overwritten_by_its_results(batch):
    batch.write([line("a", prompt="Hi")])
    words = [*batch.command, "-i", "-", "-o", batch.input, "--overwrite"]
    with batch.input.open() as stdin:
        done = subprocess.run(words, stdin=stdin, capture_output=True, text=True)
    assert "is the input file" in done.stderr and batch.input.read_text() == line("a", prompt="Hi")


def test_a_bad_line_costs_only_that_line(batch, server):
    chat = line("chat", "/v1/chat/completions", messages=HELLO)
    batch.write(
        [line("a", prompt="Hi"), line("long", prompt=[5] * 600), "{broken", "null", "", chat]
    )
    assert batch.run() == 0
    results = batch.results()
    errors = {each["error"]["line"]: each for each in results if each["error"]}
    assert {number: each["custom_id"] for number, each in errors.items()} == {
        2: "long",
        3: None,
        4: None,
    }
    assert {each["response"]["status_code"] for each in errors.values()} == {400}
    good = {e["custom_id"]: e["response"]["body"]["choices"][0] for e in results if not e["error"]}
    assert len(results) == 5
    assert good["a"]["text"] == server.complete("Hi", max_tokens=4).choices[0].text
    assert (
        good["chat"]["message"]["content"] == server.chat(max_tokens=4).choices[0].message.content
    )
    assert batch.run("--resume") == 0
    assert batch.results() == results


def test_each_kind_of_bad_request_says_what_is_wrong(batch):
    bad = {
        "already that of line 1": line("a", prompt="again"),
        "custom_id": line(None, prompt="Hi"),
        "/v1/moderations": line("b", "/v1/moderations"),
        "cannot stream": line("c", prompt="Hi", stream=True),
        "--served-model-name": line("d", prompt="Hi", model="gpt-4"),
        "--max-queued-bytes": line("e", prompt="x" * 300_000),
    }
    batch.write([line("a", prompt="Hi"), *bad.values()])
    assert batch.run("--max-queued-bytes=1MiB") == 0
    errors = sorted(
        (e["error"]["line"], e["error"]["message"]) for e in batch.results() if e["error"]
    )
    for (_, message), saying in zip(errors, bad, strict=True):
        assert saying in message
    assert [each["custom_id"] for each in batch.results()].count("a") == 1


def test_a_run_with_the_wrong_encoding_resumes_with_the_right_one(batch):
    batch.input.write_bytes(line("NAME", prompt="Hi").replace("NAME", "강").encode("cp949"))
    assert batch.run("--encoding=korean-ish") == 2
    assert batch.run() == 1
    assert batch.run("--resume", "--encoding=cp949") == 0
    refused, answered = batch.results()
    assert "--encoding" in refused["error"]["message"]
    assert (answered["custom_id"], answered["error"]) == ("강", None)


def test_requests_that_crowd_a_small_queue_all_finish(batch):
    wordy = {"prompt": "Hi", "max_tokens": 400, "ignore_eos": True, "logprobs": 20}
    batch.write([line(f"{i}", user="x" * 30_000, **wordy) for i in range(12)])
    assert batch.run("--max-queued-bytes=1MiB") == 0
    assert [each["response"]["status_code"] for each in batch.results()] == [200] * 12


def test_earlier_results_are_overwritten_only_when_asked(batch, capsys):
    batch.write([line("a", prompt="Hi")])
    batch.output.write_text("earlier\n")
    assert batch.run() == 2
    assert "--resume" in capsys.readouterr().err
    assert batch.run("--overwrite", "--max-model-len=1G") == 2
    assert batch.output.read_text() == "earlier\n"
    assert batch.run("--overwrite", "-o", str(batch.input)) == 2
    assert batch.run("--overwrite") == 0
    assert [each["custom_id"] for each in batch.results()] == ["a"]


def test_resuming_after_a_kill_gives_each_id_exactly_once(batch):
    batch.write(["{broken", *(line(f"{i}", prompt=f"{i}") for i in range(1500))])
    # The pipe stays open, so the run is sure to be unfinished when it is killed.
    with subprocess.Popen([*batch.command, "-i", "-"], stdin=subprocess.PIPE) as process:
        try:
            process.stdin.write(batch.input.read_bytes()[:100_000])
            process.stdin.flush()
            wait_until(lambda: batch.output.exists() and batch.output.stat().st_size > 50_000)
            assert batch.run("--resume") == 2  # The first run still has the file.
        finally:
            process.kill()
    with batch.output.open("ab") as output:
        output.write(b'{"id":"batch_req_cut')
    assert batch.run("--resume") == 0
    ids = sorted(str(each["custom_id"]) for each in batch.results())
    assert ids == sorted(["None", *map(str, range(1500))])


@pytest.mark.parametrize(
    ("number", "background"),
    [(signal.SIGINT, False), (signal.SIGTERM, False), (signal.SIGTERM, True)],
)
def test_a_signal_stops_a_run_that_waits_for_input(batch, number, background):
    batch.write([*(line(f"{i}", prompt=f"{i}") for i in range(100)), ""])
    script = 'trap "" INT; exec "$@"' if background else 'exec "$@"'
    shell = ["sh", "-c", script, "sh", *batch.command, "-i", "-"]
    with subprocess.Popen(shell, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdin.write(batch.input.read_bytes())
            process.stdin.flush()
            # The window holds 32 requests, so this many results mean that every line is read.
            wait_until(lambda: batch.output.exists() and batch.output.read_text().count("\n") > 68)
            process.send_signal(number)
            assert process.wait(60) == 130
        finally:
            process.kill()
        assert b"Traceback" not in process.stderr.read()
    assert batch.run("--resume") == 0
    assert sorted(int(each["custom_id"]) for each in batch.results()) == list(range(100))


@pytest.mark.parametrize("then", ["wait", "read"])
def test_a_signal_raises_nothing_until_the_next_safe_point(then):
    reached = []

    async def work():
        before = signal.getsignal(signal.SIGINT)
        with CancelOnSignal() as signals:
            signal.raise_signal(signal.SIGINT)
            reached.append(signal.getsignal(signal.SIGINT) is before)
            if then == "wait":
                await asyncio.sleep(60)
            else:
                signals.read(iter(()))
            reached.append("too far")

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(work())
    assert reached == [True]


REPORT_PEAK = """
import sys
from benches.memory_workloads import status_bytes
from snugllm.cli import main
assert main(sys.argv[1:]) == 0
print(status_bytes("VmHWM"))
"""


def test_memory_does_not_grow_with_the_batch(batch, pytestconfig):
    count = int(os.environ.get("BATCH_LINES", "8000"))
    batch.write([line(f"request-{i:036}", prompt=f"{i}", max_tokens=1) for i in range(count)])

    def num_results():
        return batch.output.exists() and batch.output.read_bytes().count(b"\n")

    words = [sys.executable, "-c", REPORT_PEAK, *batch.command[3:]]
    with subprocess.Popen(words, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as process:
        wait_until(lambda: num_results() >= 1000 or process.poll() is not None, seconds=500)
        early = status_bytes("VmHWM", process.pid)
        printed, _ = process.communicate()
    assert (process.returncode, num_results()) == (0, count)
    peak = int(printed.split()[-1])
    print(f"{early / 2**20:.1f} MiB after 1,000 lines, {peak / 2**20:.1f} MiB after {count:,}")
    assert peak - early < 4 << 20
