"""Offline inference, with vLLM's interface."""

from __future__ import annotations

import dataclasses
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from snugllm.config import EngineArgs
from snugllm.engine.engine import Engine
from snugllm.engine.offline import OfflineCall, as_list, one_each
from snugllm.engine.pooling.offline import PoolingMethods
from snugllm.engine.request import Decoding, Request
from snugllm.engine.stats import Metric, as_metrics
from snugllm.engine.thread import EngineThread
from snugllm.errors import EngineError, RequestError
from snugllm.lora.request import LoRARequest
from snugllm.media.errors import MediaError
from snugllm.outputs import RequestOutput
from snugllm.sampling_params import SamplingParams
from snugllm.text.chat_template import Message, read_template
from snugllm.text.prompts import Prompt, with_processor_kwargs

if TYPE_CHECKING:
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
        self.memory_plan: MemoryPlan = engine.plan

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
        return self._run(
            as_list(prompts),
            lambda prompt: (prompt, True),
            sampling_params,
            use_tqdm,
            lora_request,
            priority,
            tokenization_kwargs,
            mm_processor_kwargs,
        )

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
        return self._run(
            as_list(messages, lambda first: isinstance(first, Mapping)),
            lambda conversation: preparer.chat(
                conversation,
                chat_template=source,
                content_format=chat_template_content_format,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            ),
            sampling_params,
            use_tqdm,
            lora_request,
            priority,
            tokenization_kwargs,
            mm_processor_kwargs,
        )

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

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix, and gives the memory back. Always succeeds."""
        self._call(Engine.reset_prefix_cache)
        return True

    def reset_mm_cache(self) -> None:
        self._call(Engine.reset_mm_cache)

    def sleep(self, level: int = 1) -> None:
        """Gives back the weights and every cache, at either level, until `wake_up`."""
        self._call(lambda engine: engine.sleep(level))

    def wake_up(self) -> None:
        """Reads the weights again."""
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
        from snugllm.engine.packing import pack_model

        engine = self._open_engine()
        pack_model(
            engine.args,
            engine.config,
            path,
            max_file_size=max_file_size,
            overwrite=overwrite,
            num_threads=engine.plan.num_threads,
        )

    def close(self) -> None:
        """Gives back all memory, threads and files. Deleting the object does the same."""
        self._engine = None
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
        self,
        items: list[Any],
        render: Callable[[Any], tuple[Prompt, bool]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        use_tqdm: object,
        lora_request: Any,
        priority: Sequence[int] | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        mm_processor_kwargs: Mapping[str, Any] | None,
    ) -> list[RequestOutput]:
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
        shared = given if isinstance(given, list | tuple) else engine.preparer.decoding(given)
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
        if not requests:
            return []
        call = OfflineCall({str(next(self._request_ids)): each for each in requests})
        del requests, decodings
        return call.run(self._thread, use_tqdm)
