"""Makes the pictures, clips and sounds that the media tests read."""

import base64
import io
import struct
import wave
from fractions import Fraction

import av
import numpy as np
from PIL import Image

CORNERS = [[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 0)]]


def quadrants(width=96, height=64):
    """Red and green above blue and yellow, so that any turn or flip shows."""
    return Image.fromarray(np.uint8(CORNERS)).resize((width, height), Image.Resampling.NEAREST)


def corners(picture):
    pixels = np.asarray(picture).astype(int)
    rows, columns = ([side // 4, 3 * side // 4] for side in pixels.shape[:2])
    return pixels[np.ix_(rows, columns)]


def noise(seed, width=64, height=64):
    """A smooth picture that is different for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved(picture, form="PNG", **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def numbered(count, width=64, height=48):
    """Frames whose grey level is five times their index."""
    return [Image.new("RGB", (width, height), (5 * index,) * 3) for index in range(count)]


def number_of(frame):
    return round(np.asarray(frame).mean() / 5)


def clip(
    frames,
    form="mp4",
    codec="libx264",
    *,
    times=None,
    pixels="yuv420p",
    adjust=None,
    rate=10,
    **options,
):
    """`times` are in milliseconds, and default to a steady `rate`."""
    file = io.BytesIO()
    with av.open(file, "w", format=form, options=options) as container:
        quality = {"crf": "10"} if codec.startswith("lib") else {}
        if codec == "mpeg4":
            quality = {"qmin": "1", "qmax": "1"}
        stream = container.add_stream(codec, rate=rate, options={"g": "8", **quality})
        coder = stream.codec_context
        (coder.width, coder.height), coder.pix_fmt, coder.thread_count = frames[0].size, pixels, 1
        if times or form in ("mp4", "mov", "webm"):
            coder.time_base = Fraction(1, 1000)
        if adjust:
            adjust(stream)
        times = times or [1000 * index // rate for index in range(len(frames))]
        for picture, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def turned(mp4, degrees, flip):
    """Sets the display matrix, counter-clockwise and then mirrored. PyAV 17 has no call for it."""
    cos, sin = (round(65536 * each(np.radians(degrees))) for each in (np.cos, np.sin))
    mirror = -1 if flip else 1
    matrix = struct.pack(">5i", mirror * cos, -sin, 0, mirror * sin, cos)
    start = mp4.rindex(b"tkhd") + 44
    return mp4[:start] + matrix + mp4[start + len(matrix) :]


def tone(seconds=1.0, rate=16_000, pitch=440, level=0.5):
    return (level * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)).astype("f4")


def wav(samples, rate=16_000, channels=1, width=2):
    scaled = np.repeat(np.rint(samples.astype("f8") * (2**31 - 1)).astype("<i4"), channels)
    data = scaled.view(np.uint8).reshape(-1, 4)[:, 4 - width :] ^ np.uint8(128 * (width == 1))
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, width, rate, 0, "NONE", ""))
        writer.writeframes(data.tobytes())
    return file.getvalue()


def compressed(samples, rate, form, codec, codec_options=None, **options):
    """In stereo."""
    file = io.BytesIO()
    with av.open(file, "w", format=form, options=options) as container:
        settings = {"strict": "experimental", **(codec_options or {})}
        if codec == "libmp3lame" and rate == 44_100:
            # With a bit reservoir, PyAV 19.2's encoder fails to end most files at this rate.
            settings["reservoir"] = "0"
        stream = container.add_stream(codec, rate, settings, layout="stereo")
        channels = np.stack([samples] * 2) if samples.ndim == 1 else samples
        frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
