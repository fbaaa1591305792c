"""An LLM inference engine for people who are short of memory."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugllm.vllm_paths import VllmPaths

if TYPE_CHECKING:
    from snugllm._native import __version__
    from snugllm.config import EngineArgs
    from snugllm.config import EngineArgs as AsyncEngineArgs
    from snugllm.config.flag_parser import FlexibleArgumentParser
    from snugllm.engine.async_llm import AsyncLLM
    from snugllm.engine.async_llm import AsyncLLM as AsyncLLMEngine
    from snugllm.llm import LLM
    from snugllm.llm_engine import LLMEngine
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
    from snugllm.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams
    from snugllm.text.prompts import TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchParams",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "FlexibleArgumentParser",
    "LLMEngine",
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
    "config.flag_parser": ("FlexibleArgumentParser",),
    "engine.async_llm": ("AsyncLLM", "AsyncLLMEngine"),
    "llm": ("LLM",),
    "llm_engine": ("LLMEngine",),
    "memory": ("MemoryPlan", "plan"),
    "outputs": (
        *("CompletionOutput", "Logprob", "RequestOutput", "PoolingRequestOutput"),
        *("ClassificationRequestOutput", "EmbeddingRequestOutput", "ScoringRequestOutput"),
    ),
    "pooling_params": ("PoolingParams",),
    "sampling_params": ("BeamSearchParams", "SamplingParams", "StructuredOutputsParams"),
    "text.prompts": ("TextPrompt", "TokensPrompt"),
}
_OTHER_NAMES = {"AsyncEngineArgs": "EngineArgs", "AsyncLLMEngine": "AsyncLLM"}

sys.meta_path.append(VllmPaths())


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            module = import_module(f"{__name__}.{home}")
            return getattr(module, _OTHER_NAMES.get(name, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
