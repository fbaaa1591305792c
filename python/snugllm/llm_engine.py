"""vLLM's `LLMEngine`: for a program that adds requests as they come, and polls for their output."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from snugllm.config import EngineArgs
from snugllm.engine.collector import Collector
from snugllm.engine.request import Delta
from snugllm.engine.stats import Metric
from snugllm.errors import EngineError, RequestError
from snugllm.llm import LLM
from snugllm.outputs import RequestOutput
from snugllm.sampling_params import RequestOutputKind, SamplingParams
from snugllm.text.prompts import Prompt

if TYPE_CHECKING:
    from snugllm.text.tokenizer import Tokenizer

# Bounds how late Ctrl-C is seen where it cannot interrupt a wait, as on Windows.
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class ModelInfo:
    """The members of vLLM's `model_config` that scripts read."""

    model: str
    max_model_len: int
    dtype: str


class LLMEngine:
    """Use it from one thread. As in vLLM, the engine runs on between the calls of `step`."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        engine = llm._open_engine()
        self.model_config = ModelInfo(
            engine.args.model, engine.plan.max_model_len, engine.config.dtype
        )
        # The engine knows a request by an id that is never used again, unlike the caller's.
        self._own_ids: dict[str, str] = {}
        self._open: dict[str, tuple[Collector, RequestOutputKind]] = {}
        self._arrived: queue.SimpleQueue[Delta] = queue.SimpleQueue()
        self._held: Delta | None = None

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> LLMEngine:
        return cls(LLM.from_engine_args(engine_args))

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> str:
        if request_id in self._own_ids:
            raise RequestError(f"The request id {request_id!r} is in use. Give each its own.")
        engine = self._llm._open_engine()
        engine.require_ready()
        request = engine.preparer.prepare(prompt, params, priority, tokenization_kwargs)
        own_id = str(next(self._llm._request_ids))
        self._llm._thread.submit({own_id: request}, self._arrived.put)
        self._own_ids[request_id] = own_id
        self._open[own_id] = Collector(request_id, request), params.output_kind
        return request_id

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They give no more output. Unknown ids are ignored."""
        given = [request_ids] if isinstance(request_ids, str) else request_ids
        own_ids = [self._own_ids.pop(each) for each in given if each in self._own_ids]
        self._llm._thread.abort(own_ids)
        for each in own_ids:
            del self._open[each]

    def step(self) -> list[RequestOutput]:
        """Waits for the next tokens. A request that has failed ends with the reason `error`."""
        grown: dict[str, set[int]] = {}
        while delta := self._next_delta(wait=not grown):
            if delta.index in grown.get(delta.request_id, ()):
                self._held = delta  # It belongs to the next step.
                break
            if type(delta.error) is EngineError:
                self.abort_request(list(self._own_ids))
                raise delta.error
            self._open[delta.request_id][0].add(delta)
            grown.setdefault(delta.request_id, set()).add(delta.index)
        return [output for own_id in grown if (output := self._output(own_id))]

    def has_unfinished_requests(self) -> bool:
        return bool(self._open)

    def get_num_unfinished_requests(self) -> int:
        return len(self._open)

    def get_tokenizer(self) -> Tokenizer:
        return self._llm.get_tokenizer()

    def get_metrics(self) -> list[Metric]:
        return self._llm.get_metrics()

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        return self._llm.reset_prefix_cache(reset_running_requests)

    def sleep(self, level: int = 1) -> None:
        self._llm.sleep(level)

    def wake_up(self) -> None:
        self._llm.wake_up()

    def close(self) -> None:
        self._llm.close()

    def _next_delta(self, wait: bool) -> Delta | None:
        while self._open:
            delta, self._held = self._held, None
            with contextlib.suppress(queue.Empty):
                delta = delta or self._arrived.get(wait, _POLL_SECONDS)
            if delta is None and (not wait or self._llm.is_sleeping()):
                break
            if delta is not None and delta.request_id in self._open:
                return delta
        return None

    def _output(self, own_id: str) -> RequestOutput | None:
        collector, kind = self._open[own_id]
        if kind is RequestOutputKind.FINAL_ONLY and not collector.finished:
            return None
        output = collector.take() if kind is RequestOutputKind.DELTA else collector.output()
        if output.finished:
            del self._open[own_id], self._own_ids[output.request_id]
        return output
