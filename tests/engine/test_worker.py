"""The process that can die alone. This file is also what it runs."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

from snugllm.worker import Worker, WorkerDied, ask


class Subject:
    def __init__(self, count):
        self.count = count

    def add(self):
        self.count += ask(self.count)
        return self.count

    def fail(self):
        raise KeyError("plain")

    def memory(self):
        return len(bytearray(64 << 20))

    def stack(self):
        nested = ()
        for _ in range(100_000):
            nested = (nested,)
        return hash(nested)

    def time(self):
        return sum(range(10**12))

    def deadlock(self):
        threading.Event().wait()

    def doze(self):
        for _ in range(100):
            time.sleep(0.005)
        return "awake"


def start():
    return Worker("tests.engine.test_worker:Subject", lambda: (1,), 32 << 20, answer=lambda n: n)


def outcome(worker, method):
    try:
        return worker.call(method, seconds=0.2)
    except WorkerDied as death:
        return death.cause
    except KeyError as error:
        return error.args


def test_an_error_keeps_its_state_and_a_death_starts_it_anew():
    with closing(start()) as worker:
        assert worker.pid is None
        assert [outcome(worker, each) for each in ("add", "fail", "add")] == [2, ("plain",), 4]
        for cause in ("memory", "stack", "time"):
            assert [outcome(worker, cause), outcome(worker, "add")] == [cause, 2]
    assert worker.pid is None


def test_a_deadlock_ends_it_though_it_uses_no_time():
    with closing(start()) as worker:
        assert [outcome(worker, "deadlock"), outcome(worker, "add")] == ["memory", 2]


def test_waiting_for_a_slow_disk_or_for_the_cpu_is_no_deadlock():
    with closing(start()) as worker:
        assert outcome(worker, "doze") == "awake"
        os.kill(worker.pid, signal.SIGSTOP)
        threading.Timer(0.5, os.kill, (worker.pid, signal.SIGCONT)).start()
        assert outcome(worker, "add") == 2


PARENT = """
import os, sys
from tests.engine.test_worker import start
worker = start()
worker.call("add", seconds=1)
print(worker.pid, flush=True)
if os.fork() == 0:
    sys.stdin.read()
os._exit(0)
"""


def test_it_ends_with_its_parent_though_a_fork_lives_on():
    import psutil

    from tests.server.servers import wait_until

    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", PARENT], env=environment, **pipes) as parent:
        pid = int(parent.stdout.readline())
        wait_until(lambda: is_gone(pid))
