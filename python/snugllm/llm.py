"""Offline inference, with vLLM's interface."""

from __future__ import annotations

import dataclasses
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from snugllm.config import EngineArgs
from snugllm.engine.beam_search import BeamSearch, BeamSearchOutput, beam_decoding, search_all
from snugllm.engine.engine import Engine
from snugllm.engine.offline import OfflineCall, as_list, one_each
from snugllm.engine.poller import Poller
from snugllm.engine.pooling.offline import PoolingMethods
from snugllm.engine.request import Decoding, Request
from snugllm.engine.stats import Metric, as_metrics
from snugllm.engine.thread import EngineThread
from snugllm.errors import EngineError, RequestError
from snugllm.lora.request import LoRARequest
from snugllm.media.errors import MediaError
from snugllm.outputs import RequestOutput
from snugllm.sampling_params import BeamSearchParams, SamplingParams
from snugllm.text.chat_template import Message, read_template
from snugllm.text.prompts import Prompt, with_processor_kwargs

if TYPE_CHECKING:
    from snugllm.llm_engine import LLMEngine
    from snugllm.memory import MemoryPlan
    from snugllm.text.tokenizer import Tokenizer

_Result = TypeVar("_Result")


class LLM(PoolingMethods):
    """A loaded model. Takes the arguments of `EngineArgs`, and may be called from any thread."""

    def __init__(self, model: str | os.PathLike[str], **engine_args: Any) -> None:
        engine = Engine(EngineArgs.create(model=model, **engine_args))
        self._engine: Engine | None = engine
        self._thread = EngineThread(engine)
        self._finalizer = weakref.finalize(self, self._thread.close)
        self._request_ids = itertools.count()
        self._poller = Poller(self._thread)
        self._enqueued: dict[str, Request | MediaError] = {}
        self.memory_plan: MemoryPlan = engine.plan

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> LLM:
        return cls(**vars(engine_args))

    @property
    def llm_engine(self) -> LLMEngine:
        """The same engine, to add requests to one by one."""
        from snugllm.llm_engine import LLMEngine

        return LLMEngine(self)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or many. The outputs are in the prompts' order."""
        options = lora_request, priority, tokenization_kwargs, mm_processor_kwargs
        return self._run(self._prepare(as_list(prompts), sampling_params, *options), use_tqdm)

    def enqueue(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """Checks the prompts and keeps them for `wait_for_completion`. Gives their request ids."""
        options = lora_request, priority, tokenization_kwargs, mm_processor_kwargs
        requests = self._prepare(as_list(prompts), sampling_params, *options)
        self._enqueued |= requests
        return list(requests)

    def wait_for_completion(
        self, *, use_tqdm: bool | Callable[..., Any] = True
    ) -> list[RequestOutput]:
        self._open_engine().require_ready()
        requests, self._enqueued = self._enqueued, {}
        return self._run(requests, use_tqdm)

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """The likeliest continuations of each prompt."""
        engine = self._open_engine()
        decoding, searches = beam_decoding(engine.preparer, params), []
        for each in self._prepare(as_list(prompts), decoding, lora_request).values():
            if isinstance(each, MediaError):
                raise each
            searches.append(BeamSearch(each, params, engine.preparer.eos_token_ids))

        def run(requests: list[Request]) -> list[RequestOutput]:
            return self._run({str(next(self._request_ids)): each for each in requests}, False)

        fitting = engine.plan.max_num_seqs // params.beam_width
        search_all(searches, run, max(1, concurrency_limit or fitting), use_tqdm)
        return [each.output(engine.tokenizer) for each in searches]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or many, through the model's chat template."""
        preparer = self._open_engine().preparer
        source = None if chat_template is None else read_template(chat_template)
        requests = self._prepare(
            as_list(messages, lambda first: isinstance(first, Mapping)),
            sampling_params,
            lora_request,
            priority,
            tokenization_kwargs,
            mm_processor_kwargs,
            lambda conversation: preparer.chat(
                conversation,
                chat_template=source,
                content_format=chat_template_content_format,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            ),
        )
        return self._run(requests, use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return self._open_engine().preparer.require_tokenizer("get_tokenizer()")

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's generation config."""
        return SamplingParams(**self._open_engine().defaults.values)

    def get_metrics(self) -> list[Metric]:
        return as_metrics(self._call(Engine.stats), self._open_engine().config.name)

    def memory_usage(self) -> dict[str, int]:
        """The bytes held now, by category."""
        return self._call(Engine.memory_usage)

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forgets every cached prefix, and gives the memory back. Running requests keep theirs."""
        self._call(Engine.reset_prefix_cache)
        return True

    def reset_mm_cache(self) -> None:
        self._call(Engine.reset_mm_cache)

    def sleep(self, level: int = 1) -> None:
        """Gives back the weights and every cache, at either level, until `wake_up`."""
        self._call(lambda engine: engine.sleep(level))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Reads the weights again. Any tag wakes all, since the KV cache is committed on use."""
        self._call(Engine.wake_up)

    def is_sleeping(self) -> bool:
        return self._open_engine().is_sleeping

    def save_sharded_state(
        self,
        path: str | os.PathLike[str],
        *,
        max_file_size: int | str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes the model, split and quantized as it runs here, to a folder that `LLM` loads.

        The weights are streamed from the checkpoint again, so the engine serves meanwhile.
        """
        from snugllm.engine.packing import bytes_in_use, pack_model

        engine = self._open_engine()
        engine.require_same_source()
        pack_model(
            engine.args,
            engine.config,
            path,
            max_file_size=max_file_size,
            overwrite=overwrite,
            num_threads=engine.plan.num_threads,
            held_bytes=bytes_in_use(engine.plan, self.memory_usage()),
            before_ending=engine.require_same_source,
        )

    def close(self) -> None:
        """Gives back all memory, threads and files. Deleting the object does the same."""
        self._engine, self._enqueued = None, {}
        self._finalizer()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_engine(self) -> Engine:
        engine = self._engine
        if engine is None:
            raise EngineError("This LLM is closed. Create a new one.")
        return engine

    def _call(self, method: Callable[[Engine], _Result]) -> _Result:
        engine = self._open_engine()
        return self._thread.call(lambda: method(engine)).result()

    def _run(
        self, requests: dict[str, Request | MediaError], use_tqdm: object
    ) -> list[RequestOutput]:
        """Empties `requests`, so that each is freed as it starts."""
        call, count = OfflineCall(requests), len(requests)
        requests.clear()
        return call.run(self._thread, use_tqdm) if count else []

    def _prepare(
        self,
        items: list[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | Decoding | None,
        lora_request: Any,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        render: Callable[[Any], tuple[Prompt, bool]] = lambda prompt: (prompt, True),
    ) -> dict[str, Request | MediaError]:
        """Checks every prompt before any is queued, so that a refused call leaves nothing."""
        engine = self._open_engine()
        engine.require_ready()
        if isinstance(lora_request, list | tuple):
            found: Any = [engine.adapters.find(each) for each in lora_request]
        else:
            found = engine.adapters.find(lora_request)
        adapters = iter(one_each(found, len(items), "lora_request"))
        given: Any = (
            self.get_default_sampling_params() if sampling_params is None else sampling_params
        )
        is_one = not isinstance(given, list | tuple | Decoding)
        shared = engine.preparer.decoding(given) if is_one else given
        all_params = one_each(shared, len(items), "sampling_params")
        priorities = one_each(0 if priority is None else priority, len(items), "priority")
        requests: list[Request | MediaError] = []
        decodings: dict[int, Decoding] = {}  # Prompts that have the same object share its copy.
        for item, params, rank in zip(items, all_params, priorities, strict=True):
            adapter = next(adapters)
            try:
                prompt, add_special_tokens = render(item)
                if mm_processor_kwargs:
                    prompt = with_processor_kwargs(prompt, mm_processor_kwargs)
                options = {"add_special_tokens": add_special_tokens, **(tokenization_kwargs or {})}
                if not isinstance(params, Decoding) and id(params) not in decodings:
                    decodings[id(params)] = engine.preparer.decoding(params)
                decoding = decodings.get(id(params), params)
                request = engine.preparer.prepare(prompt, decoding, rank, options)
                requests.append(dataclasses.replace(request, adapter=adapter))
            except MediaError as error:
                requests.append(error.with_traceback(None))
            except RequestError as error:
                place = f"Prompt {len(requests)}: " if len(items) > 1 else ""
                raise RequestError(f"{place}{error}", error.param) from None
        return {str(next(self._request_ids)): each for each in requests}
