"""What the examples share: the model argument, sample media, and one question."""

import argparse

import numpy as np
from PIL import Image, ImageDraw

from snugllm import LLM, RequestOutput, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=24)


def model_argument(default: str) -> str:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default=default, help="a hub id or a folder")
    return str(parser.parse_args().model)


def picture(width: int, height: int, position: float = 0.5) -> Image.Image:
    """A red ball on a blue ground. `position` moves it from left to right."""
    image = Image.new("RGB", (width, height), "skyblue")
    ImageDraw.Draw(image).circle((width * position, height / 2), height / 4, "red")
    return image


def clip(width: int, height: int, num_frames: int) -> np.ndarray:
    return np.stack([picture(width, height, index / num_frames) for index in range(num_frames)])


def complete(llm: LLM, prompt: str) -> RequestOutput:
    return _show(llm, llm.generate(prompt, GREEDY)[0])


def ask(llm: LLM, question: str, *media: Image.Image | np.ndarray) -> RequestOutput:
    parts: list[dict[str, object]] = []
    for item in media:
        kind = "image_pil" if isinstance(item, Image.Image) else "video"
        parts.append({"type": kind, kind: item})
    parts.append({"type": "text", "text": question})
    return _show(llm, llm.chat([{"role": "user", "content": parts}], GREEDY)[0])


def _show(llm: LLM, output: RequestOutput) -> RequestOutput:
    print(f"Planned peak: {llm.memory_plan.peak_bytes / 2**20:,.0f} MiB")
    print(f"Prompt tokens: {len(output.prompt_token_ids)}")
    print(f"Answer: {output.outputs[0].text!r}")
    return output
