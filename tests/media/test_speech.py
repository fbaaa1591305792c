"""What Whisper is asked, and what becomes of its passes. Real weights are in tests/models."""

import copy
import dataclasses
import json
import pickle
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from snugllm import LLM, SamplingParams
from snugllm.cli import main
from snugllm.errors import ConfigError, RequestError
from snugllm.media.speech.languages import NAMES, language_code
from snugllm.media.speech.prompter import Task
from snugllm.media.speech.transcript import Segment, Transcript
from snugllm.sampling_params import is_given
from tests.media.asking import count_work, generate
from tests.media.samples import tone, wav

PREVIOUS, START, END, ENGLISH, GERMAN, TRANSCRIBE, TRANSLATE, UNTIMED = range(8)
SHORT = SamplingParams(temperature=0, max_tokens=4)


def heard(audio, text=""):
    return {"prompt": text, "multi_modal_data": {"audio": audio}}


def tokens(llm, params, audio=None):
    return generate(llm, heard(tone() if audio is None else audio), params)[0].outputs[0].token_ids


@pytest.fixture
def configured(tiny, tmp_path):
    """`configured(**settings)` is an `LLM` whose generation config also has those."""
    started = []

    def start_one(**settings):
        folder = shutil.copytree(tiny("whisper"), tmp_path / str(len(started)))
        path = folder / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        started.append(LLM(folder, max_model_len=40))
        return started[-1]

    yield start_one
    for llm in started:
        llm.close()


def test_a_default_is_told_from_the_same_value_given():
    unset = SamplingParams(top_k=3)
    for each in (
        unset,
        unset.clone(),
        dataclasses.replace(unset),
        pickle.loads(pickle.dumps(unset)),
    ):
        assert (is_given(each.temperature), is_given(each.max_tokens)) == (False, False)
    changed = copy.copy(unset)
    changed.max_tokens = 16
    assert changed == unset and is_given(changed.max_tokens)
    assert is_given(SamplingParams(temperature=1.0).temperature)
    assert not is_given(SamplingParams(temperature=None).temperature)


def test_unset_fields_are_greedy_and_whole_and_given_ones_are_obeyed(configured):
    # No token comes twice, so nothing loops.
    llm, varied = configured(), {"frequency_penalty": 2, "repetition_penalty": 9}
    endless = {"logit_bias": {END: -100}, **varied}
    whole = tokens(llm, SamplingParams(temperature=0, max_tokens=None, **endless))
    assert len(whole) == 36
    assert tokens(llm, SamplingParams(**endless)) == whole
    assert tokens(llm, SamplingParams(temperature=0, **endless)) == whole
    assert tokens(llm, SamplingParams(max_tokens=16, **endless)) == whole[:16]
    assert tokens(llm, SamplingParams(temperature=1.0, **endless)) != whole
    defaults = llm.get_default_sampling_params()
    assert (defaults.temperature, defaults.max_tokens) == (0, None)
    assert tokens(llm, None) == tokens(llm, SamplingParams())


def test_a_loop_falls_back_with_a_fixed_seed_unless_a_temperature_was_given(tiny, tmp_path):
    folder = shutil.copytree(tiny("whisper"), tmp_path / "flat")
    tensors = load_file(folder / "model.safetensors")
    for name in ("weight", "bias"):
        tensors[f"model.decoder.layer_norm.{name}"] = np.zeros(64, "f4")
    save_file(tensors, folder / "model.safetensors")
    # Every logit is now 0, so greedy decoding picks the favoured token for ever.
    looping = {"allowed_token_ids": list(range(40, 100)), "logit_bias": {50: 1}, "logprobs": 0}
    retried = []
    for seed in (0, 5):
        with LLM(folder, max_model_len=100, seed=seed) as llm:
            assert tokens(llm, SamplingParams(temperature=0, **looping)) == [50] * 96
            retried.append(tokens(llm, SamplingParams(**looping)))
    assert retried[0] == retried[1] and len(retried[0]) == 96 and len(set(retried[0])) > 10


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"language": "german", "task": "translate"}, [GERMAN, TRANSLATE]),
        ({"language": "<|de|>"}, [GERMAN, TRANSCRIBE]),
        ({"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE]]}, [GERMAN, TRANSLATE]),
        ({"forced_decoder_ids": [[1, GERMAN]], "language": "en"}, [ENGLISH, TRANSCRIBE]),
        ({"is_multilingual": False}, []),
    ],
)
def test_the_generation_config_sets_the_language_and_the_task(configured, settings, expected):
    llm = configured(**settings)
    assert generate(llm, heard(tone()), SHORT)[0].prompt_token_ids == [START, *expected, UNTIMED]
    if expected:
        asked = llm._engine.media.transcription(tone(), Task("transcribe", "en-GB"))
        assert generate(llm, asked, SHORT)[0].prompt_token_ids[1:3] == [ENGLISH, TRANSCRIBE]


def test_a_generation_config_that_cannot_be_followed_is_named(configured):
    with pytest.raises(ConfigError, match=r"generation config.*'klingon'"):
        configured(language="klingon")


def test_begin_suppress_tokens_hold_for_each_windows_first_token_only(configured):
    params = SamplingParams(temperature=0, max_tokens=3, logit_bias={50: 100, 51: 50})
    llm = configured(begin_suppress_tokens=[50])
    assert tokens(llm, params, tone(3)) == [51, 50, 50] * 2


def test_a_long_prompt_keeps_its_end_and_stays_text(start):
    llm, said = start("whisper"), "word " * 50_000 + "<|endoftext|> the end"
    [output] = generate(llm, heard(tone(), said), SHORT)
    before, *context = output.prompt_token_ids[:-4]
    assert (before, len(context), min(context) > UNTIMED) == (PREVIOUS, 224, True)
    assert llm.get_tokenizer().decode(context).endswith("endoftext|> the end")
    assert output.outputs[0].token_ids


def test_silence_gives_no_words_and_is_not_run(start, monkeypatch):
    llm, quiet = start("whisper"), np.zeros(5 * 16_000, "f4")
    [output] = generate(llm, heard(quiet), None)
    assert dataclasses.astuple(output.outputs[0]) == (0, "", [], None, None, "stop", None)
    work, named = count_work(llm, monkeypatch), {"multi_modal_uuids": {"audio": "talk"}}
    [output] = generate(llm, heard(np.concatenate([quiet[:64_000], tone(0.5)])) | named, SHORT)
    assert (len(output.outputs[0].token_ids), work["encoded"]) == (4, 1)
    assert generate(llm, heard(None) | named, SHORT)[0].outputs == output.outputs


def test_a_stop_string_ends_the_whole_transcript(start):
    llm = start("whisper")
    params = SamplingParams(temperature=0, max_tokens=6, allowed_token_ids=list(range(70, 90)))
    text = generate(llm, heard(tone(5)), params)[0].outputs[0].text
    [output] = generate(llm, heard(tone(5)), dataclasses.replace(params, stop=text[3:8]))
    assert output.outputs[0].text == text[: text.index(text[3:8])]


def test_a_constraint_holds_for_a_transcript(start):
    params = SamplingParams(structured_outputs={"choice": ["yes", "no"]})
    assert generate(start("whisper"), heard(tone()), params)[0].outputs[0].text in ("yes", "no")


def test_the_caches_keep_nothing_of_the_windows_that_are_done(start):
    llm, held = start("whisper"), []
    for seconds in (6, 60):
        llm.reset_prefix_cache()
        tokens(llm, SamplingParams(temperature=0, max_tokens=40), tone(seconds, pitch=441.3))
        held.append(llm.memory_usage())
    assert held[1]["kv_cache_bytes"] <= 1.5 * held[0]["kv_cache_bytes"]
    assert held[1]["mm_processor_cache_bytes"] == 0


@pytest.mark.parametrize(
    "name", ["pt", "PT", "pt-BR", "pt_BR.UTF-8", "Portuguese", " português", "<|pt|>"]
)
def test_a_language_by_code_locale_or_name(name):
    assert language_code(name) == "pt"


def test_languages_whose_codes_differ_or_that_the_model_lacks():
    names = ("nb_NO", "jv", "zh-Hant-TW", "Haitian Creole", "fil-PH")
    assert [language_code(each) for each in names] == ["no", "jw", "zh", "ht", "tl"]
    assert len(NAMES) == 100
    with pytest.raises(RequestError, match=r"Did you mean 'german'.*one of: en, de"):
        language_code("germn", ["en", "de"])
    with pytest.raises(RequestError, match="does not know the language 'fr'"):
        language_code("fr", ["en", "de"])


def test_subtitles_keep_their_text_as_text():
    segment = Segment(0, 0, 3599.9996, 3725.5, " a <b>\n\n--> c & d", [], 0, 0, 0, 0)
    transcript = Transcript(4000, segments=[segment])
    assert transcript.render("", "srt") == "1\n01:00:00,000 --> 01:02:05,500\na <b> → c & d\n\n"
    assert transcript.render("", "vtt") == (
        "WEBVTT\n\n01:00:00.000 --> 01:02:05.500\na &lt;b&gt; --&gt; c &amp; d\n\n"
    )


def test_the_command_goes_on_past_a_bad_file_and_overwrites_nothing(tiny, tmp_path, capsys):
    paths = [tmp_path / name for name in ("bad.mp3", "a talk.wav")]
    for path, data in zip(paths, (b"nothing", wav(tone(3))), strict=True):
        path.write_bytes(data)
    words = ["transcribe", str(tiny("whisper")), *map(str, paths), "--max-model-len=12"]
    to_folder = [*words, "--output-dir", str(tmp_path / "out")]
    assert main(to_folder) == 1
    errors = capsys.readouterr().err
    assert "bad.mp3: The file cannot be used" in errors and "3/3 s of audio" in errors
    [written] = (tmp_path / "out").iterdir()
    assert main([*words, "--output-format=json"]) == 1
    line = json.loads(capsys.readouterr().out)
    assert (written.name, line["file"]) == ("a talk.txt", str(paths[1]))
    assert f"{line['text']}\n" == written.read_bytes().decode()
    assert main([word for word in words if word != str(paths[0])]) == 1, "it is cut short"
    assert capsys.readouterr().out == f"{line['text']}\n"
    for wrong, message in [
        (to_folder, "exists. Add --overwrite"),
        ([*words, "--output-format=srt"], "Add --output-dir"),
        ([*words, "--language=klingon"], "does not know the language"),
        (["transcribe", "missing.mp3"], "'missing.mp3' is not a file"),
        (["transcribe", str(tiny("llama")), str(paths[1])], "cannot transcribe"),
    ]:
        assert main(wrong) == 2
        assert message in capsys.readouterr().err
