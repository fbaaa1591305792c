"""Each family's preprocessing against that of transformers."""

import numpy as np
import pytest
import transformers
from num2words import num2words
from PIL import Image
from transformers.video_utils import VideoMetadata

from snugllm.config import EngineArgs, load_model_config
from snugllm.errors import RequestError
from snugllm.media.processors import load_processor
from snugllm.media.processors.interface import Header
from snugllm.models import build_model
from tests.checkpoints import FULL_SIZE
from tests.models.oracle import reference_processor
from tests.models.samples import clip, picture, sound

SIZES = [(1, 1), (64, 64), (97, 61), (61, 97), (333, 250), (40, 700), (513, 3)]
IMAGE_FAMILIES = ["smolvlm", "gemma3", "qwen2_5_vl", "qwen3_vl", "internvl", "fuyu"]
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 30}


def config_of(folder):
    return load_model_config(EngineArgs(model=str(folder)))


def lay_out(folder, header, **options):
    processor = load_processor(config_of(folder))
    return processor.layout(header, {**processor.defaults(header.modality), **options})


def process(folder, header, decoded, **options):
    """The layout, and the encoder's inputs for each slice."""
    processor, layout = load_processor(config_of(folder)), lay_out(folder, header, **options)
    payload = np.full(layout.payload_shape, 77, layout.payload_type)
    processor.preprocess(layout, decoded, payload)
    return layout, [processor.encoder_inputs(layout, payload, i) for i in range(len(layout.slices))]


def process_image(folder, image, **options):
    return process(folder, Header("image", *image.size), iter([image]), **options)


def tile_patches(tiles, patch=8):
    """`[tiles, 3, height, width]` as the rows that a convolution of that stride sees."""
    count, _, side, _ = tiles.shape
    grid = np.asarray(tiles).reshape(count, 3, side // patch, patch, side // patch, patch)
    return grid.transpose(0, 2, 4, 1, 3, 5).reshape(count, -1, 3 * patch * patch)


def assert_pixels(actual, expected, atol=1e-5):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), atol=atol, rtol=0)


def qwen_patches(slices):
    """In the order of transformers, which sorts them into windows later."""
    return np.concatenate([each["pixels"][each["blocks"].ravel()] for each in slices])


@pytest.mark.parametrize(
    "options", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 150}}]
)
def test_smolvlm_images(tiny, options):
    reference = reference_processor(tiny("smolvlm"))
    for size in SIZES:
        layout, slices = process_image(tiny("smolvlm"), picture(*size), **options)
        expected = reference(text="<image>", images=[picture(*size)], **options)
        assert reference.tokenizer.encode(layout.text) == list(expected["input_ids"][0])
        tiles = np.asarray(expected["pixel_values"][0])
        assert_pixels([each["pixels"] for each in slices], tile_patches(tiles))


@pytest.mark.parametrize(("total", "fps"), [(1, 30), (50, 25), (299, 29.97), (4000, 24)])
def test_smolvlm_samples_and_captions_frames(tiny, total, fps):
    reference = transformers.AutoProcessor.from_pretrained(tiny("smolvlm"))
    metadata = VideoMetadata(total_num_frames=total, fps=fps, duration=total / fps)
    metadata.frames_indices = reference.video_processor.sample_frames(metadata).tolist()
    layout = lay_out(tiny("smolvlm"), Header("video", 80, 60, total, fps))
    assert list(layout.frames) == metadata.frames_indices
    assert layout.text == reference.replace_video_token({"video_metadata": [metadata]}, 0)


def test_smolvlm_spells_every_frame_count(tiny):
    processor = load_processor(config_of(tiny("smolvlm")))
    for count in [*range(1, 130), 300, 415, 999]:
        layout = processor.layout(Header("video", 8, 8, count), processor.defaults("video"))
        assert f"series of {num2words(count)} frames" in layout.text


@pytest.mark.parametrize(
    "options", [{}, PAN_AND_SCAN, {**PAN_AND_SCAN, "pan_and_scan_max_num_crops": 3}]
)
def test_gemma_images(tiny, options):
    reference = reference_processor(tiny("gemma3"))
    for size in SIZES:
        layout, slices = process_image(tiny("gemma3"), picture(*size), **options)
        expected = reference(text="<start_of_image>", images=[picture(*size)], **options)
        assert reference.tokenizer.encode(layout.text) == list(expected["input_ids"][0])
        tiles = np.asarray(expected["pixel_values"])
        assert_pixels([each["pixels"] for each in slices], tile_patches(tiles))


@pytest.mark.parametrize(("least", "most"), [(3136, 1003520), (3136, 50000), (80000, 400000)])
def test_qwen_images(tiny, least, most):
    reference = transformers.Qwen2VLImageProcessorPil(min_pixels=least, max_pixels=most)
    for size in [*SIZES, (42, 70)]:
        image = picture(*size)
        _, slices = process_image(tiny("qwen2_5_vl"), image, min_pixels=least, max_pixels=most)
        assert_pixels(qwen_patches(slices), reference(images=[image])["pixel_values"])


def test_qwen_video_repeats_an_odd_last_frame(tiny):
    frames = clip(140, 84, 3)
    decoded = map(Image.fromarray, frames)
    _, slices = process(tiny("qwen2_5_vl"), Header("video", 140, 84, 3), decoded)
    reference = transformers.AutoVideoProcessor.from_pretrained(tiny("qwen2_5_vl"))
    assert_pixels(qwen_patches(slices), reference(videos=[frames])["pixel_values_videos"])


@pytest.mark.parametrize(("total", "fps", "wanted"), [(90, 30, 2), (20, 25, 1), (9000, 24, 2)])
def test_qwen_samples_frames(tiny, total, fps, wanted):
    metadata = VideoMetadata(total_num_frames=total, fps=fps)
    reference = transformers.Qwen2VLVideoProcessor()
    expected = reference.sample_frames(metadata, fps=wanted, max_frames=32).tolist()
    layout = lay_out(tiny("qwen2_5_vl"), Header("video", 56, 56, total, fps), fps=wanted)
    assert list(layout.frames) == expected


def test_qwen_refuses_a_video_of_millions_of_tokens_before_laying_it_out(tiny):
    with pytest.raises(RequestError, match="lower max_pixels or max_frames"):
        lay_out(tiny("qwen2_5_vl"), Header("video", 64, 64, 768), min_pixels=1 << 26)


def test_qwen_keeps_a_phone_photo_small_by_default(tiny):
    assert lay_out(tiny("qwen2_5_vl"), Header("image", 4032, 3024)).num_embeddings == 41 * 30


@pytest.mark.parametrize(("fewest", "most"), [(1, 12), (1, 4), (3, 6)])
def test_internvl_images(tiny, fewest, most):
    reference = transformers.GotOcr2ImageProcessorPil(
        size={"height": 64, "width": 64},
        image_mean=transformers.image_utils.IMAGENET_DEFAULT_MEAN,
        image_std=transformers.image_utils.IMAGENET_DEFAULT_STD,
        crop_to_patches=True,
        min_patches=fewest,
        max_patches=most,
    )
    options = {"min_dynamic_patch": fewest, "max_dynamic_patch": most}
    for size in [*SIZES, (200, 200)]:
        _, slices = process_image(tiny("internvl"), picture(*size), **options)
        tiles = np.asarray(reference(images=[picture(*size)])["pixel_values"])
        assert_pixels([each["pixels"][1:] for each in slices], tile_patches(tiles))


def test_internvl_v1_reads_its_blocks_column_by_column(tiny):
    _, [by_row] = process_image(tiny("internvl"), picture(64, 64))
    _, [by_column] = process_image(tiny("internvl", ps_version="v1"), picture(64, 64))
    assert by_row["blocks"][:2].tolist() == [[1, 2, 9, 10], [3, 4, 11, 12]]
    assert by_column["blocks"][:2].tolist() == [[1, 2, 9, 10], [17, 18, 25, 26]]


def test_fuyu_images(tiny):
    reference = transformers.AutoProcessor.from_pretrained(tiny("fuyu"))
    # The reference shrinks with torchvision, which may round a pixel the other way.
    for size, atol in [((31, 59), 1e-5), ((333, 250), 1e-5), ((2000, 410), 2.01 / 255)]:
        _, slices = process_image(tiny("fuyu"), picture(*size))
        expected = reference(text="Hi", images=[picture(*size)])["image_patches"]
        assert_pixels(
            np.concatenate([each["pixels"] for each in slices]), expected.reshape(-1, 2700), atol
        )


@pytest.mark.parametrize("num_samples", [1, 159, 7777, 31_700, 31_900, 32_000])
def test_whisper_spectrogram(tiny, num_samples):
    samples = sound(num_samples)
    _, [inputs] = process(tiny("whisper"), Header("audio", num_samples=num_samples), samples)
    reference = transformers.AutoFeatureExtractor.from_pretrained(tiny("whisper"))
    expected = reference(samples, sampling_rate=16_000)["input_features"][0].T
    assert_pixels(inputs["mel"][:, 1::3], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in IMAGE_FAMILIES),
        ("smolvlm", {"size": {"longest_edge": 130}}),
        ("gemma3", PAN_AND_SCAN),
        ("qwen2_5_vl", {"max_pixels": 784 * 5}),
        ("qwen2_5_vl", {"max_pixels": 784 * 211}),
        ("qwen2_5_vl", {"min_pixels": 200_000, "max_pixels": 200_000}),
        ("internvl", {"max_dynamic_patch": 7}),
        ("fuyu", {"size": {"width": 100, "height": 77}}),
    ],
)
def test_no_picture_has_more_tokens_than_the_largest(tiny, family, options):
    processor = load_processor(config_of(tiny(family)))
    options = {**processor.defaults("image"), **options}
    most = processor.layout(processor.largest("image", options), options).num_embeddings
    sides = np.exp(np.random.default_rng(0).uniform(0, 9, (400, 2))).astype(int).tolist()
    for width, height in (each for each in sides if max(each) <= 200 * min(each)):
        assert 0 < processor.layout(Header("image", width, height), options).num_embeddings <= most


@pytest.mark.parametrize("family", [*IMAGE_FAMILIES, "whisper"])
def test_slices_declare_the_rows_of_their_inputs(tiny, family):
    if family == "whisper":
        layout, slices = process(tiny(family), Header("audio", num_samples=900), sound(900))
    else:
        layout, slices = process_image(tiny(family), picture(333, 250))
    model = build_model(config_of(tiny(family)), modalities=frozenset({"image", "audio"}))
    for each, inputs in zip(layout.slices, slices, strict=True):
        program = model.encoders[each.encoder]
        declared = {**program.float_inputs, **program.index_inputs}
        assert set(declared) - {"slots.1"} == set(inputs)
        for name, array in inputs.items():
            rows, width = each.num_rows[declared[name].rows.name], declared[name].width
            assert array.shape == ((rows, width) if width > 1 else (rows,))
            assert array.dtype == (np.float32 if name in program.float_inputs else np.int32)
            assert array.flags.c_contiguous


@pytest.mark.parametrize(
    ("model", "options", "num_tokens"),
    [
        ("Qwen2.5-VL-3B-Instruct", {}, 1280),
        ("Qwen2.5-VL-3B-Instruct", {"max_pixels": 768 * 768}, 752),
        ("InternVL2-2B", {}, 3328),
        ("InternVL2-2B", {"max_dynamic_patch": 4}, 1280),
        ("InternVL2-2B", {"dynamic_image_size": False}, 256),
        ("gemma-3-27b-it", {}, 256),
        ("gemma-3-27b-it", {"do_pan_and_scan": True}, 1280),
        ("fuyu-8b", {}, 2304),
    ],
)
def test_largest_picture_at_full_size(model, options, num_tokens):
    processor = load_processor(config_of(FULL_SIZE / model))
    options = {**processor.defaults("image"), **options}
    layout = processor.layout(processor.largest("image", options), options)
    assert layout.num_embeddings == num_tokens


@pytest.mark.parametrize(
    ("family", "size", "options", "message"),
    [
        ("qwen2_5_vl", (4020, 20), {}, "Crop or pad"),
        ("qwen2_5_vl", (64, 64), {"max_pixels": 100}, "max_pixels must be a whole number from 784"),
        ("qwen2_5_vl", (64, 64), {"min_pixels": 9000, "max_pixels": 8000}, "must not pass"),
        ("internvl", (64, 64), {"min_dynamic_patch": 5, "max_dynamic_patch": 4}, "must not pass"),
        ("internvl", (64, 64), {"max_dynamic_patch": 10**9}, "from 1 to 256"),
        ("internvl", (64, 64), {"max_dynamic_patch": 2.5}, "whole number"),
        ("smolvlm", (64, 64), {"size": {"longest_edge": 10**6}}, "longest_edge"),
        ("gemma3", (64, 64), {"pan_and_scan_max_num_crops": 10**6}, "max_num_crops"),
        ("fuyu", (64, 64), {"patch_size": {"height": 20, "width": 20}}, "the weights fix"),
    ],
)
def test_refusals_name_the_cause(tiny, family, size, options, message):
    with pytest.raises(RequestError, match=message):
        lay_out(tiny(family), Header("image", *size), **options)
