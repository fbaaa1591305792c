"""Small published models against transformers in float32. They are downloaded on first use."""

from pathlib import Path

import av
import numpy as np
import pytest
import transformers
from PIL import Image, ImageDraw
from transformers.video_utils import VideoMetadata

import snugllm
from snugllm._native import instruction_sets
from tests.models.oracle import (
    assert_agrees,
    engine,
    greedy,
    largest_error,
    reference_logprobs,
    reference_model,
    reference_processor,
)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
WHISPER = "openai/whisper-tiny"
SPEECH = Path(__file__).parent / "speech.flac"
"""Made by espeak-ng."""
SPOKEN = "Good morning. This is a test of the computer."


def red_disc(left):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((left, 150, left + 220, 370), fill="red")
    return image


@pytest.fixture(scope="module")
def smollm():
    return reference_model(SMOLLM)


def complete(dtype):
    with engine(SMOLLM, dtype=dtype) as llm:
        return greedy(llm, "The capital of France is", max_tokens=32, prompt_logprobs=5)


def test_smollm_in_float32(smollm):
    output = complete("float32")
    assert output.outputs[0].text.startswith(" Paris")
    assert_agrees(output, reference_logprobs(smollm, output))


def test_smollm_in_its_default_dtype(smollm):
    output = complete("auto")
    assert largest_error(output, reference_logprobs(smollm, output)) < 0.05


@pytest.mark.skipif("avx512-bf16" not in instruction_sets(), reason="the CPU lacks AVX512-BF16")
def test_smollm_with_activations_in_bfloat16(smollm, monkeypatch):
    exact = complete("auto")
    monkeypatch.setenv("SNUGLLM_CPU_ISA", "avx512-bf16")
    output = complete("auto")
    halved = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="bfloat16")
    expected, theirs = (reference_logprobs(model, output) for model in (smollm, halved))
    their_errors = np.take_along_axis(np.abs(theirs - expected), np.argsort(expected)[:, -5:], 1)
    assert largest_error(output, expected) < their_errors.max()
    assert output.outputs[0].logprobs != exact.outputs[0].logprobs

    # Streamed matrices come in pieces, of which some are too small to be worth rounding for.
    streamed = {"weight_paging": "all", "max_num_batched_tokens": 3, "max_model_len": 448}
    least = snugllm.plan(SMOLLM, device="cpu", max_num_seqs=2, **streamed).start_bytes
    with engine(SMOLLM, dtype="auto", memory_budget=least, **streamed) as llm:
        assert llm.memory_plan.paged_bytes
        paged = greedy(llm, "The capital of France is", max_tokens=4)
    assert paged.outputs[0].logprobs == output.outputs[0].logprobs[:4]


def check_answer(name, output, inputs, word):
    assert list(output.prompt_token_ids) == inputs["input_ids"][0].tolist()
    model = reference_model(name, transformers.AutoModelForImageTextToText)
    assert_agrees(output, reference_logprobs(model, output, **inputs))
    assert word in output.outputs[0].text.lower()


def test_smolvlm_describes_a_picture():
    text = "<|im_start|>User:<image>Describe the shape and its color.<end_of_utterance>\nAssistant:"
    image, options = red_disc(150).resize((400, 300)), {"do_image_splitting": False}
    with engine(SMOLVLM, mm_processor_kwargs=options) as llm:
        prompt = {"prompt": text, "multi_modal_data": {"image": image}}
        output = greedy(llm, prompt, max_tokens=16, ignore_eos=False)
    inputs = reference_processor(SMOLVLM)(text=text, images=[image], return_tensors="pt", **options)
    check_answer(SMOLVLM, output, inputs, "circle")


def test_smolvlm2_describes_a_clip():
    text = "<|im_start|>User: <video>What color is the ball?<end_of_utterance>\nAssistant:"
    frames = np.stack([red_disc(40), red_disc(250)])
    with engine(SMOLVLM2) as llm:
        prompt = {"prompt": text, "multi_modal_data": {"video": frames}}
        output = greedy(llm, prompt, max_tokens=12, ignore_eos=False)
    metadata = VideoMetadata(total_num_frames=2, fps=1, duration=2, frames_indices=[0, 1])
    inputs = reference_processor(SMOLVLM2)(
        text=text, videos=[[frames]], video_metadata=[[metadata]], return_tensors="pt"
    )
    check_answer(SMOLVLM2, output, inputs, "red")


@pytest.fixture(scope="module")
def speech():
    with av.open(SPEECH) as file:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    return samples.astype(np.float32) / 32768


@pytest.fixture(scope="module")
def whisper():
    with engine(WHISPER) as llm:
        yield llm


def transcribe(llm, audio):
    prompt = {"prompt": "", "multi_modal_data": {"audio": audio}}
    return greedy(llm, prompt, max_tokens=60, ignore_eos=False)


def test_whisper_transcribes_speech(whisper, speech):
    output = transcribe(whisper, SPEECH)
    assert output.outputs[0].text.strip() == SPOKEN
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    features = extractor(speech, sampling_rate=16_000, return_tensors="pt")
    model = reference_model(WHISPER, transformers.AutoModelForSpeechSeq2Seq)
    expected = reference_logprobs(model, output, "decoder_input_ids", **features)
    assert_agrees(output, expected)


def test_whisper_hears_past_its_window(whisper, speech):
    samples = np.concatenate([speech, np.zeros(27 * 16_000, np.float32), speech])
    text = transcribe(whisper, (samples, 16_000)).outputs[0].text
    assert text.lower().count("good morning") == 2
