"""Inference for asyncio programs, with vLLM's interface."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from snugllm.config import EngineArgs
from snugllm.engine.async_engine import AsyncEngine
from snugllm.engine.collector import Collector
from snugllm.engine.engine import Engine
from snugllm.engine.pooling.request import PoolingRequest
from snugllm.engine.request import Delta, Request
from snugllm.errors import RequestError
from snugllm.lora.request import LoRARequest
from snugllm.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from snugllm.pooling_params import PoolingParams
from snugllm.sampling_params import SamplingParams
from snugllm.text.chat_template import Message
from snugllm.text.prompts import Prompt

if TYPE_CHECKING:
    from snugllm.memory import MemoryPlan
    from snugllm.text.tokenizer import Tokenizer

_Result = TypeVar("_Result")


class AsyncLLM:
    """A loaded model that streams to many tasks at once. Takes the arguments of `EngineArgs`.

    Its prompts may come from strangers, so media paths are read as in the server: only as `file:`
    URLs under `allowed_local_media_path`.
    """

    def __init__(self, model: str | os.PathLike[str], **engine_args: Any) -> None:
        self._start(EngineArgs.create(model=model, **engine_args))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> AsyncLLM:
        """`usage_context` is for vLLM's telemetry, and there is none here."""
        llm = cls.__new__(cls)
        llm._start(engine_args.replace())
        return llm

    def _start(self, args: EngineArgs) -> None:
        self._async_engine = AsyncEngine(Engine(args, serving=True))
        self._finalizer = weakref.finalize(self, self._async_engine.close)
        self._aborts: dict[str, Callable[[], None]] = {}
        self.memory_plan: MemoryPlan = self._async_engine.engine.plan

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as `sampling_params.output_kind` says. Closing the generator stops the work."""
        preparer, params = self._async_engine.engine.preparer, self._or_default(sampling_params)
        return self._stream(
            lambda: preparer.prepare(prompt, params, priority, tokenization_kwargs),
            request_id,
            lora_request,
            media=isinstance(prompt, Mapping) and "multi_modal_data" in prompt,
        )

    def chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Like `generate`, for one conversation."""
        preparer, params = self._async_engine.engine.preparer, self._or_default(sampling_params)

        def prepare() -> Request:
            prompt, special = preparer.chat(
                messages, tools=tools, chat_template_kwargs=chat_template_kwargs
            )
            return preparer.prepare(prompt, params, priority, {"add_special_tokens": special})

        return self._stream(
            prepare, request_id, lora_request, media=self.memory_plan.media is not None
        )

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yields a pooling model's one result. Cancelling the task stops the work."""
        engine = self._async_engine.engine

        def prepare() -> PoolingRequest:
            reader = engine.require_pooling()
            engine.preparer.check_priority(priority)
            how = reader.tokenizing(tokenization_kwargs)
            given = reader.single(prompt, reader.wanted(pooling_params), how)
            return PoolingRequest([given], priority, engine.adapters.find(lora_request))

        request = await self._async_engine.offload(prepare)
        with self._async_engine.submit([request]) as stream:
            ((_, delta),) = await anext(stream)
        if delta.error is not None:
            raise delta.error
        ids, output = request.inputs[0].token_ids.tolist(), PoolingOutput(delta.pooled[0])
        yield PoolingRequestOutput(request_id or uuid.uuid4().hex, output, ids)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Their generators end with the finish reason `abort`. Unknown ids are ignored."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if (abort := self._aborts.get(each)) is not None:
                abort()

    def get_tokenizer(self) -> Tokenizer:
        return self._async_engine.engine.preparer.require_tokenizer("get_tokenizer()")

    async def check_health(self) -> None:
        """Raises `EngineError` if the engine has failed or been shut down."""
        self._async_engine.check_health()

    async def memory_usage(self) -> dict[str, int]:
        return await self._call(Engine.memory_usage)

    async def reset_prefix_cache(self) -> bool:
        await self._call(Engine.reset_prefix_cache)
        return True

    async def reset_mm_cache(self) -> None:
        await self._call(Engine.reset_mm_cache)

    async def sleep(self, level: int = 1) -> None:
        """Gives back the weights and every cache. Open requests wait for `wake_up`."""
        await self._call(lambda engine: engine.sleep(level))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._call(Engine.wake_up)

    async def is_sleeping(self) -> bool:
        return self._async_engine.engine.is_sleeping

    async def pause_generation(
        self, *, mode: Literal["abort", "wait", "keep"] = "abort", clear_cache: bool = True
    ) -> None:
        """Open requests are ended, finished or frozen. New ones wait for `resume_generation`."""
        await self._async_engine.pause(mode, clear_cache)

    async def resume_generation(self) -> None:
        await self._async_engine.resume()

    async def is_paused(self) -> bool:
        return self._async_engine.is_paused

    def shutdown(self) -> None:
        """Fails the open requests and gives back the memory. Deleting the object does the same."""
        self._finalizer()

    async def __aenter__(self) -> AsyncLLM:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.shutdown)

    def _or_default(self, params: SamplingParams | None) -> SamplingParams:
        return (
            SamplingParams(**self._async_engine.engine.defaults.values)
            if params is None
            else params
        )

    async def _call(self, method: Callable[[Engine], _Result]) -> _Result:
        return await self._async_engine.between_steps(lambda: method(self._async_engine.engine))

    async def _stream(
        self,
        prepare: Callable[[], Request],
        request_id: str | None,
        lora: LoRARequest | None,
        media: bool,
    ) -> AsyncGenerator[RequestOutput, None]:
        request_id = uuid.uuid4().hex if request_id is None else request_id
        if request_id in self._aborts:
            raise RequestError(f"The request id {request_id!r} is in use. Give each its own.")
        aborted_early = asyncio.Event()
        self._aborts[request_id] = aborted_early.set
        try:
            request = await self._async_engine.offload(prepare, media)
            if lora is not None:
                finder = self._async_engine.engine.adapters
                adapter = await self._async_engine.offload(lambda: finder.find(lora))
                request = dataclasses.replace(request, adapter=adapter)
            collector = Collector(request_id, request)
            open_indices = set(range(request.params.n))
            with self._async_engine.submit([] if aborted_early.is_set() else [request]) as stream:
                self._aborts[request_id] = stream.abort
                async for arrived in stream:
                    for _, delta in arrived:
                        if delta.finish_reason == "abort":
                            break
                        if delta.error is not None:
                            raise delta.error
                        if delta.finish_reason is not None:
                            open_indices.remove(delta.index)
                        collector.add(delta)
                    if open_indices and (output := collector.news()):
                        yield output
            for index in open_indices:
                collector.add(Delta(request_id, index, finish_reason="abort", finished=True))
        finally:
            del self._aborts[request_id]
        if output := collector.news():
            yield output


def async_engine_of(llm: AsyncLLM) -> AsyncEngine:
    """For the server, which works below the public interface."""
    return llm._async_engine
