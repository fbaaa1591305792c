"""An LLM inference engine for people who are short of memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugllm._native import __version__
    from snugllm.config import EngineArgs
    from snugllm.config import EngineArgs as AsyncEngineArgs
    from snugllm.engine.async_llm import AsyncLLM
    from snugllm.llm import LLM
    from snugllm.memory import MemoryPlan, plan
    from snugllm.outputs import (
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingRequestOutput,
        Logprob,
        PoolingRequestOutput,
        RequestOutput,
        ScoringRequestOutput,
    )
    from snugllm.pooling_params import PoolingParams
    from snugllm.sampling_params import SamplingParams, StructuredOutputsParams
    from snugllm.text.prompts import TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "Logprob",
    "MemoryPlan",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
    "plan",
]

# Each name is imported on first use, so that a command pays only for what it runs.
_HOMES = {
    "_native": ("__version__",),
    "config": ("AsyncEngineArgs", "EngineArgs"),
    "engine.async_llm": ("AsyncLLM",),
    "llm": ("LLM",),
    "memory": ("MemoryPlan", "plan"),
    "outputs": (
        *("CompletionOutput", "Logprob", "RequestOutput", "PoolingRequestOutput"),
        *("ClassificationRequestOutput", "EmbeddingRequestOutput", "ScoringRequestOutput"),
    ),
    "pooling_params": ("PoolingParams",),
    "sampling_params": ("SamplingParams", "StructuredOutputsParams"),
    "text.prompts": ("TextPrompt", "TokensPrompt"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            module = import_module(f"{__name__}.{home}")
            return getattr(module, "EngineArgs" if name == "AsyncEngineArgs" else name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
