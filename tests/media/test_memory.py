"""Measured memory stays within the plan, and levels off."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.media.samples import clip, noise, numbered, saved, tone, wav

MIB = 1 << 20
ROOT = Path(__file__).parents[2]
SMALL = {"max_model_len": 2048, "max_num_seqs": 2}


def measure(model, batches, placeholder="<image>", modality="image", **arguments):
    job = {"model": model, "arguments": SMALL | arguments, "placeholder": placeholder}
    job |= {"modality": modality, "batches": batches}
    script = [sys.executable, "-m", "tests.media.peak"]
    done = subprocess.run(
        script, input=json.dumps(job, default=str), capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["peak"] <= found["planned"]
    return found


@pytest.fixture(scope="module")
def distinct(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distinct")
    for seed in range(2000):
        noise(seed, 32, 32).save(folder / f"{seed}.bmp")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("cache_gb", [0, 0.05])
def test_2000_distinct_images_level_off(tiny, distinct, cache_gb):
    # One tile of 48 KiB each, so that the cache is full after 1,100 images.
    model = tiny(
        "gemma3", mm_tokens_per_image=4, vision_config={"image_size": 128, "patch_size": 32}
    )
    batches = [distinct[start : start + 200] for start in range(0, 2000, 200)]
    found = measure(model, batches, "<start_of_image>", mm_processor_cache_gb=cache_gb)
    assert (
        0.95 * cache_gb * 2**30 <= found["cached"][-1] <= max(found["cached"]) <= cache_gb * 2**30
    )
    assert found["resident"][-1] - found["resident"][5] < 4 * MIB


def test_photos_are_decoded_one_at_a_time_within_the_budget(tiny, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = saved(noise(0).resize((4032, 3024), Image.Resampling.NEAREST), "JPEG", exif=exif)
    paths = [tmp_path / f"{index}.jpg" for index in range(5)]
    for index, path in enumerate(paths):
        path.write_bytes(photo + bytes([index]))
    found = measure(tiny("internvl"), [paths], memory_budget="220MiB", max_num_seqs=8)
    assert found["planned"] <= 220 * MIB


@pytest.mark.parametrize(
    ("form", "mode", "options"),
    [
        ("WEBP", "RGBA", {"method": 0}),
        ("TIFF", "CMYK", {"compression": "tiff_lzw", "strip_size": 1 << 30}),
        ("JPEG", "CMYK", {"progressive": True}),
        ("PNG", "RGBA", {"compress_level": 1}),
    ],
)
def test_a_hinted_size_holds_in_the_costliest_formats(tiny, tmp_path, form, mode, options):
    picture = noise(0).convert(mode).resize((3000, 2000), Image.Resampling.NEAREST)
    picture.save(path := tmp_path / "picture", form, **options)
    hint = {"image": {"width": 3000, "height": 2000}}
    measure(tiny("internvl"), [[path]], limit_mm_per_prompt=hint, mm_processor_cache_gb=0)


def test_only_the_sampled_frames_of_a_clip_are_held(tiny, tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(clip(numbered(4, 640, 480) * 60))
    limits = {"image": 0, "video": {"width": 640, "height": 480}}
    arguments = {"limit_mm_per_prompt": limits, "mm_processor_cache_gb": 0}
    found = measure(tiny("smolvlm"), [[path]], "<video>", "video", **arguments)
    assert found["planned"] < 240 * 3 * 640 * 480


def test_a_long_recording_takes_no_more_than_a_short_one(tiny, tmp_path):
    short, long = tmp_path / "short.wav", tmp_path / "long.wav"
    short.write_bytes(wav(tone(35)))
    long.write_bytes(wav(tone(300, pitch=441.3)))
    model = tiny("whisper", max_source_positions=1500)
    arguments = {"max_model_len": 64, "mm_processor_cache_gb": 0}
    first, second = (measure(model, [[path]], "", "audio", **arguments) for path in (short, long))
    assert second["peak"] - first["peak"] < 8 * MIB


def test_an_item_past_its_hint_stays_within_the_plan_when_the_cache_is_full(tiny, tmp_path):
    model = tiny(
        "gemma3", mm_tokens_per_image=4, vision_config={"image_size": 512, "patch_size": 32}
    )
    small = [tmp_path / f"{seed}.bmp" for seed in range(70)]
    for seed, path in enumerate(small):
        noise(seed, 32, 32).save(path)
    noise(0, 3600, 2700).save(large := tmp_path / "large.jpg")
    hint = {"image": {"width": 64, "height": 64}}
    arguments = {"limit_mm_per_prompt": hint, "mm_processor_cache_gb": 0.05}
    found = measure(model, [small, [large]], "<start_of_image>", **arguments)
    full, lent = found["cached"]
    assert lent < 12 * MIB < 50 * MIB < full
