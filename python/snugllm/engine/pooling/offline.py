"""The methods of `LLM` that run a pooling model."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from snugllm.arrays import Floats
from snugllm.engine.offline import as_list, one_each, progress_for
from snugllm.engine.pooling.request import Input, PoolingRequest
from snugllm.engine.request import Delta
from snugllm.errors import RequestError
from snugllm.lora.request import LoRARequest
from snugllm.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from snugllm.pooling_params import PoolingParams
from snugllm.text.chat_template import read_template
from snugllm.text.prompts import Prompt

if TYPE_CHECKING:
    from snugllm.engine.engine import Engine
    from snugllm.engine.thread import EngineThread

_Output = TypeVar("_Output")
_Prompts = Prompt | Iterable[Prompt]
_Params = PoolingParams | Sequence[PoolingParams] | None
_Adapters = LoRARequest | Sequence[LoRARequest | None] | None
_POLL_SECONDS = 0.2


class PoolingMethods:
    _thread: EngineThread
    _request_ids: Iterator[int]

    def _open_engine(self) -> Engine:
        raise NotImplementedError

    def embed(
        self,
        prompts: _Prompts,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: _Params = None,
        lora_request: _Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt, in the prompts' order."""
        inputs = self._singles(prompts, pooling_params, "embed", tokenization_kwargs)
        results = self._pool(inputs, lora_request, use_tqdm)
        outputs = [EmbeddingOutput(each.tolist()) for each in results]
        return self._outputs(EmbeddingRequestOutput, outputs, inputs)

    def classify(
        self,
        prompts: _Prompts,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: _Params = None,
        lora_request: _Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """The probability of each label, for each prompt."""
        inputs = self._singles(prompts, pooling_params, "classify", tokenization_kwargs)
        results = self._pool(inputs, lora_request, use_tqdm)
        outputs = [ClassificationOutput(each.tolist()) for each in results]
        return self._outputs(ClassificationRequestOutput, outputs, inputs)

    def encode(
        self,
        prompts: _Prompts,
        pooling_params: _Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: _Adapters = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """The result of any task as a numpy array. Without a task, that is the model's own."""
        inputs = self._singles(prompts, pooling_params, pooling_task, tokenization_kwargs)
        outputs = [PoolingOutput(each) for each in self._pool(inputs, lora_request, use_tqdm)]
        return self._outputs(PoolingRequestOutput, outputs, inputs)

    def score(
        self,
        data_1: _Prompts,
        data_2: _Prompts,
        /,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | None = None,
        lora_request: _Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """How well each document of `data_2` suits the query of `data_1`, or its own query."""
        reader = self._open_engine().require_pooling()
        queries, documents = as_list(data_1), as_list(data_2)
        how = reader.tokenizing(tokenization_kwargs, chat_template and read_template(chat_template))
        inputs = list(reader.pairs(queries, documents, pooling_params, how))
        scores = reader.scores(len(queries), self._pool(inputs, lora_request, use_tqdm))
        outputs = [ScoringOutput(each) for each in scores]
        return self._outputs(ScoringRequestOutput, outputs, inputs[-len(documents) :])

    def _singles(
        self, prompts: _Prompts, params: Any, task: str | None, options: Mapping[str, Any] | None
    ) -> list[Input]:
        reader, items = self._open_engine().require_pooling(), as_list(prompts)
        how, inputs = reader.tokenizing(options), []
        if isinstance(params, list | tuple):
            wanted: Any = [reader.wanted(each, task) for each in params]
        else:
            wanted = reader.wanted(params, task)
        for item, each in zip(items, one_each(wanted, len(items), "pooling_params"), strict=True):
            try:
                inputs.append(reader.single(item, each, how))
            except RequestError as error:
                place = f"Prompt {len(inputs)}: " if len(items) > 1 else ""
                raise RequestError(f"{place}{error}", error.param) from None
        return inputs

    def _pool(self, inputs: list[Input], lora: _Adapters, use_tqdm: Any) -> list[Floats]:
        engine = self._open_engine()
        engine.require_ready()
        places: dict[Any, list[int]] = {}
        for place, each in enumerate(one_each(lora, len(inputs), "lora_request")):
            if not isinstance(each, LoRARequest):
                engine.adapters.find(each)  # Refuses anything but None, hashable or not.
            places.setdefault(each, []).append(place)
        requests, pending = {}, {}
        for each, own in places.items():
            key, adapter = f"pooling-{next(self._request_ids)}", engine.adapters.find(each)
            requests[key] = PoolingRequest([inputs[place] for place in own], adapter=adapter)
            pending[key] = iter(own)
        results: dict[int, Floats] = {}
        arrived: queue.SimpleQueue[Delta] = queue.SimpleQueue()
        try:
            if requests:
                self._thread.submit(requests, arrived.put)
            with progress_for(use_tqdm, len(inputs)) as show:
                while len(results) < len(inputs):
                    try:
                        delta = arrived.get(timeout=_POLL_SECONDS)
                    except queue.Empty:
                        continue
                    if delta.error is not None:
                        raise delta.error
                    results |= {next(pending[delta.request_id]): it for it in delta.pooled}
                    show(len(results))
        except BaseException:
            self._thread.abort(list(requests))
            raise
        return [results[place] for place in range(len(inputs))]

    def _outputs(
        self, kind: Callable[..., _Output], outputs: list[Any], inputs: list[Input]
    ) -> list[_Output]:
        # Shared, a token takes 8 bytes rather than 40.
        shared: dict[int, int] = {}
        ids = ([shared.setdefault(i, i) for i in each.token_ids.tolist()] for each in inputs)
        return list(map(kind, map(str, self._request_ids), outputs, ids))
