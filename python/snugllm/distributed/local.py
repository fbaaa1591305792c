"""Starts ranks on this machine, as fresh interpreters that talk over their own pipes."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from snugllm.backends.interface import BackendSettings
from snugllm.distributed.messages import Crew, Link
from snugllm.errors import ConfigError

# Unlike multiprocessing, this never imports the caller's `__main__`. The driver's import path
# comes first, so that a rank runs the same code.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:-1]; "
    "from snugllm.distributed.worker import serve_driver; serve_driver()"
)
_EXIT_SECONDS = 5.0


def start_local(settings: Sequence[BackendSettings]) -> Crew:
    processes: list[subprocess.Popen[bytes]] = []

    def release() -> None:
        for process in processes:
            process.kill()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)

    try:
        for rank, each in enumerate(settings):
            processes.append(_spawn(rank, each))
    except BaseException:
        release()
        raise
    return Crew([_link(process) for process in processes], True, release)


def thread_environment(settings: BackendSettings) -> dict[str, str]:
    """What numpy and torch read as they are imported."""
    num_threads = settings.num_threads if settings.backend == "torch" else 1
    environment = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": str(num_threads)}
    return environment if settings.spin else environment | {"OMP_WAIT_POLICY": "PASSIVE"}


def _spawn(rank: int, settings: BackendSettings) -> subprocess.Popen[bytes]:
    # The last argument only names the process in `ps`.
    command = [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path), f"snugllm-rank-{rank}"]
    # Ctrl-C is for the driver alone, which stays usable after it.
    detached: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        detached = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    started: Future[subprocess.Popen[bytes]] = Future()

    def keep() -> None:
        """Linux kills the rank when the thread that started it ends, so this one outlasts it."""
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **thread_environment(settings)},
                **detached,
            )
        except Exception as error:
            started.set_exception(
                ConfigError(f"Cannot start rank {rank} with {command[0]}: {error}")
            )
        else:
            started.set_result(process)
            process.wait()

    threading.Thread(target=keep, name=f"snugllm-parent-{rank}", daemon=True).start()
    return started.result()


def _link(process: subprocess.Popen[bytes]) -> Link:
    def describe_exit() -> str:
        try:
            status = process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "has closed its connection"
        if status >= 0:
            return f"exited with status {status}"
        name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
        hint = ", as happens when the machine runs out of memory" if name == "SIGKILL" else ""
        return f"was killed by {name}{hint}"

    assert process.stdout and process.stdin
    return Link(
        process.stdout, process.stdin, "127.0.0.1", process.pid, process.kill, describe_exit
    )
