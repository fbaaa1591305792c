"""Cuts InternVL's pictures into at most 4 tiles, where the default is 12."""

from demo import ask, model_argument, picture

from snugllm import LLM

llm = LLM(
    model=model_argument("OpenGVLab/InternVL2-2B"),
    mm_processor_kwargs={"max_dynamic_patch": 4},
)
output = ask(llm, "What is this?", picture(1600, 1200))
