"""A file costs only what the plan can spare, and other requests go on while it is worked on."""

import asyncio
import io
import os
import signal
import struct
import threading
import zlib

import numpy as np
import psutil
import pytest
from PIL import Image

from snugllm import LLM, AsyncLLM, SamplingParams
from snugllm.backends.cpu import CpuBackend
from snugllm.errors import RequestError, StepError
from snugllm.media import reader
from snugllm.media.loading import Loading
from tests.media.asking import EXACT, PLACEHOLDERS, answer, answers, generate, prompt
from tests.media.samples import clip, noise, numbered, saved, tone, wav
from tests.media.tree import tree_bytes

QWEN = "qwen2_5_vl"
MIB = 1 << 20
TIGHT = {
    "limit_mm_per_prompt": {"image": {"width": 256, "height": 256}, "video": 0},
    "mm_processor_cache_gb": 0,
}
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


def with_text_chunks(count, before=b"IDAT"):
    """A small PNG, whose text takes a megabyte a chunk once it is read."""
    data, chunks = saved(noise(0)), b""
    for index in range(count):
        body = b"zTXt%d\0\0%b" % (index, zlib.compress(bytes(MIB - 9)))
        chunks += struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    at = data.index(before) - 4
    return data[:at] + chunks + data[at:]


def with_passes(count):
    """A progressive JPEG of one colour, whose last scan comes again and again."""
    data = saved(Image.new("L", (4000, 3000)), "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * count + data[-2:]


def decoder(llm):
    return llm._engine.media._workshop.process.pid


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"], ids=["in the header", "after the pixels"])
def test_metadata_gets_only_the_room_that_the_plan_can_spare(start, before):
    tight, roomy = start(QWEN, **TIGHT), start(QWEN, **TIGHT | {"mm_processor_cache_gb": 0.1})
    plain, costly = prompt(QWEN, saved(noise(0))), prompt(QWEN, with_text_chunks(60, before))
    failed, served = generate(tight, [costly, plain])
    assert "larger mm_processor_cache_gb" in failed.outputs[0].stop_reason
    assert answers(roomy, costly) == [answer(served)]
    # What it took has gone back.
    assert tree_bytes(decoder(roomy)) < tree_bytes(decoder(tight)) + 8 * MIB


def test_a_costly_file_has_the_cache_emptied_for_it(start):
    llm = start(QWEN, **TIGHT | {"mm_processor_cache_gb": 0.06})
    cache = llm._engine.media._cache
    cache.commit(b"other", cache.reserve(55 * MIB))
    assert answers(llm, prompt(QWEN, with_text_chunks(40)))
    assert b"other" not in cache


def test_passes_get_only_so_much_time(start, monkeypatch):
    monkeypatch.setattr(reader, "cpu_seconds", lambda *sizes: 0.5)
    llm = start(QWEN, mm_processor_kwargs={"max_pixels": 56 * 56})
    with pytest.raises(RequestError, match="kept its decoder busy"):
        generate(llm, prompt(QWEN, with_passes(20_000)))
    assert answers(llm, prompt(QWEN, saved(noise(0))))


def test_a_clip_too_large_for_the_plan_is_refused_with_advice(start):
    llm = start(QWEN, mm_processor_cache_gb=0)
    data = clip(numbered(1, 7680, 4320), "mov", "mjpeg", pixels="yuvj420p")
    with pytest.raises(RequestError, match=r"at 7680x4320 it needs .*limit_mm_per_prompt"):
        generate(llm, {"prompt": "<|video_pad|>", "multi_modal_data": {"video": data}})


def test_the_decoder_comes_with_the_first_file_survives_a_kill_and_ends_with_the_engine(tiny):
    with LLM(tiny(QWEN)) as llm:
        expected = answers(llm, prompt(QWEN, noise(0)))
        assert decoder(llm) is None
        for end in (lambda pid: os.kill(pid, signal.SIGKILL), lambda _: llm.reset_mm_cache()):
            assert answers(llm, prompt(QWEN, saved(noise(0)))) == expected
            end(pid := decoder(llm))
            while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                pass
        answers(llm, prompt(QWEN, Image.open(io.BytesIO(saved(noise(1))))))
        pid = decoder(llm)
    assert not psutil.pid_exists(pid)


async def last(outputs):
    return [each async for each in outputs][-1]


def serve(folder, scenario, **arguments):
    async def run():
        async with AsyncLLM(folder, **arguments) as llm:
            return await asyncio.wait_for(scenario(llm), 120)

    return asyncio.run(run())


@pytest.mark.parametrize("family", sorted({*PLACEHOLDERS, "qwen3_vl", "whisper"}))
def test_stages_between_steps_give_the_same_bits(start, tiny, family):
    if family == "whisper":
        prompts = [{"multi_modal_data": {"audio": wav(tone(5, pitch=300 * n))}} for n in (1, 2, 1)]
    else:
        images = [saved(noise(seed, 300, 200)) for seed in range(2)]
        groups = [images[:1], images[1:]] if family == "fuyu" else [images, images[1:] * 2]
        prompts = [
            *(prompt(family.replace("qwen3_vl", QWEN), *each) for each in groups * 2),
            "Only text",
        ]

    async def scenario(llm):
        return await asyncio.gather(*(last(llm.generate(each, EXACT)) for each in prompts))

    expected = answers(start(family), prompts)
    for tight in ({}, {"enable_prefix_caching": False, "max_num_seqs": 2}):
        assert list(map(answer, serve(tiny(family), scenario, **tight))) == expected


def test_text_is_served_while_an_item_is_decoded_and_its_abort_frees_the_turn(tiny, monkeypatch):
    begun, may_end, fill = threading.Event(), threading.Event(), Loading._fill
    monkeypatch.setattr(Loading, "_fill", lambda *a: (begun.set(), may_end.wait(), fill(*a)))

    async def scenario(llm):
        slow = asyncio.create_task(last(llm.generate(prompt(QWEN, noise(0)), EXACT, "slow")))
        await asyncio.to_thread(begun.wait)
        assert answer(await last(llm.generate("Hello", EXACT))) and not slow.done()
        await llm.abort("slow")
        assert (await slow).outputs[0].finish_reason == "abort"
        may_end.set()
        return await last(llm.generate(prompt(QWEN, saved(noise(1))), EXACT))

    assert answer(serve(tiny(QWEN), scenario))


def test_a_stream_gets_a_step_between_the_stages_of_one_tile(tiny, monkeypatch):
    monkeypatch.setattr("snugllm.media.encoder._SPELL_SECONDS", 0)
    events, encode, step = [], CpuBackend.encode, CpuBackend.step
    monkeypatch.setattr(CpuBackend, "encode", lambda *a: (events.append(a[1]), encode(*a))[1])
    monkeypatch.setattr(CpuBackend, "step", lambda *a: (events.append("step"), step(*a))[1])

    async def scenario(llm):
        stream = llm.generate("Hello", ENDLESS)
        await anext(stream)
        await last(llm.generate(prompt("gemma3", noise(0)), EXACT))
        await stream.aclose()

    serve(tiny("gemma3"), scenario)
    first = events.index("vision/0")
    assert events[first : first + 6] == ["vision/0", "step", "vision/1", "step", "vision/2", "step"]


def test_a_failure_between_steps_ends_only_its_request(tiny, monkeypatch):
    async def scenario(llm):
        with pytest.raises(RequestError, match="truncated"):
            await last(llm.generate(prompt(QWEN, saved(noise(0))[:-200]), EXACT))
        with monkeypatch.context() as patch, pytest.raises(StepError, match="ZeroDivisionError"):
            patch.setattr(CpuBackend, "encode", lambda *_: 1 / 0)
            await last(llm.generate(prompt(QWEN, noise(0)), EXACT))
        return await last(llm.generate(prompt(QWEN, np.asarray(noise(0))), EXACT))

    assert answer(serve(tiny(QWEN), scenario))


def test_an_item_that_is_aborted_between_stages_gives_back_what_it_borrowed(tiny, monkeypatch):
    monkeypatch.setattr("snugllm.media.encoder._SPELL_SECONDS", 0)
    begun, may_end, encode = threading.Event(), threading.Event(), CpuBackend.encode
    monkeypatch.setattr(
        CpuBackend, "encode", lambda *a: (begun.set(), may_end.wait(), encode(*a))[2]
    )
    trimmed, trim = threading.Event(), CpuBackend.trim

    async def scenario(llm):
        large = asyncio.create_task(
            last(llm.generate(prompt(QWEN, noise(0, 900, 900)), EXACT, "a"))
        )
        await asyncio.to_thread(begun.wait)
        monkeypatch.setattr(CpuBackend, "trim", lambda self: (trim(self), trimmed.set()))
        await llm.abort("a")
        may_end.set()
        assert (await large).outputs[0].finish_reason == "abort"
        assert await asyncio.to_thread(trimmed.wait, 20)

    serve(tiny(QWEN), scenario, **TIGHT | {"mm_processor_cache_gb": 0.2})
