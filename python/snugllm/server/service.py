"""What every route shares: the engine, the queue, the metrics and the server's settings."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
import zlib
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, TypeVar

from snugllm import __version__
from snugllm.engine.async_llm import AsyncLLM, async_engine_of
from snugllm.engine.engine import Engine
from snugllm.engine.request import Delta, Request
from snugllm.errors import EngineError
from snugllm.heap import keep_heap_tight
from snugllm.holding import hold
from snugllm.server.adapters import NamedAdapters
from snugllm.server.admission import RequestQueue, Ticket
from snugllm.server.failures import ApiError
from snugllm.server.metrics import Metrics, RequestTimer
from snugllm.server.settings import ApiSettings
from snugllm.server.store import DocumentStore
from snugllm.text.tokenizer import Tokenizer

_Result = TypeVar("_Result")

_PROMPT_TOKEN_BYTES = 8
_COMPLETION_BYTES = 2 << 10
_MEMORY_WAIT_SECONDS, _MEMORY_READERS = 2, 8
# How long one request may word its deltas before the others get the event loop.
_TURN_SECONDS = 0.02
_SHAPING = (
    *("model", "revision", "hf_overrides", "dtype", "quantization", "kv_cache_dtype"),
    *("device", "backend", "tensor_parallel_size", "chat_template"),
)


class Service:
    def __init__(self, llm: AsyncLLM, settings: ApiSettings) -> None:
        keep_heap_tight()
        self._llm = llm  # Its engine lives only as long as it does.
        self.async_engine = async_engine_of(llm)
        self.engine = self.async_engine.engine
        self.settings = settings
        self.names = settings.served_model_name or (self.engine.args.model,)
        self.adapters = NamedAdapters(settings.lora_modules, self.names, self.engine.adapters)
        self.queue = RequestQueue(self.engine.plan.max_queued_requests, self.engine.ledger)
        self.responses = DocumentStore(self.engine.ledger, "responses")
        self.background: dict[str, asyncio.Future[dict[str, Any]]] = {}
        """The responses that are being made with no client waiting, by their ids."""
        self.metrics = Metrics(self.async_engine, self.queue, self.names[0])
        self.fingerprint = _fingerprint(settings, self.engine)
        self._engine_memory: dict[str, int] = {}
        self._memory_readers = asyncio.Semaphore(_MEMORY_READERS)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.engine.preparer.require_tokenizer("This request")

    def require_model(self, name: str) -> None:
        if name not in self.names and name not in self.adapters:
            raise ApiError(
                404,
                f"The model {name[:200]!r} does not exist here. Ask for {self.names[0]!r}, or add "
                "that name with --served-model-name.",
                "model",
            )

    async def choose_model(self, name: str, ticket: Ticket) -> None:
        """If the name is an adapter's, all that the request then runs uses it."""
        self.require_model(name)
        if named := self.adapters.get(name):
            ticket.adapter = await self.prepare(lambda: self.engine.adapters.find(named), ticket)

    async def prepare(
        self, work: Callable[[], _Result], ticket: Ticket, media: bool = False
    ) -> _Result:
        """Runs the work on a worker thread. Whatever media it fetches counts against the queue."""

        def counted() -> _Result:
            if media:
                from snugllm.media.fetch import on_hold

                on_hold.set(ticket.reserve)
            hold.set(ticket.hold_work)
            with ticket.working():
                return work()

        return await self.async_engine.offload(counted, media)

    async def generate(
        self, requests: Sequence[Request], ticket: Ticket
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """Each delta with its request's position. Closing the generator stops the work."""
        if not self.settings.trust_request_priority and any(each.priority < 0 for each in requests):
            raise ApiError(
                400,
                "A priority below 0 could stop other clients' streams, so the server takes one "
                "only if it was started with --scheduling-policy priority. Leave it out.",
                "priority",
            )
        if ticket.adapter:
            requests = [dataclasses.replace(each, adapter=ticket.adapter) for each in requests]
        if seeds := ticket.seeds:
            requests = [
                dataclasses.replace(it, spare_seed=seeds.getrandbits(64)) for it in requests
            ]
        timers = [RequestTimer(self.metrics, each, ticket.arrival_time) for each in requests]
        unfinished_reason = "abort"
        try:
            with self.async_engine.submit(requests) as stream:
                async for arrived in stream:
                    turn_ends = time.monotonic() + _TURN_SECONDS
                    for position, delta in arrived:
                        if delta.error is not None:
                            unfinished_reason = "error"
                            raise ApiError.of(delta.error)
                        timers[position].record(delta)
                        yield position, delta
                        if time.monotonic() > turn_ends:
                            await asyncio.sleep(0)
                            turn_ends = time.monotonic() + _TURN_SECONDS
        finally:
            for timer in timers:
                timer.end(unfinished_reason)

    async def memory_usage(self) -> dict[str, int]:
        """Live bytes by category. The engine's figures are its last ones if a step runs long, or
        if many wait for them."""
        if not self._memory_readers.locked():
            async with self._memory_readers:
                with contextlib.suppress(asyncio.TimeoutError, EngineError):
                    reading = self._llm.memory_usage()
                    self._engine_memory = await asyncio.wait_for(reading, _MEMORY_WAIT_SECONDS)
        held = {"queue_bytes": self.queue.used_bytes, "responses_bytes": self.responses.used_bytes}
        return self._engine_memory | held


def _fingerprint(settings: ApiSettings, engine: Engine) -> str | None:
    """It changes with the settings that may change the answer to a seeded request."""
    values = [__version__, *(getattr(engine.args, each) for each in _SHAPING)]
    values += [engine.plan.active_weights_bytes, sorted(engine.defaults.values.items())]
    digest = f"{zlib.crc32(repr(values).encode()):08x}"
    forms = {"full": f"snugllm-{__version__}-{digest}", "hash": digest}
    return (forms | {"custom": settings.fingerprint_value}).get(settings.fingerprint_mode)


def reserve_request(ticket: Ticket, request: Request, first: bool = True) -> Request:
    """Counts what a prepared request holds. The prompts of one body share the first's settings."""
    decoding = request.decoding
    # As Python objects, the lists take several times what the sampler's copy does.
    shared = 4 * decoding.copied_bytes + (len(decoding.grammar.source) if decoding.grammar else 0)
    ticket.reserve(
        len(request.prompt_token_ids) * _PROMPT_TOKEN_BYTES
        + request.params.n * _COMPLETION_BYTES
        + first * shared
    )
    return request
