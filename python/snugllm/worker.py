"""A process for work that may overflow its stack, allocate without asking, or never end.

It can die alone. This file is both ends: the process imports it, so it imports little itself.
Both ends are ours and the pipes are private, so messages are pickled.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from io import BufferedIOBase

TYPE_CHECKING = False  # `typing` would cost the process a megabyte.
if TYPE_CHECKING:
    from subprocess import Popen
    from typing import Any

# An empty package stands in for ours, whose `__init__` imports more than a worker needs.
_BOOTSTRAP = (
    "import sys; _, home, *sys.path, _ = sys.argv; "
    "package = sys.modules['snugllm'] = type(sys)('snugllm'); package.__path__ = [home]; "
    "from snugllm.worker import _serve; _serve()"
)
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1", "RUST_BACKTRACE": "0"}
_LEAST_STACK_BYTES, _MOST_STACK_BYTES = 2 << 20, 8 << 20
_EXIT_SECONDS = 5
# For what no call pays for: starting, and the messages.
_OWN_SECONDS = 60
_OUT_OF_MEMORY_STATUS = 3
_running: set[Worker] = set()


class WorkerDied(Exception):
    """`cause` is `memory`, `stack`, `time`, or `unknown`, as when something else has killed it."""

    def __init__(self, cause: str, status: int | None) -> None:
        super().__init__(f"the worker ended with status {status} ({cause})")
        self.cause = cause


class Worker:
    """Calls the methods of an object that lives in the process. Use it from one thread at a time.

    The process starts with the first call, and again with the first after a death. It ends when
    its pipe closes, and so with its parent. Only Linux holds it to `data_bytes`.
    """

    def __init__(
        self,
        factory: str,
        arguments: Callable[[], tuple[Any, ...]],
        data_bytes: int,
        answer: Callable[[Any], Any] | None = None,
    ) -> None:
        """`factory`, as in `package.module:Class`, makes the object from the `arguments`.

        `data_bytes` bounds all its writable memory, stack and interpreter included. The pages of
        the libraries that it runs come on top. `answer` replies to the object's calls of `ask`.
        """
        self._factory, self._arguments, self._answer = factory, arguments, answer
        self._data_bytes = data_bytes
        self._process: Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        process = self._process
        return None if process is None else process.pid

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        """Its result, its exception, or `WorkerDied`. `seconds` count the time that it computes."""
        try:
            if self._process is None or self._process.poll() is not None:
                self._start()
            failed, result = self._exchange((method, arguments, seconds), seconds)
        except BaseException:
            self.close()
            raise
        if failed:
            raise result
        return result

    def close(self) -> None:
        """Gives back all its memory. A later call starts it again."""
        process, self._process = self._process, None
        _running.discard(self)
        if process is not None:
            process.kill()
            _close_pipes(process)
            process.wait()

    def _start(self) -> None:
        import subprocess

        self.close()
        # Ctrl-C is for the parent alone, which stays usable after it.
        detached: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            detached = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        paths = (os.path.dirname(__file__), *map(str, sys.path))
        self._process = subprocess.Popen(
            # The last argument only names the process in `ps`.
            [sys.executable, "-S", "-c", _BOOTSTRAP, *paths, "snugllm-worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
            **detached,
        )
        _running.add(self)
        greeting = self._factory, self._arguments(), self._data_bytes
        failed, error = self._exchange(greeting, _OWN_SECONDS)
        if failed:
            raise error

    def _exchange(self, message: object, seconds: float) -> tuple[bool, Any]:
        process: Any = self._process
        while True:
            try:
                _send(process.stdin, message)
                if sys.platform == "linux" and _deadlocks(process, seconds):
                    # A Rust library does when it cannot allocate the backtrace of a panic.
                    raise WorkerDied("memory", None)
                kind, content = pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                status = process.wait(_EXIT_SECONDS)
                raise WorkerDied(_cause(status), status) from None
            if kind != "question" or self._answer is None:
                return kind != "result", content
            message = self._answer(content)


def _deadlocks(process: Any, seconds: float) -> bool:
    """Waits for its next message, or until all its threads have slept for half the `seconds`.

    Its timer counts only the time that it computes, so that a busy machine fails no call.
    """
    import select

    pipe, before = select.poll(), None
    pipe.register(process.stdout, select.POLLIN)
    while not pipe.poll(500 * seconds):
        now = _sleep_counts(process.pid)
        if now and now == before:
            return True
        before = now
    return False


def _sleep_counts(pid: int) -> list[bytes] | None:
    """How often each thread has left the CPU. None if one is awake, stopped or reading a disk."""
    counts = []
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/status", "rb") as file:
                lines = file.readlines()
            if b"State:\tS (sleeping)\n" not in lines:
                return None
            counts += [line for line in lines if b"ctxt_switches" in line]
    except OSError:
        return None
    return counts


def _cause(status: int) -> str:
    if sys.platform == "win32":
        causes = {1: "time", 0xC00000FD: "stack"}
    else:
        # Rust aborts when it cannot allocate.
        causes = {-signal.SIGPROF: "time", -signal.SIGSEGV: "stack", -signal.SIGABRT: "memory"}
    return "memory" if status == _OUT_OF_MEMORY_STATUS else causes.get(status, "unknown")


def _close_pipes(process: Any) -> None:
    # Unlike closing their buffers, this neither writes nor waits for a lock.
    process.stdin.raw.close()
    process.stdout.raw.close()


def _disown() -> None:
    """A fork of the parent must not keep a worker's pipe open, and with it the worker."""
    while _running:
        worker = _running.pop()
        _close_pipes(worker._process)
        worker._process = None


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown)


def _send(stream: BufferedIOBase, message: object) -> None:
    pickle.dump(message, stream, protocol=5)
    stream.flush()


# The rest runs in the process.

_pipes: list[Any] = []


def ask(question: object) -> Any:
    """For the object in the process: what the parent's `answer` gives."""
    _send(_pipes[1], ("question", question))
    return pickle.load(_pipes[0])


def _serve() -> None:
    calls, reports = _pipes[:] = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    target: Any = None
    report: Any
    try:
        while True:
            name, arguments, limit = pickle.load(calls)
            try:
                if target is None:
                    _limit_memory(limit)
                    limit_time(_OWN_SECONDS)
                    module, _, factory = name.partition(":")
                    target, result = getattr(import_module(module), factory)(*arguments), None
                else:
                    limit_time(limit)
                    result = getattr(target, name)(*arguments)
                report = ("result", result)
            except MemoryError:
                raise
            except Exception as error:
                report = ("error", error.with_traceback(None))
            # On Windows the timer would run while the process is idle.
            limit_time(0 if sys.platform == "win32" else _OWN_SECONDS)
            _send(reports, report)
            arguments = result = report = None
    except MemoryError:
        os._exit(_OUT_OF_MEMORY_STATUS)
    except EOFError:
        os._exit(0)


def _limit_memory(data_bytes: int) -> None:
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CORE: 0}
        if sys.platform == "linux":
            stack_bytes = min(max(_LEAST_STACK_BYTES, data_bytes // 16), _MOST_STACK_BYTES)
            limits[resource.RLIMIT_STACK] = stack_bytes
            limits[resource.RLIMIT_DATA] = data_bytes - stack_bytes
        for kind, limit in limits.items():
            hard = resource.getrlimit(kind)[1]
            limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
            resource.setrlimit(kind, (limit, limit))


def limit_time(seconds: float) -> None:
    """Neither way needs the interpreter to be running. 0 lifts the limit."""
    if sys.platform == "win32":
        import faulthandler

        faulthandler.cancel_dump_traceback_later()
        if seconds:
            faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)
