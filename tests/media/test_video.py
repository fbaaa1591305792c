"""Sampled frames are those that a player shows at their times."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import Image

from snugllm.errors import RequestError
from snugllm.media.decoding import limits
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.frames import VideoFrames
from snugllm.media.decoding.video import VideoFile
from snugllm.media.processors.interface import Header, Layout
from tests.media import samples
from tests.media.samples import (
    CORNERS,
    clip,
    corners,
    noise,
    number_of,
    numbered,
    quadrants,
    turned,
)

WHITE = (255, 255, 255)


def opened(data, max_frames=None):
    return VideoFile(MediaFile.from_bytes(data), WHITE, max_frames)


def frames(item, *indices):
    return item.decode(Layout("", (), (), frames=indices or tuple(range(item.header.num_frames))))


def numbers(item, *indices):
    return [number_of(frame) for frame in frames(item, *indices)]


@pytest.mark.parametrize(
    ("form", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("mov", "libx265", {"pixels": "yuv420p10le"}),
        ("webm", "libvpx", {}),
        ("webm", "libvpx-vp9", {"live": "1"}),
    ],
)
def test_containers_and_codecs(form, codec, options):
    item = opened(clip(numbered(40), form, codec, **options))
    assert item.header == Header("video", 64, 48, 40, 10.0)
    assert numbers(item) == list(range(40))
    assert numbers(item, 0, 7, 7, 8, 23, 39) == [0, 7, 7, 8, 23, 39]
    assert numbers(item, 33) == [33]


@pytest.mark.parametrize(
    ("form", "codec"),
    [
        *(("avi", codec) for codec in ("mpeg4", "libx264")),
        ("mpeg", "mpeg2video"),
        ("mpegts", "libx264"),
        ("flv", "libx264"),
        ("asf", "wmv2"),
        ("h264", "libx264"),
    ],
)
def test_containers_that_have_no_index_of_times(form, codec):
    item = opened(clip(numbered(40), form, codec, rate=25))
    assert item.header == Header("video", 64, 48, 40, 25.0)
    assert numbers(item) == list(range(40))
    assert numbers(item, 7, 7, 23, 39) == [7, 7, 23, 39]


def test_broadcasts_that_were_joined_play_in_turn():
    halves = (clip(each, "mpegts", rate=25) for each in (numbered(20), numbered(40)[20:]))
    assert numbers(opened(b"".join(halves))) == list(range(40))


def test_times_rounded_to_milliseconds_are_still_a_steady_rate():
    times = [round(index * 1001 / 30) for index in range(40)]
    item = opened(clip(numbered(40), "webm", "libvpx", times=times))
    assert item.header.fps == pytest.approx(29.97, abs=0.02)
    assert numbers(item) == list(range(40))


def test_a_trimmed_clip_spans_only_what_its_edit_list_shows():
    data = clip(numbered(40))
    at = data.index(b"elst") + 12
    _, start = struct.unpack_from(">II", data, at)
    (scale,) = struct.unpack_from(">I", data, data.index(b"mdhd") + 16)
    trimmed = data[:at] + struct.pack(">II", 1500, start + scale * 13 // 10) + data[at + 8 :]
    assert av.open(MediaFile.from_bytes(trimmed).open()).streams.video[0].frames == 40
    item = opened(trimmed)
    assert (item.header.num_frames, item.header.fps) == (15, 10)
    assert numbers(item) == list(range(13, 28))
    assert numbers(item, 0, 14) == [13, 27]


def test_a_variable_rate_is_sampled_by_time():
    times = [*range(0, 1000, 50), *range(1000, 10_000, 1000), 9900]
    item = opened(clip(numbered(30), "webm", "libvpx", times=times), max_frames=10)
    assert item.header.num_frames / item.header.fps == pytest.approx(10, abs=0.4)
    assert numbers(item) == [0, *range(20, 29)]


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_rotation_flag_is_followed(degrees, flip):
    stored = quadrants().transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else quadrants()
    stored = stored.rotate(-degrees, expand=True)
    item = opened(turned(clip([stored] * 2), degrees, flip))
    assert (item.header.width, item.header.height) == (96, 64)
    for frame in frames(item):
        assert frame.size == (96, 64)
        np.testing.assert_allclose(corners(frame), CORNERS, atol=8)


def test_wide_pixels_are_stretched():
    data = clip(numbered(2), adjust=lambda s: setattr(s.codec_context, "sample_aspect_ratio", 2))
    item = opened(data)
    assert next(frames(item)).size == (item.header.width, item.header.height) == (128, 48)


@pytest.mark.parametrize(("transfer", "signal"), [(18, 0.75), (16, 0.58)])
def test_hdr_white_is_shown_bright(transfer, signal):
    def tag(stream):
        stream.codec_context.color_trc = transfer
        stream.codec_context.color_primaries = 9

    greys = [Image.new("RGB", (64, 48), (level,) * 3) for level in (0, round(255 * signal))]
    black, white = frames(opened(clip(greys, pixels="yuv420p10le", adjust=tag)))
    assert np.asarray(black).max() < 8
    # BT.2408's reference white, less what the knee takes.
    np.testing.assert_allclose(np.asarray(white), 246, atol=4)


def test_an_animated_gif_is_a_clip():
    first, *rest = numbered(6)
    item = opened(samples.saved(first, "GIF", save_all=True, append_images=rest, duration=200))
    assert (item.header.fps, numbers(item)) == (5, list(range(6)))


@pytest.mark.parametrize(
    ("form", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4")]
)
@pytest.mark.parametrize("options", [{}, {"movflags": "frag_keyframe+empty_moov"}])
def test_truncated_clips_are_refused(form, codec, options):
    data = clip([noise(seed) for seed in range(20)], form, codec, **options)
    for length in (20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(RequestError, match="truncated"):
            opened(data[:length])


def test_a_playlist_cannot_name_other_files(tmp_path, monkeypatch):
    (tmp_path / "private.mp4").write_bytes(clip(numbered(4)))
    monkeypatch.chdir(tmp_path)
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nprivate.mp4\n#EXT-X-ENDLIST\n"
    for data in (b"ffconcat version 1.0\nfile private.mp4\n", playlist, b"", b"Plain text.\n" * 99):
        with pytest.raises(RequestError, match="not an MP4"):
            opened(data)
    with pytest.raises(RequestError, match="no video stream"):
        opened(samples.wav(samples.tone()))


def test_limits_on_duration_and_pixels(monkeypatch):
    with pytest.raises(RequestError, match="limit of 4 hours"):
        opened(clip(numbered(2), "webm", "libvpx", times=[0, 5 * 3_600_000]))
    monkeypatch.setitem(limits.MAX_PIXELS, "video", 1000)
    with pytest.raises(RequestError, match="64x48, over the limit of 1,000 pixels"):
        opened(clip(numbered(2)))


def test_decoded_frames_in_every_form():
    pictures = numbered(6)
    array = np.stack(pictures)
    for data in (pictures, array, list(array), array.transpose(0, 3, 1, 2), array / 255):
        item = VideoFrames(data, None, WHITE, None)
        assert (item.header, numbers(item)) == (Header("video", 64, 48, 6), list(range(6)))
    assert numbers(VideoFrames(array, None, WHITE, 3)) == [0, 2, 4]
    for metadata in ({"fps": 3}, {"duration": 2}, {"fps": 30, "total_num_frames": 60}):
        assert VideoFrames(array, metadata, WHITE, None).header.fps == 3
    unsampled = VideoFrames(array, {"fps": 30, "do_sample_frames": False}, WHITE, None)
    assert unsampled.header == Header("video", 64, 48, 6)
    for data, metadata, message in [
        ([*pictures, noise(0)], None, "differ in size"),
        (array[0], None, "shape"),
        (array[:0], None, "0 frames"),
        (array, {"fps": 0}, "fps must be a positive"),
    ]:
        with pytest.raises(RequestError, match=message):
            VideoFrames(data, metadata, WHITE, None)


def growing(width, height):
    """A clip whose second frame has another size, which VP8 allows at any keyframe."""
    file = io.BytesIO()
    with av.open(file, "w", format="webm") as output:
        stream = None
        for time, size in enumerate([(64, 48), (width, height)]):
            source = av.open(io.BytesIO(clip([quadrants(*size)], "webm", "libvpx")))
            stream = stream or output.add_stream_from_template(source.streams.video[0])
            packet = next(source.demux())
            packet.stream, packet.pts, packet.dts = stream, 100 * time, 100 * time
            output.mux(packet)
    return file.getvalue()


def test_frames_may_grow_but_not_past_what_was_planned():
    for frame in frames(opened(growing(320, 240))):
        assert frame.size == (64, 48)
        np.testing.assert_allclose(corners(frame), CORNERS, atol=8)
    with pytest.raises(RequestError, match="larger than both the first frame and 1080p"):
        list(frames(opened(growing(2400, 1200))))
