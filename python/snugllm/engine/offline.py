"""One blocking call: its requests go to the engine's thread together, and come back in order."""

from __future__ import annotations

import itertools
import logging
import numbers
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from snugllm.engine.collector import Collector
from snugllm.engine.request import Delta, Request
from snugllm.engine.thread import EngineThread
from snugllm.errors import EngineError, RequestError
from snugllm.outputs import CompletionOutput, RequestOutput
from snugllm.progress import progress_bar

logger = logging.getLogger(__name__)

# Also bounds how late Ctrl-C is seen where it cannot interrupt a wait, as on Windows.
_POLL_SECONDS = 0.2
_BAR_AFTER_SECONDS = 1.0


class OfflineCall:
    def __init__(self, requests: Mapping[str, Request | RequestError]) -> None:
        """An error stands for a prompt whose media were refused."""
        self._ids = list(requests)
        self._requests = {key: each for key, each in requests.items() if isinstance(each, Request)}
        self._errors: dict[str, Exception] = {
            key: each for key, each in requests.items() if isinstance(each, Exception)
        }
        self._collectors: dict[str, Collector] = {}
        self._shared_ints: dict[int, int] = {}
        self._num_finished = len(self._errors)
        self._num_tokens = 0
        self._done = threading.Event()
        self._started = time.time(), time.monotonic()

    def run(self, thread: EngineThread, use_tqdm: Any) -> list[RequestOutput]:
        """A request that fails ends with `error`. If all do, or the engine does, this raises."""
        try:
            if self._requests:
                thread.submit(dict(self._requests), self._receive)
                self._wait(use_tqdm)
        except BaseException:
            thread.abort(self._ids)
            raise
        for error in self._errors.values():
            if type(error) is EngineError or len(self._errors) == len(self._ids):
                raise error
        return [self._output(index, key) for index, key in enumerate(self._ids)]

    def _output(self, index: int, request_id: str) -> RequestOutput:
        error = self._errors.get(request_id)
        if error is not None:
            logger.warning("Prompt %d failed: %s", index, error)
        if request_id in self._collectors:
            return self._collectors.pop(request_id).output()
        refused = CompletionOutput(0, "", [], None, None, "error", str(error))
        return RequestOutput(request_id, None, [], None, [refused], finished=True)

    def _receive(self, delta: Delta) -> None:
        collector = self._collectors.get(delta.request_id)
        if collector is None:
            request = self._requests.pop(delta.request_id)
            collector = Collector(delta.request_id, request, self._shared_ints, self._started)
            self._collectors[delta.request_id] = collector
        collector.add(delta)
        self._num_tokens += len(delta.token_ids)
        if delta.error is not None:
            self._errors[delta.request_id] = delta.error
        if delta.finished:
            self._num_finished += 1
            if self._num_finished == len(self._ids):
                self._done.set()

    def _wait(self, use_tqdm: Any) -> None:
        bar = None
        try:
            while not self._done.wait(_POLL_SECONDS):
                if bar is None and use_tqdm and self._elapsed() >= _BAR_AFTER_SECONDS:
                    bar = _progress_bar(use_tqdm, len(self._ids))
                if bar is not None:
                    self._show(bar)
        finally:
            if bar is not None:
                self._show(bar)
                bar.close()

    def _show(self, bar: Any) -> None:
        rate = f"{self._num_tokens / self._elapsed():.1f} tokens/s"
        bar.set_postfix_str(rate, refresh=False)
        bar.update(self._num_finished - bar.n)

    def _elapsed(self) -> float:
        return time.monotonic() - self._started[1]


def _progress_bar(use_tqdm: Any, total: int, title: str = "Generating") -> Any:
    """`use_tqdm` may be a function that makes the bar, as in vLLM."""
    if callable(use_tqdm):
        return use_tqdm(total=total, desc=title)
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return progress_bar(
        title,
        total,
        unit="prompt",
        smoothing=0,
        mininterval=_POLL_SECONDS if on_terminal else 5.0,
        dynamic_ncols=True,
    )


@contextmanager
def progress_for(use_tqdm: Any, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the count so far. A quick job shows no bar."""
    started, bar = time.monotonic(), None

    def show(count: int) -> None:
        nonlocal bar
        if bar is None and use_tqdm and time.monotonic() - started >= _BAR_AFTER_SECONDS:
            bar = _progress_bar(use_tqdm, total, "Reading")
            stack.callback(bar.close)
        if bar is not None:
            bar.update(count - bar.n)

    with ExitStack() as stack:
        yield show


def _is_token(first: object) -> bool:
    return isinstance(first, numbers.Integral)


def as_list(given: object, is_element: Callable[[object], bool] = _is_token) -> list[Any]:
    """One input or many. A list is a single input if it starts with an element of one."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    items = list(given)
    return [items] if items and is_element(items[0]) else items


def one_each(given: Any, count: int, name: str) -> Iterable[Any]:
    if not isinstance(given, list | tuple):
        return itertools.repeat(given, count)
    if len(given) != count:
        raise RequestError(
            f"There are {count} prompts but {len(given)} entries in {name}. Give one for each.",
            name,
        )
    return given
