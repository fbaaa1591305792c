"""A rank's process: runs the driver's calls, sends heartbeats, and ends when the driver does."""

from __future__ import annotations

import ctypes
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import IO

from snugllm.distributed.messages import Call, Job, Noticeboard, Report, receive, send
from snugllm.distributed.rank import Rank
from snugllm.errors import ConfigError, EngineError, ModelError, SnugError

_PR_SET_PDEATHSIG = 1


def serve_driver() -> None:
    """The whole life of a local rank."""
    driver_pid = os.getppid()
    calls, reports = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever a library prints goes to stderr, and not into the reports.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.platform == "linux":
        # This also reaches a rank that is paused, or stuck with the GIL held.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def orphaned() -> bool:
        # A child that the driver forked keeps the pipes open after the driver's death.
        return sys.platform != "win32" and os.getppid() != driver_pid

    serve(calls, reports, orphaned)
    # Tearing torch down takes a second, and frees nothing that the OS will not.
    os._exit(0)


def serve(
    calls: IO[bytes], reports: IO[bytes], orphaned: Callable[[], bool] = lambda: False
) -> None:
    """Returns when the driver says so, or has gone."""
    if (call := receive(calls)) is None:
        return
    job: Job = call.arguments[0]
    reporter = _Reporter(reports)
    rank = Rank(job, Noticeboard(calls, reporter.report))
    logger = logging.getLogger("snugllm")
    # The other ranks would only repeat what the first has to say.
    logger.setLevel(max(job.log_level, logging.WARNING if job.rank else 0))
    logger.handlers, logger.propagate = [reporter], False
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(job.beat_seconds):
            if orphaned():
                os._exit(1)
            reporter.report(Report("beat", rank.progress))

    heart = threading.Thread(target=beat, name="snugllm-heartbeat", daemon=True)
    heart.start()
    call = Call("prepare")
    while call is not None:
        report = _run(rank, call)
        if call.method == "close":
            break
        if call.answered or report.kind == "crash":
            reporter.report(report)
        # A rank that has crashed stays, so that its peers do not crash too and hide the cause.
        while report.kind == "crash" and receive(calls) is not None:
            pass
        del call, report
        call = receive(calls)
    finished.set()
    heart.join()


def _run(rank: Rank, call: Call) -> Report:
    try:
        return Report("answer", getattr(rank, call.method)(*call.arguments))
    except BaseException as error:  # A Rust panic is no Exception.
        if isinstance(error, ValueError) and rank.may_refuse(call.method):
            return Report("refusal", error if type(error) is ValueError else _plain(error))
        trace = "" if isinstance(error, SnugError) else traceback.format_exc()
        return Report("crash", (_plain(error), trace))


def _plain(error: BaseException) -> SnugError:
    """One that the driver can unpickle without importing the library that raised it."""
    kind = next((k for k in (ConfigError, ModelError) if isinstance(error, k)), EngineError)
    return kind(str(error) if isinstance(error, SnugError) else f"{type(error).__name__}: {error}")


class _Reporter(logging.Handler):
    """Lets several threads, and the log, share the stream."""

    def __init__(self, reports: IO[bytes]) -> None:
        super().__init__()
        self._reports = reports
        self._sending = threading.Lock()

    def report(self, report: Report) -> None:
        try:
            with self._sending:
                send(self._reports, report)
        except OSError:
            os._exit(1)

    def emit(self, record: logging.LogRecord) -> None:
        self.report(Report("log", (record.levelno, self.format(record))))
