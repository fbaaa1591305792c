"""Counts, size hints and processor options, in the plan and in requests."""

import json
import re
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from snugllm import LLM, plan
from snugllm.config.multimodal import MediaLimit, parse_limits
from snugllm.errors import ConfigError, RequestError
from tests.checkpoints import FULL_SIZE
from tests.media.asking import answer, answers, count_work, generate, prompt
from tests.media.samples import clip, noise, numbered, saved

QWEN = "qwen2_5_vl"


def test_counts_and_hints_may_mix():
    limits = parse_limits({"image": 5, "video": {"num_frames": 8, "width": 64}})
    assert limits == {
        "image": MediaLimit(5),
        "video": MediaLimit(999, width=64, num_frames=8),
        "audio": MediaLimit(999),
    }
    assert parse_limits({"image": {"count": 5}})["image"] == limits["image"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"limit_mm_per_prompt": {"images": 2}}, "Did you mean 'image'"),
        ({"limit_mm_per_prompt": {"image": {"widht": 2}}}, "Did you mean 'width'"),
        ({"limit_mm_per_prompt": {"image": {"num_frames": 2}}}, "no key 'num_frames'"),
        ({"limit_mm_per_prompt": {"image": -1}}, "whole number from 0"),
        ({"limit_mm_per_prompt": {"image": True}}, "whole number from 0"),
        ({"limit_mm_per_prompt": {"image": {"width": 0}}}, "whole number from 1"),
        ({"limit_mm_per_prompt": {"image": {"width": 1, "height": 900}}}, "size hint"),
        ({"mm_processor_cache_gb": -1}, "mm_processor_cache_gb"),
        ({"mm_processor_kwargs": {"max_pixel": 9}}, "Did you mean 'max_pixels'"),
        ({"mm_processor_kwargs": {"max_dynamic_patch": 4}}, "no key 'max_dynamic_patch'"),
        ({"mm_processor_kwargs": {"images_kwargs": {"fps": 1}}}, "no key 'fps'"),
        ({"mm_processor_kwargs": {"size": {"longest": 1}}}, "Did you mean 'longest_edge'"),
        ({"mm_processor_kwargs": {"max_pixels": "many"}}, "positive number"),
        ({"mm_processor_kwargs": {"max_pixels": {"a": 1}}}, "max_pixels"),
        ({"mm_processor_kwargs": {"fps": float("nan")}}, "positive number"),
        ({"mm_processor_kwargs": {"min_pixels": 9000, "max_pixels": 4000}}, "must not pass"),
        ({"media_io_kwargs": {"video": {"frames": 4}}}, "Did you mean 'num_frames'"),
        ({"media_io_kwargs": {"image": {"rgba_background_color": "red"}}}, "three numbers"),
    ],
)
def test_bad_arguments_are_named(tiny, arguments, message):
    with pytest.raises(ConfigError, match=message):
        plan(tiny(QWEN), **arguments)


def test_a_request_is_refused_before_anything_is_decoded(start, monkeypatch):
    llm = start(QWEN, limit_mm_per_prompt={"image": 10}, max_model_len=2048)
    assert answers(llm, prompt(QWEN, *(noise(seed) for seed in range(10))))
    work = count_work(llm, monkeypatch)
    with pytest.raises(RequestError, match=r"2048 tokens.* take 12800 \(1280, 1280, "):
        generate(llm, prompt(QWEN, *[saved(noise(0, 1120, 896), "JPEG")] * 10))
    with pytest.raises(RequestError, match=r"At most 10 image.*limit_mm_per_prompt") as caught:
        generate(llm, prompt(QWEN, *[b"never opened"] * 11))
    assert caught.value.param == "image"
    with pytest.raises(RequestError, match="2048 tokens"):
        generate(llm, prompt(QWEN, noise(0), text="word " * 100_000))
    with pytest.raises(RequestError, match="Did you mean 'max_pixels'"):
        generate(llm, prompt(QWEN, noise(0), mm_processor_kwargs={"maxpixels": 9}))
    with pytest.raises(RequestError, match="Did you mean 'image'"):
        generate(llm, {"prompt": "?", "multi_modal_data": {"images": [noise(0)]}})
    assert not work


def test_the_models_own_limit_holds(start):
    with pytest.raises(RequestError, match="itself takes at most 1"):
        generate(
            start("fuyu", limit_mm_per_prompt={"image": 5}), prompt("fuyu", noise(0), noise(1))
        )


@pytest.mark.parametrize(
    ("family", "larger", "smaller"),
    [
        (QWEN, {}, {"max_pixels": 112 * 112}),
        (QWEN, {"min_pixels": 2_000_000}, {}),
        ("internvl", {}, {"max_dynamic_patch": 1}),
        ("internvl", {"min_dynamic_patch": 16, "max_dynamic_patch": 16}, {}),
        ("gemma3", {"do_pan_and_scan": True}, {}),
        ("smolvlm", {}, {"do_image_splitting": False}),
        ("smolvlm", {}, {"size": {"longest_edge": 128}}),
    ],
)
def test_options_shrink_both_the_input_and_the_plan(start, family, larger, smaller):
    tokens, planned = [], []
    for options in (larger, smaller):
        llm = start(family, mm_processor_kwargs=options, mm_processor_cache_gb=0)
        planned.append(llm.memory_plan)
        if options.get("min_pixels"):
            tokens.append(llm.memory_plan.media.limits[0].max_tokens)
            continue
        [output] = generate(llm, prompt(family, noise(0, 640, 260)))
        tokens.append(len(output.prompt_token_ids))
        by_request = prompt(family, noise(0, 640, 260), mm_processor_kwargs=options)
        assert answers(start(family), by_request) == [answer(output)]
    assert tokens[0] > tokens[1]
    assert planned[0].media_bytes > planned[1].media_bytes


def test_a_request_wins_over_the_engine_and_a_scope_over_a_plain_key(start):
    cells = [count * 28 * 28 for count in (4, 9, 16, 25)]
    engine = {"max_pixels": cells[2], "images_kwargs": {"max_pixels": cells[3]}}
    llm, pad = start(QWEN, mm_processor_kwargs=engine), "<|image_pad|>"
    requests = [
        {},
        {"max_pixels": cells[1]},
        {"max_pixels": cells[1], "images_kwargs": {"max_pixels": cells[0]}},
    ]
    outputs = generate(
        llm, [prompt(QWEN, noise(0, 280, 280), mm_processor_kwargs=each) for each in requests]
    )
    pad_id = llm.get_tokenizer().token_to_id(pad)
    assert [each.prompt_token_ids.count(pad_id) for each in outputs] == [25, 9, 4]


def cures(error):
    """The engine arguments that a refusal suggests."""
    found = re.findall(r"(limit_mm_per_prompt|mm_processor_cache_gb)=(\{.*\}|[\d.]*\d)", str(error))
    assert found, error
    return [{name: json.loads(value)} for name, value in found]


@pytest.mark.parametrize("family", [QWEN, "internvl"])
def test_an_item_past_its_hint_is_served_or_refused_with_advice_that_works(start, family):
    hint = {"image": {"width": 512, "height": 512}, "video": 0}
    arguments = {"limit_mm_per_prompt": hint, "mm_processor_cache_gb": 0}
    tight, roomy = start(family, **arguments), start(family, limit_mm_per_prompt=hint)
    refused = []
    for size in [(512, 512), (128, 2048), (867, 6771)]:
        asked = prompt(family, saved(noise(0, *size), "JPEG"))
        expected = answers(roomy, asked)
        try:
            assert answers(tight, asked) == expected
        except RequestError as error:
            refused.append(size)
            for cure in cures(error):
                assert answers(start(family, **arguments | cure), asked) == expected
    assert (512, 512) not in refused
    assert (867, 6771) in refused


def test_a_clip_past_its_hint_is_refused_with_advice_that_works(start):
    hint = {"image": 0, "video": {"num_frames": 2, "width": 56, "height": 56}}
    arguments = {"limit_mm_per_prompt": hint, "mm_processor_cache_gb": 0}
    asked = {"prompt": "<|video_pad|>", "multi_modal_data": {"video": clip(numbered(8, 320, 240))}}
    with pytest.raises(RequestError, match="at 320x240") as caught:
        generate(start(QWEN, **arguments), asked)
    for cure in cures(caught.value):
        assert answers(start(QWEN, **arguments | cure), asked)


def test_a_larger_item_evicts_the_cache_to_make_its_room(start):
    hint = {"image": {"width": 448, "height": 448}}
    large = prompt("internvl", saved(noise(0, 2000, 1500), "JPEG"))
    with pytest.raises(RequestError) as caught:
        generate(start("internvl", limit_mm_per_prompt=hint, mm_processor_cache_gb=0), large)
    llm = start("internvl", limit_mm_per_prompt=hint, **cures(caught.value)[-1])
    generate(llm, [prompt("internvl", noise(seed, 400, 300)) for seed in range(12)])
    assert llm.memory_usage()["mm_processor_cache_bytes"] > 1.5 * 2**20
    assert answers(llm, large)
    assert llm.memory_usage()["mm_processor_cache_bytes"] < 1.1 * 2**20


@pytest.mark.parametrize(
    "off", [{"limit_mm_per_prompt": {"image": 0, "video": 0}}, {"language_model_only": True}]
)
def test_with_every_limit_at_0_the_encoder_is_never_read(start, tiny, tmp_path, off):
    folder = shutil.copytree(tiny(QWEN), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    text = {name: each for name, each in tensors.items() if not name.startswith("visual.")}
    assert len(text) < len(tensors)
    save_file(text, folder / "model.safetensors")
    with LLM(folder, **off) as llm:
        assert llm.memory_plan.media_bytes == 0
        assert answers(llm, "Hello") == answers(start(QWEN), "Hello")


@pytest.mark.parametrize(
    ("model", "arguments", "tokens"),
    [
        ("Qwen2.5-VL-3B-Instruct", {"mm_processor_kwargs": {"max_pixels": 768 * 768}}, (1280, 752)),
        (
            "Qwen2.5-VL-3B-Instruct",
            {"limit_mm_per_prompt": {"image": {"width": 512, "height": 512}, "video": 0}},
            (1280, 324),
        ),
        ("InternVL2-2B", {"mm_processor_kwargs": {"max_dynamic_patch": 4}}, (3328, 1280)),
        ("fuyu-8b", {"max_model_len": 2048, "max_num_seqs": 2}, (2304, 2048)),
        ("gemma-3-27b-it", {"limit_mm_per_prompt": {"image": 0}}, (256, None)),
    ],
)
def test_plans_of_the_full_size_models(model, arguments, tokens):
    machine = {
        "memory_budget": "200GiB",
        "kv_cache_memory_bytes": 16 << 30,
        "mm_processor_cache_gb": 0,
    }
    before, after = (plan(FULL_SIZE / model, **machine, **each) for each in ({}, arguments))
    assert before.fits and after.fits
    assert after.media_bytes < before.media_bytes < 1 << 30
    assert (
        tuple(each.media and each.media.limits[0].max_tokens for each in (before, after)) == tokens
    )
    assert re.search(rf"image: .* pixels, {tokens[0]:,} tokens, [\d.]+ MiB", str(before))
