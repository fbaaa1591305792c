"""Splits a model over two GPUs, or two processes on a CPU. Needs the `torch` extra."""

from demo import complete, model_argument

from snugllm import LLM

llm = LLM(model=model_argument("ibm-granite/granite-3.1-8b-instruct"), tensor_parallel_size=2)
output = complete(llm, "The capital of France is")
