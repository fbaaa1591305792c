"""Runs a multimodal model on text alone. Its vision tower is never read."""

from demo import ask, model_argument

from snugllm import LLM

llm = LLM(
    model=model_argument("google/gemma-3-27b-it"),
    limit_mm_per_prompt={"image": 0},
)
output = ask(llm, "What is the capital of France?")
