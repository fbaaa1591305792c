"""vLLM's module paths, so that a script runs once `vllm` in its imports reads `snugllm`.

Each module is made on demand from the table below, and only passes on names that live elsewhere.
"""

from __future__ import annotations

from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

_SOURCES = {
    "beam_search": "from snugllm.engine.beam_search import BeamSearchOutput, BeamSearchSequence",
    "engine.arg_utils": "from snugllm import AsyncEngineArgs, EngineArgs",
    "engine.async_llm_engine": "from snugllm import AsyncLLMEngine",
    "engine.llm_engine": "from snugllm import LLMEngine",
    "entrypoints.llm": "from snugllm import LLM",
    "entrypoints.openai.api_server": (
        "import sys; from snugllm.cli import main\n"
        "if __name__ == '__main__': sys.exit(main(['serve', *sys.argv[1:]]))"
    ),
    "exceptions": "from snugllm.errors import RequestError as VLLMValidationError",
    "inputs": "from snugllm.text.prompts import Prompt as PromptType, TextPrompt, TokensPrompt",
    "logprobs": "from snugllm import Logprob",
    "model_executor.model_loader": "class ShardedStateLoader:\n"
    "    TP_ONLY_PATTERN = PP_AND_TP_PATTERN = DEFAULT_PATTERN = None",
    "usage.usage_lib": "import enum\n"
    "UsageContext = enum.Enum('UsageContext', 'API_SERVER ENGINE_CONTEXT OPENAI_API_SERVER')",
    "utils": "from snugllm import FlexibleArgumentParser\n"
    "def random_uuid(): import uuid; return uuid.uuid4().hex",
    "utils.argparse_utils": "from snugllm import FlexibleArgumentParser",
    "utils.print_utils": "def print_embeddings(embeds, prefix='Embeddings'):\n"
    "    print(f'{prefix}: {len(embeds)} values, from {embeds[:4]}')",
    "v1.engine.async_llm": "from snugllm import AsyncLLM",
    "v1.engine.llm_engine": "from snugllm import LLMEngine",
    "v1.metrics.reader": (
        "from snugllm.engine.stats import Counter, Gauge, Histogram, Metric, Vector"
    ),
    "version": "from snugllm import __version__",
}


class VllmPaths:
    """A finder for the end of `sys.meta_path`, where it is asked only for what has no file."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != "snugllm":
            return None
        is_package = any(each.startswith(f"{inner}.") for each in _SOURCES)
        if not (is_package or inner in _SOURCES):
            return None
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(self.get_code(module.__name__), vars(module))

    def get_code(self, name: str) -> CodeType:
        """`python -m` asks for this."""
        return compile(_SOURCES.get(name.partition(".")[2], ""), name, "exec")
