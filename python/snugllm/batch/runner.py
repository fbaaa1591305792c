"""Answers a file of requests, with only a window of them in memory."""

from __future__ import annotations

import asyncio
import logging
import os
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tqdm import tqdm

from snugllm.batch.requests import ENCODING_CURE, Entry, read_entries
from snugllm.batch.results import CustomId, Mode, ResultFile
from snugllm.batch.signals import CancelOnSignal
from snugllm.config import EngineArgs
from snugllm.engine.async_llm import AsyncLLM
from snugllm.engine.request import FITTED_CONTEXT
from snugllm.errors import ConfigError, EngineError, RequestError, SnugError
from snugllm.memory.planner import budget_for_context
from snugllm.server.admission import Ticket
from snugllm.server.api import ROUTES
from snugllm.server.bodies import parse_object, reserve_body
from snugllm.server.failures import ApiError, invalid_request
from snugllm.server.service import Service
from snugllm.server.settings import ApiSettings

logger = logging.getLogger(__name__)

_ROUTES = {path: route for path, route in ROUTES.items() if route.in_batches}
# How fast a window that proved too wide for the queue widens again, for each result.
_REGROWTH = 1 / 16
# A resumed run reads only the start of each result.
_MAX_ID_CHARS = 16384


def run_batch(
    args: EngineArgs, api: ApiSettings, source: str, encoding: str | None, target: str, mode: Mode
) -> int:
    """The exit status: 1 if every request that it tried failed."""
    total = _check_files(source, encoding, target)
    with closing(ResultFile(target, mode)) as results:
        llm = AsyncLLM.from_engine_args(args)
        try:
            service = Service(llm, api)
            results.begin()
            with (
                tqdm(total=total, unit="request", disable=None, smoothing=0.05) as progress,
                closing(read_entries(source, encoding, service.queue.max_body_bytes)) as entries,
            ):
                batch = _Batch(service, results, progress.update)
                asyncio.run(batch.run(entries))
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            llm.shutdown()
    logger.info(
        "%d requests answered, %d failed, %d done before. The results are in %s.",
        *(batch.num_answered, batch.num_failed, batch.num_skipped, target),
    )
    if batch.first_error is not None:
        logger.warning("The first failure: %s", batch.first_error)
    if batch.num_cut:
        config = service.engine.config
        logger.warning(
            "%d answers were cut short, because the context was fitted to memory at %d tokens. "
            "Their stop_reason says so. The model's whole context takes %s.",
            batch.num_cut,
            llm.memory_plan.max_model_len,
            budget_for_context(args, config, config.max_position, serving=True),
        )
    return int(batch.num_failed > 0 and batch.num_answered + batch.num_skipped == 0)


def _check_files(source: str, encoding: str | None, target: str) -> int | None:
    """How many requests there are, unless the source can be read only once."""
    for name in (source, target):
        if name.startswith(("http://", "https://")):
            raise ConfigError(f"{name} is a URL. Use a local file, or - and a pipe.")
    path, output = Path(source).expanduser(), Path(target).expanduser()
    if _is_input(output, source):
        raise ConfigError(f"{target} is the input file. Write the results to another.")
    if source == "-" or (path.exists() and not path.is_file() and not path.is_dir()):
        return None
    total = sum(1 for _ in read_entries(source, encoding, max_bytes=1 << 16))
    if total == 0:
        logger.warning("%s holds no requests.", source)
    return total


def _is_input(output: Path, source: str) -> bool:
    with suppress(OSError):
        found = os.stat(0 if source == "-" else os.path.expanduser(source))
        return output.is_file() and os.path.samestat(found, output.stat())
    return False


class _Batch:
    def __init__(self, service: Service, results: ResultFile, tick: Callable[[], object]) -> None:
        self.num_answered = self.num_failed = self.num_skipped = self.num_cut = 0
        self.first_error: str | None = None
        self._service, self._results, self._tick = service, results, tick
        self._max_window = min(2 * service.engine.plan.max_num_seqs, service.queue.max_requests)
        self._window = float(self._max_window)
        self._running: dict[asyncio.Task[Any], _Job] = {}
        self._crowded_out: list[_Job] = []

    async def run(self, entries: Iterator[Entry]) -> None:
        try:
            with CancelOnSignal() as signals:
                while entry := signals.read(entries):
                    await self._start(_Job(entry))
                    await self._collect(wait=len(self._running) >= self._window)
                    await self._restart_crowded_out()
                while self._running:
                    await self._collect(wait=True)
                    await self._restart_crowded_out()
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    async def _start(self, job: _Job) -> None:
        """Waits for room in the queue, which a request that has it to itself always finds."""
        while True:
            try:
                job.ticket = self._service.queue.admit()
                answer = self._open(job, job.ticket)
            except SnugError as error:
                job.release()
                if not _is_crowding(error):
                    self._record(job, ApiError.of(error))
                    return
                await self._collect(wait=True)
                continue
            if answer is None:
                job.release()
                self.num_skipped += 1
                self._tick()
            else:
                self._running[asyncio.ensure_future(answer)] = job
            return

    def _open(self, job: _Job, ticket: Ticket) -> Awaitable[Any] | None:
        """None if an earlier run has answered it."""
        line, data = job.entry.line, job.entry.data
        reserve_body(ticket, len(data))
        fields = parse_object(data, ticket, ENCODING_CURE)
        custom_id = fields.get("custom_id")
        if not isinstance(custom_id, CustomId) or isinstance(custom_id, bool):
            raise RequestError("Each request needs a custom_id, which is a string.", "custom_id")
        if len(str(custom_id)) > _MAX_ID_CHARS:
            raise RequestError(f"custom_id has more than {_MAX_ID_CHARS} characters.", "custom_id")
        if (first := self._results.first_line_of(custom_id, line)) != line:
            raise RequestError(
                f"The custom_id {custom_id!r} is already that of line {first}. Give each its own.",
                "custom_id",
            )
        job.custom_id = custom_id
        if self._results.is_done(custom_id, line):
            return None
        url, body = fields.get("url"), fields.get("body")
        if not isinstance(url, str) or url not in _ROUTES:
            raise RequestError(f"url must be {' or '.join(_ROUTES)}, not {url!r:.200}.", "url")
        if str(fields.get("method") or "POST").upper() != "POST":
            raise RequestError("method must be POST.", "method")
        if not isinstance(body, dict):
            raise RequestError("body must be a JSON object that holds the request.", "body")
        ticket.seeds = random.Random(ascii((self._service.engine.args.seed, custom_id)))
        try:
            request = _ROUTES[url].kind.model_validate(body)
        except ValidationError as error:
            raise invalid_request(error.errors(include_url=False)) from None
        if getattr(request, "stream", False):
            raise RequestError("A batch cannot stream. Leave stream out.", "stream")
        if getattr(request, "background", False):
            raise RequestError("A batch waits for each result. Leave background out.", "background")
        return _ROUTES[url].answer(self._service, request, ticket)

    async def _collect(self, wait: bool) -> None:
        if wait and self._running:
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(0)
        for task in [task for task in self._running if task.done()]:
            job, error = self._running.pop(task), task.exception()
            if error is not None and _is_crowding(error):
                self._crowded_out.append(job)
            else:
                self._record(job, task.result() if error is None else ApiError.of(error))
                self._window = min(self._window + _REGROWTH, self._max_window)
            job.release()

    async def _restart_crowded_out(self) -> None:
        """Each starts again once the others have made room, and the window narrows for a time."""
        while self._crowded_out:
            self._window = max(1, min(self._window - 1, len(self._running)))
            while len(self._running) >= self._window:
                await self._collect(wait=True)
            await self._start(self._crowded_out.pop(0))

    def _record(self, job: _Job, result: dict[str, Any] | ApiError) -> None:
        line = job.entry.line
        if isinstance(result, ApiError) and result.status == 503:
            raise EngineError(f"{result} The results so far are saved. --resume does the rest.")
        if job.custom_id is None and self._results.is_done(None, line):
            self.num_skipped += 1
        elif isinstance(result, ApiError):
            self._results.write(job.custom_id, line, result)
            self.num_failed += 1
            self.first_error = self.first_error or f"line {line}: {str(result)[:300]!r}"
        else:
            self._results.write(job.custom_id, line, result)
            self.num_answered += 1
            reasons = (str(each.get("stop_reason")) for each in result.get("choices", ()))
            self.num_cut += any(each.startswith(FITTED_CONTEXT) for each in reasons)
        self._tick()


@dataclass
class _Job:
    entry: Entry
    custom_id: CustomId | None = None
    ticket: Ticket | None = None

    def release(self) -> None:
        if self.ticket is not None:
            self.ticket.close()


def _is_crowding(error: BaseException) -> bool:
    return isinstance(error, ApiError) and error.status == 429
