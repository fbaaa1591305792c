"""Scales Qwen's pictures down further than the default of 1280 * 28 * 28 pixels."""

from demo import ask, model_argument, picture

from snugllm import LLM

llm = LLM(
    model=model_argument("Qwen/Qwen2.5-VL-3B-Instruct"),
    mm_processor_kwargs={"max_pixels": 768 * 768},
)
output = ask(llm, "What is this?", picture(1600, 1200))
