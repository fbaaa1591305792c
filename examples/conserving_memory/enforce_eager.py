"""Captures no CUDA graphs at all. A CPU has none, so there it changes nothing."""

from demo import complete, model_argument

from snugllm import LLM

llm = LLM(model=model_argument("meta-llama/Llama-3.1-8B-Instruct"), enforce_eager=True)
output = complete(llm, "The capital of France is")
