"""whisper-tiny's own weights, through every way in."""

import io
import json
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import openai
import pytest
import torch
import transformers

from snugllm import LLM, SamplingParams
from snugllm.cli import main
from tests.media.samples import wav
from tests.models.oracle import reference_model
from tests.server.servers import MODEL, ThreadServer

WHISPER = "openai/whisper-tiny"
SPEECH = Path(__file__).parent / "speech.flac"
SPOKEN = "Good morning. This is a test of the computer."
RATE = 16_000


@pytest.fixture(scope="module")
def speech():
    with av.open(SPEECH) as container:
        resampler = av.AudioResampler("flt", "mono", RATE)
        frames = [*container.decode(audio=0), None]
        return np.concatenate([x.to_ndarray()[0] for f in frames for x in resampler.resample(f)])


@pytest.fixture(scope="module")
def server():
    with closing(
        ThreadServer(WHISPER, max_model_len=None, dtype="float32", num_threads=None)
    ) as started:
        yield started


def hiss(seconds, level=0.003):
    return np.random.default_rng(0).normal(0, level, seconds * RATE).astype("f4")


def ask(server, samples, route="transcriptions", **fields):
    create = getattr(server.openai.audio, route).create
    return create(model=MODEL, file=("a.wav", io.BytesIO(wav(samples))), **fields)


def test_python_and_the_commands_give_the_whole_greedy_transcript(speech, capsys):
    with LLM(WHISPER) as llm:
        # Decoded once, this ends after its first two words.
        prompt = {"multi_modal_data": {"audio": np.concatenate([speech, hiss(1), speech])}}
        [found] = llm.generate(prompt, SamplingParams(top_k=5))[0].outputs
    assert found.text.count("Good morning") == found.text.count("computer") == 2
    assert len(found.token_ids) > 16 and found.finish_reason == "stop"
    assert main(["generate", WHISPER, "--audio", str(SPEECH)]) == 0
    assert capsys.readouterr().out.strip() == SPOKEN
    flags = ["--language=en_US.UTF-8", "--output-format=verbose_json"]
    assert main(["transcribe", WHISPER, str(SPEECH), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == SPOKEN


def test_segments_are_those_of_transformers(server, speech):
    samples = np.concatenate([speech, np.zeros(2 * RATE, "f4"), speech])
    found = ask(
        server, samples, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    model = reference_model(WHISPER, transformers.AutoModelForSpeechSeq2Seq)
    rounded = np.frombuffer(wav(samples)[44:], "<i2") / np.float32(32768)
    features = extractor(rounded, sampling_rate=RATE, return_tensors="pt")
    with torch.no_grad():
        [expected] = model.generate(**features, return_timestamps=True, return_segments=True)[
            "segments"
        ]
    assert len(expected) > 1
    for ours, theirs in zip(found.segments, expected, strict=True):
        assert ours.tokens == [each for each in theirs["tokens"].tolist() if each < 50257]
        assert (ours.start, ours.end) == pytest.approx(
            (theirs["start"].item(), theirs["end"].item()), abs=0.11
        )
    assert (found.language, found.duration) == ("english", pytest.approx(len(samples) / RATE, 1e-3))
    assert found.text == "".join(each.text for each in found.segments).strip()


def test_a_quiet_start_gives_no_words_and_does_not_set_the_language(server, speech):
    assert ask(server, np.zeros(3 * RATE, "f4")).text == ask(server, hiss(5)).text == ""
    found = ask(server, np.concatenate([hiss(40), speech]), response_format="verbose_json")
    assert found.language == "english"
    assert found.text.startswith("Good morning") and found.text.endswith("the computer.")
    assert found.segments[0].start == pytest.approx(40, abs=0.5)
    assert found.segments[-1].end == pytest.approx(40 + len(speech) / RATE, abs=1)


def test_subtitles_translations_and_a_long_prompt(server, speech):
    assert ask(server, speech, response_format="srt").startswith("1\n00:00:00,")
    assert ask(server, speech, "translations", response_format="vtt").startswith("WEBVTT\n\n00:")
    translated = ask(server, speech, "translations", response_format="verbose_json")
    assert translated.task == "translate" and "computer" in translated.text
    assert "computer" in ask(server, speech, prompt="We met on a cold day in March. " * 200).text
    for fields in ({"timestamp_granularities": ["word", "segment"]}, {"stream": True}):
        with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
            ask(server, speech, response_format="verbose_json", **fields)
