"""Captures fewer CUDA graphs. A CPU has none, so there it changes nothing."""

from demo import complete, model_argument

from snugllm import LLM
from snugllm.config import CompilationConfig, CompilationMode

llm = LLM(
    model=model_argument("meta-llama/Llama-3.1-8B-Instruct"),
    compilation_config=CompilationConfig(
        mode=CompilationMode.VLLM_COMPILE,
        cudagraph_capture_sizes=[1, 2, 4, 8, 16],
    ),
)
output = complete(llm, "The capital of France is")
