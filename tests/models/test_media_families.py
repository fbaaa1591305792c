"""Each multimodal family against transformers, from raw media to logprobs."""

import shutil

import pytest
import transformers
from transformers.video_utils import VideoMetadata

from snugllm import SamplingParams
from tests.models.oracle import (
    assert_agrees,
    engine,
    greedy,
    reference_logprobs,
    reference_model,
    reference_processor,
)
from tests.models.samples import clip, picture, sound

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
GERMAN = "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
TWO_PICTURES = [picture(200, 140), picture(50, 90)]
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 60}
IMAGE_CASES = {
    "idefics3": ("idefics3", "See <image> and<image>.", {"do_image_splitting": False}),
    "smolvlm": ("smolvlm", "See <image> and<image>.", {"size": {"longest_edge": 128}}),
    "gemma3": ("gemma3", "See\n<start_of_image>\nand <start_of_image>.", {}),
    "gemma3-crops": ("gemma3", "See <start_of_image><start_of_image> here.", PAN_AND_SCAN),
    "qwen2_5_vl": ("qwen2_5_vl", f"See {QWEN_IMAGE} and {QWEN_IMAGE} here.", {}),
}


def vision_model(folder):
    return reference_model(folder, transformers.AutoModelForImageTextToText)


def run(folder, text, data, options=None, **arguments):
    prompt = {"prompt": text, "multi_modal_data": data, "mm_processor_kwargs": options or {}}
    with engine(folder, **arguments) as llm:
        return greedy(llm, prompt, prompt_logprobs=3)


def expect(model, output, inputs):
    assert list(output.prompt_token_ids) == inputs["input_ids"][0].tolist()
    expected = reference_logprobs(model, output, **inputs)
    assert_agrees(output, expected)
    return expected


def saved_anew(model, processor, folder):
    """With the config, tensor names and processor files of transformers 5."""
    model.save_pretrained(folder, save_original_format=False)
    processor.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("case", IMAGE_CASES)
def test_images(tiny, tmp_path, case):
    family, text, options = IMAGE_CASES[case]
    model, processor = vision_model(tiny(family)), reference_processor(tiny(family))
    output = run(tiny(family), text, {"image": TWO_PICTURES}, options)
    inputs = processor(text=text, images=TWO_PICTURES, return_tensors="pt", **options)
    expected = expect(model, output, inputs)
    again = run(saved_anew(model, processor, tmp_path), text, {"image": TWO_PICTURES}, options)
    assert_agrees(again, expected)


def test_fuyu(tiny, tmp_path):
    model = vision_model(tiny("fuyu"))
    processor = transformers.AutoProcessor.from_pretrained(tiny("fuyu"))
    text, image = "What is this?\n", picture(200, 140)
    output = run(tiny("fuyu"), text, {"image": image})
    expected = expect(model, output, processor(text=text, images=[image], return_tensors="pt"))
    assert_agrees(run(saved_anew(model, processor, tmp_path), text, {"image": image}), expected)


@pytest.mark.parametrize("fps", [0.7, 8.0])
def test_qwen_video_beside_an_image(tiny, fps):
    folder, frames, image = tiny("qwen2_5_vl"), clip(140, 84, 5), picture(70, 70)
    text = f"{QWEN_VIDEO} then {QWEN_IMAGE} What changed?"
    output = run(folder, text, {"video": frames, "image": image}, {"fps": fps})
    metadata = VideoMetadata(total_num_frames=5, fps=fps, frames_indices=list(range(5)))
    inputs = reference_processor(folder)(
        text=text, images=[image], videos=[frames], video_metadata=[metadata], return_tensors="pt"
    )
    expect(vision_model(folder), output, inputs)


def test_smolvlm_video(tiny):
    folder, frames, text = tiny("smolvlm"), clip(64, 64, 3), "Watch <video> What changed?"
    output = run(folder, text, {"video": frames})
    metadata = VideoMetadata(total_num_frames=3, fps=1, duration=3, frames_indices=[0, 1, 2])
    inputs = reference_processor(folder)(
        text=text, videos=[[frames]], video_metadata=[[metadata]], return_tensors="pt"
    )
    expect(vision_model(folder), output, inputs)


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "qwen2_5_vl"])
def test_chat_gives_the_prompt_of_transformers(tiny, family):
    image, question = picture(200, 50), {"type": "text", "text": "What is this?"}
    ours = [{"role": "user", "content": [{"type": "image_pil", "image_pil": image}, question]}]
    theirs = [{"role": "user", "content": [{"type": "image", "image": image}, question]}]
    with engine(tiny(family)) as llm:
        [output] = llm.chat(ours, SamplingParams(max_tokens=1), use_tqdm=False)
    expected = reference_processor(tiny(family)).apply_chat_template(
        theirs, add_generation_prompt=True, tokenize=True
    )
    assert list(output.prompt_token_ids) == list(expected[0])


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "qwen2_5_vl", "fuyu"])
def test_text_alone_with_no_encoder(tiny, family):
    text = "The rain in the hills is cold, and the sea under it is calm and dull."
    with engine(tiny(family), language_model_only=True) as llm:
        output = greedy(llm, text, prompt_logprobs=3)
    assert_agrees(output, reference_logprobs(vision_model(tiny(family)), output))


def test_whisper(tiny, tmp_path):
    folder, samples = tiny("whisper"), sound(21_000)
    model = reference_model(folder, transformers.AutoModelForSpeechSeq2Seq)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    output = run(folder, GERMAN, {"audio": (samples, 16_000)})
    assert list(output.prompt_token_ids) == [1, 4, 5, 7]
    features = extractor(samples, sampling_rate=16_000, return_tensors="pt")
    expected = reference_logprobs(model, output, "decoder_input_ids", **features)
    assert_agrees(output, expected)

    for path in folder.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    again = run(saved_anew(model, extractor, tmp_path), GERMAN, {"audio": (samples, 16_000)})
    assert_agrees(again, expected)
