"""vLLM's `LLMEngine`: for a program that adds requests as they come, and polls for their output."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from snugllm.config import EngineArgs
from snugllm.engine.stats import Metric
from snugllm.errors import ConfigError
from snugllm.llm import LLM
from snugllm.lora.request import LoRARequest
from snugllm.outputs import RequestOutput
from snugllm.sampling_params import SamplingParams
from snugllm.text.prompts import Prompt

if TYPE_CHECKING:
    from snugllm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelInfo:
    """The members of vLLM's `model_config` that scripts read."""

    model: str
    max_model_len: int
    dtype: str


@dataclass(frozen=True)
class EngineCore:
    """The one member of vLLM's `engine_core` that its documentation uses."""

    llm: LLM

    def save_sharded_state(
        self, path: str, pattern: str | None = None, max_size: int | None = None
    ) -> None:
        if pattern is not None:
            raise ConfigError("Sharded state names its own files. Leave the pattern out.")
        self.llm.save_sharded_state(path, max_file_size=max_size)


class LLMEngine:
    """Use it from one thread. As in vLLM, the engine runs on between the calls of `step`."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self.engine_core = EngineCore(llm)
        engine = llm._open_engine()
        self.model_config = ModelInfo(
            engine.args.model, engine.plan.max_model_len, engine.config.dtype
        )

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> LLMEngine:
        return cls(LLM.from_engine_args(engine_args))

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> str:
        engine = self._llm._open_engine()
        engine.require_ready()
        request = engine.preparer.prepare(prompt, params, priority, tokenization_kwargs)
        adapter = engine.adapters.find(lora_request)
        self._llm._poller.add(request_id, replace(request, adapter=adapter))
        return request_id

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They give no more output. Unknown ids are ignored."""
        self._llm._poller.abort([request_ids] if isinstance(request_ids, str) else request_ids)

    def step(self) -> list[RequestOutput]:
        """Waits for the next tokens. A request that has failed ends with the reason `error`."""
        return self._llm._poller.step(self._llm.is_sleeping)

    def has_unfinished_requests(self) -> bool:
        return bool(self._llm._poller)

    def get_num_unfinished_requests(self) -> int:
        return len(self._llm._poller)

    def get_tokenizer(self) -> Tokenizer:
        return self._llm.get_tokenizer()

    def get_metrics(self) -> list[Metric]:
        return self._llm.get_metrics()

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        return self._llm.reset_prefix_cache(reset_running_requests)

    def sleep(self, level: int = 1) -> None:
        self._llm.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        self._llm.wake_up()

    def close(self) -> None:
        self._llm.close()
