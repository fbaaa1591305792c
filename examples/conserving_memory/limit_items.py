"""Allows three images and one video in a prompt."""

from demo import ask, clip, model_argument, picture

from snugllm import LLM

llm = LLM(
    model=model_argument("Qwen/Qwen2.5-VL-3B-Instruct"),
    limit_mm_per_prompt={"image": 3, "video": 1},
)
output = ask(llm, "What do these have in common?", picture(448, 336), clip(224, 168, 4))
