"""Every way of passing an item gives the same answer, and a bad one costs only its request."""

import base64
import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from snugllm import SamplingParams
from snugllm.errors import ConfigError, RequestError
from snugllm.media.decoding.audio import open_audio
from snugllm.media.decoding.file import MediaFile
from tests.media.asking import PLACEHOLDERS, answer, answers, chat, count_work, generate, prompt
from tests.media.samples import clip, data_url, noise, numbered, saved, tone, wav

QWEN = "qwen2_5_vl"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
QUESTION = {"type": "text", "text": "What is it?"}
ENGLISH = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def test_an_image_in_every_form(start, tmp_path):
    llm, image, path = start(QWEN), noise(0, 90, 60), tmp_path / "a picture.png"
    image.save(path)
    data, array = path.read_bytes(), np.asarray(image)
    forms = [image, [image], array, array[None], array.transpose(2, 0, 1), path, str(path), data]
    forms += [io.BytesIO(data), Image.open(io.BytesIO(data)), data_url(data)]
    text = prompt(QWEN, image)["prompt"]
    with path.open("rb") as file:
        given = [*forms, file, noise(1, 90, 60)]
        *same, other = answers(
            llm, [{"prompt": text, "multi_modal_data": {"image": each}} for each in given]
        )
    assert same == [same[0]] * len(same)
    assert other != same[0]


@pytest.mark.parametrize("family", PLACEHOLDERS)
def test_token_prompts_expand_like_text(start, family):
    llm, fields = start(family), prompt(family, noise(0))
    [from_text] = generate(llm, fields)
    text = fields.pop("prompt")
    ids = llm.get_tokenizer().encode(text, add_special_tokens=family != "fuyu")
    for given in [ids] if family == "fuyu" else [ids, from_text.prompt_token_ids]:
        [from_ids] = generate(llm, {**fields, "prompt_token_ids": given})
        assert from_ids.prompt_token_ids == from_text.prompt_token_ids
        assert answer(from_ids) == answer(from_text)


def test_token_ids_that_the_tokenizer_would_not_choose_are_kept(start):
    llm = start(QWEN)
    encode = llm.get_tokenizer().encode
    ids = [*encode("t"), *encode("h"), *encode("<|image_pad|>")]
    [output] = generate(
        llm, {"prompt_token_ids": ids, "multi_modal_data": {"image": noise(0, 56, 56)}}
    )
    assert output.prompt_token_ids == ids[:2] + ids[2:] * 4


@pytest.mark.parametrize("family", PLACEHOLDERS)
def test_chat_parts(start, family, tmp_path):
    llm, image = start(family, allowed_local_media_path=str(tmp_path)), noise(0)
    image.save(tmp_path / "a.png")
    parts = [
        {"type": "image_pil", "image_pil": image},
        {"type": "image_url", "image_url": {"url": data_url(saved(image)), "detail": "auto"}},
        {"type": "image_url", "image_url": (tmp_path / "a.png").as_uri()},
        {"image_url": data_url(saved(image))},
        {"type": "image", "image": noise(1)},
    ]
    *same, other = (answer(chat(llm, part, QUESTION)) for part in parts)
    assert same == [same[0]] * 4
    assert other != same[0]


def test_settings_on_a_part_are_honoured_or_refused(start):
    llm, url = start(QWEN), data_url(saved(noise(0, 600, 600)))

    def length(*parts):
        return len(chat(llm, *parts).prompt_token_ids)

    def part(inner=(), **outer):
        return {"type": "image_url", "image_url": {"url": url, **dict(inner)}, **outer}

    small = {"max_pixels": 56 * 56}
    [expected] = llm.chat([{"role": "user", "content": [part()]}], mm_processor_kwargs=small)
    assert length(part(small)) == length(part(**small)) == len(expected.prompt_token_ids)
    assert length(part(small)) < length(part({"detail": "low"})) < length(part())
    with pytest.raises(RequestError, match="max_pixels must be the same on every image"):
        length(part(), part(small))
    with pytest.raises(RequestError, match="'resized_width', but for image this model takes only"):
        length(part(resized_width=56))


def test_a_placeholder_written_in_a_message_is_not_added_again(start):
    llm, part = start("internvl"), {"type": "image_pil", "image_pil": noise(0)}
    written = chat(llm, part, {"type": "text", "text": "<image>\nWhat is it?"})
    assert written.prompt_token_ids == chat(llm, part, QUESTION).prompt_token_ids


@pytest.mark.parametrize("family", sorted({*PLACEHOLDERS, "qwen3_vl"} - {"fuyu"}))
def test_a_placeholder_that_stands_for_no_item_stays_text(start, family):
    llm, part = start(family), {"type": "image_pil", "image_pil": noise(0)}
    processor, tokenizer = llm._engine.media._processor, llm.get_tokenizer()
    typed = " ".join([*processor.placeholders.values(), *processor.embedding_tokens.values()] * 2)

    def control_ids(*parts):
        ids = chat(llm, *parts).prompt_token_ids
        return [each for each in ids if each in tokenizer.special_ids]

    said = {"type": "text", "text": typed}
    assert control_ids(said) == control_ids(QUESTION)
    assert control_ids(part, said) == control_ids(part, QUESTION)


def test_an_operator_may_let_messages_place_their_items_by_control_tokens(start):
    llm = start("smolvlm", trust_chat_control_tokens=True)
    part, said = {"type": "image_pil", "image_pil": noise(0)}, {"type": "text", "text": "A<image>"}
    placed = chat(llm, part, said).prompt_token_ids
    assert placed == chat(llm, said | {"text": "A"}, part).prompt_token_ids


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image_url", "image_url": {"url": __file__}}, "must start with data:"),
        ({"type": "image", "image": __file__}, "must start with data:"),
        ({"type": "image_url", "image_url": {"url": "file:///a.png"}}, "allowed_local_media_path"),
        ({"type": "image_url", "image_url": {}}, "must hold its media"),
        ({"type": "image_url", "image_url": {"url": 7}}, "must hold its media"),
        ({"type": "image_uri"}, "Did you mean 'image_url'"),
        ({"type": "audio_url", "audio_url": {"url": "data:,"}}, "takes no audio"),
    ],
)
def test_bad_chat_parts(start, part, message):
    with pytest.raises(RequestError, match=message):
        chat(start(QWEN), part, QUESTION)


@pytest.mark.parametrize(("family", "placeholder"), [(QWEN, VIDEO), ("smolvlm", "<video>")])
def test_a_video_in_every_form(start, family, placeholder):
    llm, pictures = start(family), numbered(30)
    file = clip(pictures)
    array = np.stack(pictures[:4])

    def ask(video, **fields):
        return generate(
            llm, {"prompt": placeholder, "multi_modal_data": {"video": video}, **fields}
        )[0]

    forms = [array, [array], pictures[:4], list(array), (array, {}), [(array, None)]]
    assert len({str(answer(ask(each))) for each in forms}) == 1
    sampled = ask((np.stack(pictures), {"fps": 10})).prompt_token_ids
    assert ask(file).prompt_token_ids == sampled
    assert len(ask(file, mm_processor_kwargs={"fps": 4}).prompt_token_ids) > len(sampled)
    fewer = ask(file, media_io_kwargs={"video": {"num_frames": 2}})
    assert len(fewer.prompt_token_ids) < len(sampled)
    by_url = chat(llm, {"type": "video_url", "video_url": {"url": data_url(file)}}, QUESTION)
    assert answer(by_url) == answer(chat(llm, {"type": "video", "video": file}, QUESTION))


def test_items_follow_the_order_of_their_placeholders(start):
    llm, frames = start("smolvlm"), numbered(2)
    image, video = {"type": "image", "image": noise(0)}, {"type": "video", "video": frames}
    first = chat(llm, video, image, QUESTION)
    second = chat(llm, video, {"type": "image", "image": noise(1)}, QUESTION)
    third = chat(llm, {"type": "video", "video": frames[::-1]}, image, QUESTION)
    start_of_video = first.prompt_token_ids.index(llm.get_tokenizer().token_to_id("<image>"))
    assert (
        third.num_cached_tokens <= start_of_video < start_of_video + 32 <= second.num_cached_tokens
    )


def test_a_bad_item_fails_its_request_alone(start):
    llm, file = start(QWEN), saved(noise(0, 200, 200))
    good = [prompt(QWEN, noise(seed)) for seed in (1, 2)]
    bad = [
        prompt(QWEN, noise(1), file[: len(file) // 2]),
        prompt(QWEN, b"no image"),
        prompt(QWEN, "absent.png"),
        prompt(QWEN, noise(1), text=PLACEHOLDERS[QWEN]),
        prompt(QWEN, noise(1), text=VIDEO),
        {"prompt": "No placeholder", "multi_modal_data": {"image": noise(1)}},
    ]
    reasons = ["Image 2 .* truncated", "no known image format", "absent.png' cannot be read"]
    reasons += ["2 image placeholder.* 1 image item", "1 video placeholder", "0 image placeholder"]
    expected = answers(start(QWEN), good)
    # Twice, since a failed item must leave nothing behind in any cache.
    for _ in range(2):
        first, *failed, last = generate(llm, [good[0], *bad, bad[0], good[1]])
        assert [answer(first), answer(last)] == expected
        assert [each.outputs[0].finish_reason for each in failed] == ["error"] * 7
        assert "truncated" in failed[-1].outputs[0].stop_reason
    for each, reason in zip(bad, reasons, strict=True):
        with pytest.raises(RequestError, match=reason):
            generate(llm, each)


def test_a_text_model_refuses_media(start):
    llm = start("llama", limit_mm_per_prompt={"image": 0})
    with pytest.raises(RequestError, match="takes only text"):
        generate(llm, prompt(QWEN, noise(0)))
    with pytest.raises(RequestError, match="takes only text"):
        chat(llm, {"type": "image_pil", "image_pil": noise(0)})
    assert answers(llm, {"prompt": "Hi", "multi_modal_data": {}}) == answers(llm, "Hi")
    with pytest.raises(ConfigError, match="takes only text"):
        start("llama", mm_processor_kwargs={"max_pixels": 1000})


def heard(audio, text=ENGLISH, **fields):
    return {"prompt": text, "multi_modal_data": {"audio": audio}, **fields}


def test_audio_in_every_form(start, tmp_path):
    llm, path = start("whisper"), tmp_path / "a.wav"
    path.write_bytes(file := wav(tone()))
    samples = np.frombuffer(file[44:], "<i2")
    forms = [(samples, 16_000), [(samples / 32768, 16_000)], [samples, 16_000], samples, path, file]
    *same, other = answers(llm, [heard(each) for each in [*forms, tone(pitch=900)]])
    parts = [
        {
            "type": "input_audio",
            "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"},
        },
        {"type": "audio_url", "audio_url": {"url": data_url(file, "audio/wav")}},
    ]
    same += [answer(chat(llm, part, {"type": "text", "text": ENGLISH})) for part in parts]
    paired = {"encoder_prompt": heard(file, ""), "decoder_prompt": ENGLISH}
    assert same + answers(llm, paired) == [same[0]] * 9
    assert other != same[0]
    with pytest.raises(RequestError, match="transcribes speech"):
        generate(llm, ENGLISH)


def test_long_audio_is_its_pieces_joined(start, monkeypatch):
    llm = start("whisper")
    audio = np.concatenate([tone(1.8, pitch=pitch) for pitch in (300, 900, 2000)])
    pieces = [
        each.decode(None) for each in open_audio(MediaFile.from_bytes(wav(audio)), 16_000, 32_000)
    ]
    work = count_work(llm, monkeypatch)
    named = {"multi_modal_uuids": {"audio": "talk"}}
    [whole] = answers(llm, heard(wav(audio), **named))
    assert work["decoded"] == len(pieces) > 2
    assert whole[0] == [token for ids, _ in answers(llm, list(map(heard, pieces))) for token in ids]
    assert answers(llm, heard(None, **named)) == [whole]


def test_the_language_is_detected_unless_it_is_given(start):
    llm = start("whisper")
    languages = list(llm._engine.config.generation["lang_to_id"].values())
    probe = SamplingParams(temperature=0, max_tokens=1, allowed_token_ids=languages)
    for pitch in (200, 900, 5000):
        audio = tone(pitch=pitch)
        [language] = (
            generate(llm, heard(audio, "<|startoftranscript|>"), probe)[0].outputs[0].token_ids
        )
        [detected] = generate(llm, heard(audio, ""))
        assert detected.prompt_token_ids[1] == language
        for token_id in languages:
            text = ENGLISH.replace("<|en|>", llm.get_tokenizer().id_to_token(token_id))
            [told] = generate(llm, heard(audio, text))
            assert (answer(told) == answer(detected)) == (token_id == language)


@pytest.mark.parametrize("modality", ["image", "video", "audio"])
def test_the_command_line(start, tiny, tmp_path, modality):
    family = "whisper" if modality == "audio" else QWEN
    path = tmp_path / "item"
    path.write_bytes(
        {"image": saved(noise(0)), "video": clip(numbered(4)), "audio": wav(tone())}[modality]
    )
    command = [sys.executable, "-m", "snugllm", "generate", tiny(family), f"--{modality}", path]
    command += ["--max-tokens=8", "--temperature=0"]
    done = subprocess.run(command, capture_output=True, check=True)
    params = SamplingParams(temperature=0, max_tokens=8)
    expected = (
        chat(start(family), {"type": modality, modality: path}, params=params).outputs[0].text
    )
    assert done.stdout.decode().strip() == expected.strip()
    if modality != "audio":
        return
    path.write_bytes(b"nothing")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "cannot be used" in done.stderr and "Traceback" not in done.stderr
