"""The tower and processor of Qwen3-VL and Qwen3.5, from raw media to transformers' logprobs."""

import numpy as np
import pytest
from transformers.video_utils import VideoMetadata

from snugllm import SamplingParams
from snugllm.config import EngineArgs, load_model_config
from snugllm.media.processors import load_processor
from snugllm.media.processors.interface import Header
from tests.models.oracle import assert_agrees, engine, reference_processor
from tests.models.samples import clip, picture
from tests.models.test_media_families import (
    QWEN_IMAGE,
    QWEN_VIDEO,
    expect,
    run,
    saved_anew,
    vision_model,
)

FAMILIES = ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]


@pytest.mark.parametrize("family", FAMILIES)
def test_images_and_video_in_both_layouts_on_both_backends(tiny, tmp_path, family):
    folder, frames, images = tiny(family), clip(160, 96, 5), [picture(300, 140), picture(50, 90)]
    text = f"{QWEN_IMAGE} See {QWEN_VIDEO} then {QWEN_IMAGE} What changed?"
    request = (text, {"video": frames, "image": images}, {"fps": 0.7})
    model, processor = vision_model(folder), reference_processor(folder)
    metadata = VideoMetadata(total_num_frames=5, fps=0.7, frames_indices=list(range(5)))
    inputs = processor(
        text=text,
        images=images,
        videos=[frames],
        video_metadata=[metadata],
        do_sample_frames=False,
        return_tensors="pt",
    )
    expected = expect(model, run(folder, *request), inputs)
    assert_agrees(run(folder, *request, backend="torch"), expected)
    assert_agrees(run(saved_anew(model, processor, tmp_path), *request), expected)


def test_chat_gives_the_prompt_of_transformers(tiny):
    image, question = picture(200, 50), {"type": "text", "text": "What is this?"}
    ours = [{"role": "user", "content": [{"type": "image_pil", "image_pil": image}, question]}]
    theirs = [{"role": "user", "content": [{"type": "image", "image": image}, question]}]
    with engine(tiny("qwen3_vl")) as llm:
        [output] = llm.chat(ours, SamplingParams(max_tokens=1), use_tqdm=False)
    expected = reference_processor(tiny("qwen3_vl")).apply_chat_template(
        theirs, add_generation_prompt=True, tokenize=True
    )
    assert list(output.prompt_token_ids) == list(expected[0])


@pytest.mark.parametrize(
    ("width", "height", "total", "fps", "most"),
    [
        (100, 70, 50, 10.0, 25165824),
        (333, 210, 37, 7.5, 200_000),
        (20, 45, 3, 30.0, 25165824),
        (1400, 900, 4, 1.0, 25165824),
        (90, 40, 400, 5.0, 100_000),
    ],
)
def test_a_clip_is_sampled_sized_and_timed_as_by_transformers(
    tiny, width, height, total, fps, most
):
    folder, size = tiny("qwen3_vl"), {"shortest_edge": 16384, "longest_edge": most}
    ours = load_processor(load_model_config(EngineArgs(model=str(folder))))
    options = ours.defaults("video") | {"size": size}
    layout = ours.layout(Header("video", width, height, total, fps), options)
    theirs = reference_processor(folder)
    theirs.video_processor.max_frames = 32
    inputs = theirs(
        text=QWEN_VIDEO,
        videos=[np.zeros((total, height, width, 3), np.uint8)],
        video_metadata=[VideoMetadata(total_num_frames=total, fps=fps)],
        videos_kwargs={"size": size, "cap_pixels_per_frame": width > 1000},
    )
    _, rows, columns = inputs["video_grid_thw"][0].tolist()
    assert layout.frame_size == (16 * columns, 16 * rows)
    assert layout.text == theirs.tokenizer.decode(inputs["input_ids"][0])
    largest = ours.layout(ours.largest("video", options), options)
    assert layout.slices[0].num_embeddings <= largest.slices[0].num_embeddings
