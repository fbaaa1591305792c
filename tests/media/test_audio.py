"""Any recording arrives as mono at the model's rate, with its length, pitch and level."""

import re

import numpy as np
import pytest

from snugllm.errors import RequestError
from snugllm.media.decoding import limits
from snugllm.media.decoding.audio import open_audio
from snugllm.media.decoding.file import MediaFile
from tests.media.samples import clip, compressed, numbered, tone, wav

RATE = 16_000
CODECS = [
    ("flac", "flac", 96_000),
    ("mp3", "libmp3lame", 44_100),
    ("mp3", "libmp3lame", 48_000),
    ("ogg", "vorbis", 44_100),
    ("ogg", "libopus", 48_000),
    ("webm", "libopus", 48_000),
    ("mp4", "aac", 44_100),
    ("wav", "pcm_f32le", 22_050),
]


def pieces(data, window=30 * RATE):
    return open_audio(MediaFile.from_bytes(data) if isinstance(data, bytes) else data, RATE, window)


def assert_is_the_tone(data, slack=1):
    [piece] = pieces(data)
    samples = piece.decode(None)
    assert (samples.dtype, samples.shape) == (np.float32, (piece.header.num_samples,))
    assert abs(len(samples) - RATE) <= slack
    assert np.abs(np.fft.rfft(samples, RATE)).argmax() == 440
    assert samples[2000:-2000].std() == pytest.approx(0.5 / 2**0.5, rel=0.06 if slack > 1 else 0.01)
    assert abs(samples.mean()) < 0.01


@pytest.mark.parametrize("width", [1, 2, 3, 4])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44_100, 2), (48_000, 6), (16_000, 10)])
def test_wav_at_any_rate_depth_and_channel_count(rate, channels, width):
    assert_is_the_tone(wav(tone(rate=rate), rate, channels, width))


@pytest.mark.parametrize(("form", "codec", "rate"), CODECS)
def test_compressed_formats(form, codec, rate):
    assert_is_the_tone(compressed(tone(rate=rate), rate, form, codec), slack=400)


@pytest.mark.parametrize(
    ("form", "codec"),
    [("avi", "mp2"), ("mpeg", "mp2"), ("mpegts", "aac"), ("asf", "wmav2"), ("au", "pcm_s16be")],
)
def test_other_containers(form, codec):
    data = compressed(tone(rate=48_000), 48_000, form, codec, {"b": "128000"})
    assert_is_the_tone(data, slack=800)


def test_a_tag_that_is_not_utf_8():
    data = compressed(tone(), RATE, "wav", "pcm_s16le")
    assert data.count(b"Lavf") == 1
    assert_is_the_tone(data.replace(b"Lavf", "café".encode("latin-1")))


def whole(data):
    return np.concatenate([each.decode(None) for each in pieces(data)])


def pitch(samples):
    return np.abs(np.fft.rfft(samples[: RATE // 2], RATE)).argmax()


@pytest.mark.parametrize(
    ("form", "codec"), [("mp3", "libmp3lame"), ("adts", "aac"), ("ogg", "libopus")]
)
def test_files_joined_with_cat_are_heard_to_the_end(form, codec):
    parts = [(48_000, 300), (48_000, 600), (24_000, 900)]
    files = [compressed(tone(2, rate, hertz), rate, form, codec) for rate, hertz in parts]
    samples = whole(b"".join(files))
    assert len(samples) / RATE == pytest.approx(6, abs=0.25)
    assert [pitch(samples[second * RATE :]) for second in (1, 3, 5)] == [300, 600, 900]


@pytest.mark.parametrize(
    ("form", "codec", "rate"), [*CODECS[:3], CODECS[6], ("adts", "aac", 44_100)]
)
def test_a_damaged_frame_costs_only_itself(form, codec, rate):
    sound = np.concatenate([tone(3, rate), tone(1, rate, 900)])
    data = bytearray(compressed(sound, rate, form, codec))
    data[len(data) // 3 : len(data) // 3 + 300] = b"\xaa" * 300
    samples = whole(bytes(data))
    assert len(samples) / RATE == pytest.approx(4, abs=0.2)
    assert pitch(samples[-RATE * 3 // 4 :]) == 900


def test_what_follows_damage_in_a_flac_keeps_its_time():
    clean = compressed(tone(4, 96_000, 441.3), 96_000, "flac", "flac")
    at = len(clean) // 3
    samples, expected = whole(clean[:at] + b"\xaa" * 300 + clean[at + 300 :]), whole(clean)
    assert len(samples) == len(expected)
    assert np.array_equal(samples[-RATE:], expected[-RATE:])


def test_a_flac_that_is_cut_in_its_last_frame_is_refused():
    data = compressed(tone(3, 96_000, 441.3), 96_000, "flac", "flac")
    for missing in (40, 200, 400):
        with pytest.raises(RequestError, match="truncated"):
            pieces(data[:-missing])


def test_channels_that_oppose_each_other_do_not_cancel():
    voice, quiet = tone(rate=44_100), tone(rate=44_100, level=0)
    for channels in ([voice, -voice], [-voice, voice, -voice, voice]):
        assert_is_the_tone((np.stack(channels), 44_100))
    assert_is_the_tone(compressed(np.stack([voice, -voice]), 44_100, "flac", "flac"))
    # Two speakers with a channel each, and then a cable that is plugged in the other way round.
    parts = [[voice, quiet], [quiet, voice], [voice, voice], [voice, -voice]]
    levels = (
        whole((np.concatenate(parts, axis=1), 44_100)).reshape(4, -1)[:, 5000:-5000].std(axis=1)
    )
    np.testing.assert_allclose(levels / voice.std(), [0.5, 0.5, 1, 1], rtol=0.02)


def test_a_piece_knows_where_its_sound_is():
    hiss = np.random.default_rng(0).normal(0, 0.002, 6 * RATE).astype("f4")
    assert pieces(hiss / 100)[0].header.sound.is_silent
    steady = pieces(hiss)[0].header.sound
    assert (steady.is_silent, steady.seconds) == (False, 0)
    hiss[2 * RATE : 3 * RATE] += tone()
    assert pieces(hiss)[0].header.sound[1:] == (2, 3, 1)


def test_arrays_in_every_form():
    mono = tone(rate=44_100)
    stereo = np.stack([(mono * 32767).astype(np.int16)] * 2)
    forms = [mono, mono.astype("f8"), mono.tolist(), stereo, stereo.T, stereo.astype("i4") << 16]
    for data in [*forms, np.rint(mono * 127 + 128).astype("u1")]:
        assert_is_the_tone((data, 44_100))
    np.testing.assert_array_equal(pieces(tone())[0].decode(None), tone())
    assert pieces((mono, 44_100))[0].digest() != pieces((mono, 48_000))[0].digest()


def test_a_wav_written_to_a_pipe_states_no_size():
    data = wav(tone())
    assert_is_the_tone(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])


def test_long_audio_is_cut_in_pauses_and_loses_no_sample():
    speech = tone(80)
    for second in (27, 55):
        speech[second * RATE : second * RATE + RATE // 2] = 0
    found = pieces(speech)
    starts = [piece.start / RATE for piece in found]
    assert starts == pytest.approx([0, 27.25, 55.25], abs=0.25)
    assert len({piece.digest() for piece in found}) == 3
    np.testing.assert_array_equal(np.concatenate([each.decode(None) for each in found]), speech)
    assert [len(pieces(tone(30 + extra / RATE))) for extra in (0, 1.5)] == [1, 2]


def test_pieces_of_a_file_are_the_same_in_any_order():
    data = compressed(tone(5, 48_000), 48_000, "mp3", "libmp3lame")
    backwards = [piece.decode(None) for piece in reversed(pieces(data, RATE))]
    assert max(map(len, backwards)) <= RATE
    np.testing.assert_array_equal(np.concatenate(backwards[::-1]), pieces(data)[0].decode(None))


@pytest.mark.parametrize(("form", "codec", "rate"), CODECS)
def test_truncated_audio_is_refused(form, codec, rate):
    data = compressed(tone(3, rate), rate, form, codec)
    for length in (20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(RequestError, match="truncated"):
            pieces(data[:length])


@pytest.mark.parametrize(
    ("form", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("webm", "libopus", {}),
        ("ogg", "libopus", {}),
        ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "100000"}),
    ],
)
def test_a_cut_in_a_header_is_noticed_too(form, codec, options):
    data = compressed(tone(1.5, 48_000), 48_000, form, codec, **options)
    marks = [each.start() for each in re.finditer(rb"data|moof|mdat|OggS|\x1fC\xb6u", data)]
    assert marks
    for mark in marks:
        with pytest.raises(RequestError, match="truncated"):
            pieces(data[: mark + 24])


@pytest.mark.parametrize("order", [1, -1])
def test_an_mp3_whose_length_can_only_be_guessed_is_heard_whole(order):
    """Its bit rate varies, and no Xing frame says so."""
    sound = np.concatenate([tone(1, 48_000, level=0), tone(1, 48_000, pitch=7000)][::order])
    varying = {"flags": "+qscale", "global_quality": "236"}
    [piece] = pieces(compressed(sound, 48_000, "mp3", "libmp3lame", varying, write_xing="0"))
    assert piece.header.num_samples >= 2 * RATE


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"hello", "not a WAV"),
        ((np.zeros(0, "f4"), RATE), "no samples"),
        ((np.full(9, np.nan), RATE), "NaN"),
        ((np.zeros(9), 0), "sample rate"),
        ((np.zeros(9), "16k"), "sample rate"),
        ((np.zeros(9, "i8"), RATE), "int64"),
        ((np.zeros((2, 2, 2)), RATE), "shape"),
        ((np.broadcast_to(np.float32(0), 13 * 3600 * RATE), RATE), "limit of 12 hours"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_recording_is_named(data, message):
    with pytest.raises(RequestError, match=message):
        pieces(data)


def test_a_silent_film_and_an_overlong_file_are_refused(monkeypatch):
    with pytest.raises(RequestError, match="no audio stream"):
        pieces(clip(numbered(2)))
    monkeypatch.setitem(limits.MAX_SECONDS, "audio", 2)
    with pytest.raises(RequestError, match="lasts longer"):
        pieces(wav(tone(3)))
