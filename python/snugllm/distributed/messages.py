"""What the driver and a rank say to each other, and the streams that carry it.

The driver sends calls, which a rank runs in order. A rank sends reports. Both are pickled, so a
stream is either a private pipe or a socket that has shown its secret.
"""

from __future__ import annotations

import pickle
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from snugllm.arrays import Ints
    from snugllm.backends.interface import BackendSettings, Step
    from snugllm.config import EngineArgs
    from snugllm.graph.model import Model


@dataclass(frozen=True)
class Job:
    """All that one rank needs to know."""

    rank: int
    args: EngineArgs
    model: Model
    settings: BackendSettings
    address: str
    """The IP address at which the other ranks reach this one."""
    beat_seconds: float
    log_level: int
    shares_memory: bool
    """Whether small collectives may go through shared memory."""


class Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...] = ()
    answered: bool = True
    """If not, a refusal has nobody to go to, and counts as a crash."""


class Report(NamedTuple):
    kind: Literal["answer", "refusal", "crash", "beat", "log", "notice"]
    """A refusal is an error that leaves the rank in step with the others. A crash does not."""
    content: Any


@dataclass(frozen=True)
class Link:
    """The driver's end of one rank."""

    reports: IO[bytes]
    calls: IO[bytes]
    address: str
    pid: int
    kill: Callable[[], None]
    """Ends the process, and with it any read or write that waits on the streams."""
    describe_exit: Callable[[], str]
    """Once `reports` has ended: what became of the process, as in `was killed by SIGKILL`."""


@dataclass(frozen=True)
class Crew:
    links: Sequence[Link]
    is_local: bool
    release: Callable[[], None]
    """Gives back whatever is left once every rank has been killed."""


@dataclass(frozen=True)
class _Batch:
    """The scheduler's `Batch` as plain arrays, which can be pickled."""

    token_ids: Ints
    positions: Ints
    rotary_positions: Ints
    last_visible: Ints
    query_starts: Ints
    slots: Sequence[Ints]
    block_tables: Sequence[Ints]
    state_reads: Ints
    state_writes: Ints
    sample_rows: Ints
    sample_sequences: Sequence[int]


def portable(step: Step) -> Step:
    return replace(step, batch=_Batch(*(getattr(step.batch, each.name) for each in fields(_Batch))))


class Noticeboard:
    """Lets ranks that are about to meet leave notes for each other, by way of the driver."""

    def __init__(self, calls: IO[bytes], report: Callable[[Report], None]) -> None:
        self.notices: dict[str, bytes] = {}
        self._calls = calls
        self._report = report

    def post(self, key: str, value: bytes) -> None:
        self._report(Report("notice", (key, value)))

    def read(self, key: str) -> bytes:
        """Waits for it. Until all ranks have met, the driver sends nothing but notices."""
        while key not in self.notices:
            if (call := receive(self._calls)) is None:
                raise EOFError("the driver has gone")
            self.notices.update([call.arguments])
        return self.notices[key]


def listen(address: str) -> socket.socket:
    """On a free port of this address alone."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family)


def send(stream: IO[bytes], message: Call | Report) -> None:
    # Protocol 5 hands a large array to the stream without copying it.
    pickle.dump(message, stream, protocol=5)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """The next message, or None if the other side has gone."""
    try:
        return pickle.load(stream)
    except (EOFError, OSError, pickle.UnpicklingError):
        return None
