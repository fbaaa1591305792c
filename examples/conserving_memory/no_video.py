"""Takes images, and reserves nothing for video."""

from demo import ask, model_argument, picture

from snugllm import LLM

llm = LLM(
    model=model_argument("Qwen/Qwen2.5-VL-3B-Instruct"),
    limit_mm_per_prompt={"video": 0},
)
output = ask(llm, "What is this?", picture(448, 336))
