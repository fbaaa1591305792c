"""Plans for the sizes that are expected, rather than for the largest that the model takes."""

from demo import ask, model_argument, picture

from snugllm import LLM

llm = LLM(
    model=model_argument("Qwen/Qwen2.5-VL-3B-Instruct"),
    limit_mm_per_prompt={
        "image": {"count": 5, "width": 512, "height": 512},
        "video": {"count": 1, "num_frames": 32, "width": 640, "height": 640},
    },
)
output = ask(llm, "What is this?", picture(512, 512))
