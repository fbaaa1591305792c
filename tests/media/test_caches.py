"""Caches save work and never change an answer."""

import numpy as np
import pytest

from snugllm import SamplingParams
from snugllm.errors import RequestError
from snugllm.scope import caller
from tests.media.asking import (
    PLACEHOLDERS,
    answer,
    answers,
    cache_counts,
    chat,
    count_work,
    generate,
    prompt,
)
from tests.media.samples import noise

QWEN = "qwen2_5_vl"
UNCACHED = {"mm_processor_cache_gb": 0, "enable_prefix_caching": False}


def held(llm):
    return llm.memory_usage()["mm_processor_cache_bytes"]


@pytest.mark.parametrize("family", PLACEHOLDERS)
def test_each_cache_spares_its_stage(start, family, monkeypatch):
    llm, image = start(family), noise(0, 300, 200)
    work = count_work(llm, monkeypatch)
    question = " Tell me all that you can about it."
    [first] = generate(llm, prompt(family, image, text=question))
    once = dict(work)
    assert (once["decoded"], cache_counts(llm)) == (1, (0, 1))

    [second] = generate(llm, prompt(family, image.copy(), text=f"{question} Why?"))
    assert second.num_cached_tokens >= len(first.prompt_token_ids) - 18
    [again] = generate(llm, prompt(family, image, text=question))
    assert (work, cache_counts(llm)) == (once, (2, 3))

    llm.reset_prefix_cache()
    assert llm.memory_usage()["encoder_cache_bytes"] == 0
    [encoded_again] = generate(llm, prompt(family, image, text=question))
    assert work == {"decoded": 1, "encoded": 2 * once["encoded"]}
    [salted] = generate(llm, prompt(family, image, text=question, cache_salt="other"))
    assert (salted.num_cached_tokens, work) == (0, {"decoded": 2, "encoded": 3 * once["encoded"]})
    assert answer(first) == answer(again) == answer(salted) == answer(encoded_again)

    assert held(llm) > 0
    llm.reset_mm_cache()
    assert held(llm) == 0


@pytest.mark.parametrize("family", PLACEHOLDERS)
def test_small_steps_and_a_small_kv_cache_change_nothing(start, family):
    images = [noise(seed, 100 + 20 * seed, 90) for seed in range(4)]
    pairs = [[each] if family == "fuyu" else [each, images[0]] for each in images]
    prompts = [prompt(family, *each) for each in pairs] + ["Only text"]
    roomy = start(family, **UNCACHED)
    tight = start(family, max_model_len=800, max_num_batched_tokens=19, max_num_seqs=3)
    assert answers(tight, prompts) == [answers(roomy, each)[0] for each in prompts]


def test_pixels_are_stored_in_8_bits(start):
    llm = start(QWEN)
    generate(llm, prompt(QWEN, noise(0, 560, 280)))
    assert 0 < held(llm) - 3 * 560 * 280 < 8192


def test_an_item_larger_than_the_cache_is_served_uncached(start):
    llm, large = start(QWEN, mm_processor_cache_gb=1 / 1024), prompt(QWEN, noise(0, 1120, 896))
    generate(llm, prompt(QWEN, noise(1)))
    before = held(llm)
    assert answers(llm, large) == answers(start(QWEN), large)
    assert 0 < held(llm) == before < 1 << 20


def test_a_cache_of_two_items_answers_like_none(start):
    prompts = [prompt(QWEN, noise(seed, 280, 280)) for seed in range(6)]
    capacity = int(2.5 * 3 * 280 * 280)
    # With one image in a prompt, the encoder's cache cannot hold all six either.
    small = {
        "limit_mm_per_prompt": {"image": 1, "video": 0},
        "mm_processor_kwargs": {"max_pixels": 280**2},
    }
    llm = start(QWEN, mm_processor_cache_gb=capacity / 2**30, enable_prefix_caching=False, **small)
    generate(llm, prompts[:2])
    expected = answers(start(QWEN, **UNCACHED), prompts)
    for _ in range(2):
        assert answers(llm, prompts) == expected
        assert 2 * 3 * 280 * 280 < held(llm) <= capacity
        assert (
            llm.memory_usage()["encoder_cache_bytes"] <= llm.memory_plan.media.encoder_cache_bytes
        )
    assert cache_counts(llm) == (2, 14)


def test_options_are_part_of_the_key(start):
    llm = start(QWEN)
    clear = np.zeros((112, 112, 4), np.uint8)
    options = [
        {},
        {"mm_processor_kwargs": {"max_pixels": 56 * 56}},
        {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}},
    ]
    for uuids in (None, {"image": ["clear"]}):
        found = [
            answers(llm, prompt(QWEN, clear, multi_modal_uuids=uuids, **each)) for each in options
        ]
        assert len(set(map(str, found))) == 3


def test_a_uuid_stands_for_its_item(start):
    llm = start(QWEN, enable_prefix_caching=False)
    named = {"multi_modal_uuids": {"image": ["cat", None]}}
    with pytest.raises(RequestError, match="uuid is not in the media cache"):
        generate(llm, prompt(QWEN, None, noise(1), **named))
    expected = answers(llm, prompt(QWEN, noise(0, 90, 60), noise(1)))
    for first in (noise(0, 90, 60), None):
        assert answers(llm, prompt(QWEN, first, noise(1), **named)) == expected
        llm.reset_prefix_cache()
    assert answer(chat(llm, {"type": "image_url", "image_url": None, "uuid": "cat"}))
    with pytest.raises(RequestError, match="uuid is not in the media cache"):
        generate(llm, prompt(QWEN, None, noise(1), cache_salt="another tenant", **named))
    with pytest.raises(RequestError, match="2 entries for 1 image"):
        generate(llm, prompt(QWEN, noise(0), **named))
    with pytest.raises(RequestError, match="None and has no uuid"):
        generate(llm, prompt(QWEN, None))


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_content_that_is_sent_decides_whatever_its_uuid(start, cache_gb):
    llm, named = start(QWEN, mm_processor_cache_gb=cache_gb), {"multi_modal_uuids": {"image": "1"}}
    expected = answers(llm, [prompt(QWEN, noise(seed)) for seed in (0, 1)])
    llm.reset_prefix_cache()
    assert answers(llm, [prompt(QWEN, noise(seed), **named) for seed in (0, 1)]) == expected
    with pytest.raises(RequestError, match="no known image format"):
        generate(llm, prompt(QWEN, b"not a picture", **named))
    if cache_gb:
        assert answers(llm, prompt(QWEN, None, **named)) == expected[1:]
    token = caller.set("another key")
    with pytest.raises(RequestError, match="uuid is not in the media cache"):
        generate(llm, prompt(QWEN, None, **named))
    caller.reset(token)


def test_an_item_given_by_uuid_stays_while_its_request_waits(start):
    llm = start(QWEN, mm_processor_cache_gb=100_000 / 2**30, max_num_seqs=1)
    named = {"multi_modal_uuids": {"image": "cat"}}
    expected = answers(llm, prompt(QWEN, noise(0, 112, 112), **named))
    llm.reset_prefix_cache()
    others = [prompt(QWEN, noise(seed, 112, 112)) for seed in range(1, 6)]
    assert answers(llm, [*others, prompt(QWEN, None, **named)])[-1:] == expected


def test_samples_of_one_prompt_share_the_work_and_sleep_gives_all_back(start, monkeypatch):
    llm = start("smolvlm")
    work, asked = count_work(llm, monkeypatch), prompt("smolvlm", noise(0))
    [output] = generate(llm, asked, SamplingParams(n=4, max_tokens=2, seed=0))
    assert (len(output.outputs), work) == (4, {"decoded": 1, "encoded": 17})
    expected = answers(llm, asked)
    llm.sleep()
    assert held(llm) == llm.memory_usage()["encoder_cache_bytes"] == 0
    llm.wake_up()
    assert answers(llm, asked) == expected
