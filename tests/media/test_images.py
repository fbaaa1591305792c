"""The model gets what a viewer shows."""

import io
import random
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

from snugllm.errors import RequestError
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.image import open_image
from snugllm.media.processors.interface import Layout
from tests.media.samples import CORNERS, corners, noise, quadrants, saved

WHITE = (255, 255, 255)
LAYOUT = Layout("", (), (), frame_size=(448, 448))
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF"]
FILES = Path(__file__).parent / "files"
# What is stored, so that the orientation shows it upright.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def opened(data, background=WHITE):
    return open_image(MediaFile.from_bytes(data) if isinstance(data, bytes) else data, background)


def shown(data, background=WHITE):
    item = opened(data, background)
    [picture] = item.decode(LAYOUT)
    assert (picture.mode, picture.size) == ("RGB", (item.header.width, item.header.height))
    return np.asarray(picture).astype(int)


def every_form(data):
    """A file, and the same opened by the caller, both before and after it is loaded."""
    loaded = Image.open(io.BytesIO(data))
    loaded.load()
    return [data, Image.open(io.BytesIO(data)), loaded]


def turned(orientation, form):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(Image.fromarray(STORED[orientation](np.asarray(quadrants()))), form, exif=exif)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_upright(orientation, form):
    for data in every_form(turned(orientation, form)):
        pixels = shown(data)
        assert pixels.shape == (64, 96, 3)
        np.testing.assert_allclose(corners(pixels), CORNERS, atol=8)


@pytest.mark.parametrize(
    ("form", "mode", "options"),
    [
        *((form, "RGB", {}) for form in FORMATS),
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("MPO", "RGB", {"save_all": True, "append_images": [noise(0)]}),
        ("GIF", "RGB", {"save_all": True, "append_images": [noise(0, 96, 64)]}),
        ("PNG", "P", {}),
        ("BMP", "P", {}),
        ("TIFF", "CMYK", {"compression": "tiff_lzw"}),
        ("TIFF", "LAB", {}),
    ],
)
def test_formats_and_colour_modes(form, mode, options):
    for data in every_form(saved(quadrants().convert(mode), form, **options)):
        np.testing.assert_allclose(corners(shown(data)), CORNERS, atol=25 if mode == "LAB" else 8)


@pytest.mark.parametrize(
    ("form", "levels"),
    [
        ("PNG", np.array([0, 0x4040, 0x8080, 0xFFFF], "<u2")),
        ("TIFF", np.array([0, 0x4040, 0x8080, 0xFFFF], ">u2")),
        ("TIFF", np.array([0, 0x4040, 0x8080, 0xFFFF], "i4")),
        ("TIFF", np.array([0, 0.25, 0.502, 1], "f4")),
        ("PNG", np.array([0, 64, 128, 255], "u1")),
    ],
)
def test_deep_greys_are_scaled_not_clipped(form, levels):
    for data in every_form(saved(Image.fromarray(levels[None]), form)):
        assert shown(data)[0].T.tolist() == [[0, 64, 128, 255]] * 3


def test_transparency_is_flattened_on_white():
    rgba = Image.fromarray(np.uint8([[(0, 0, 0, 0), (0, 0, 0, 128), (0, 0, 0, 255)]]))
    files = [saved(rgba), saved(rgba.convert("LA")), saved(rgba, "WEBP", lossless=True)]
    for data in [*files, saved(rgba, "TIFF"), rgba, rgba.convert("RGBa"), np.asarray(rgba)]:
        assert shown(data)[0].T.tolist() == [[255, 127, 0]] * 3
    assert shown(rgba, (10, 20, 30))[0, 0].tolist() == [10, 20, 30]

    grey = Image.fromarray(np.uint8([[7, 0]]))
    keyed = [
        saved(grey, transparency=7),
        saved(grey.convert("P"), "GIF", transparency=7),
        saved(grey.convert("RGB"), transparency=(7, 7, 7)),
        saved(Image.fromarray(np.uint16([[7, 0]])), transparency=7),
    ]
    for data in keyed:
        assert shown(data)[0].T.tolist() == [[255, 0]] * 3


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    red = Image.new("RGB", (4, 4), (200, 0, 0))
    for profile, color in [(srgb, (200, 0, 0)), (swapped, (0, 0, 200)), (b"junk", (200, 0, 0))]:
        for data in every_form(saved(red, icc_profile=profile)):
            np.testing.assert_allclose(shown(data)[0, 0], color, atol=2)


@pytest.mark.parametrize(("name", "size"), [("turned_grid", (768, 1024)), ("ten_bits", (64, 96))])
def test_heic(name, size):
    """As a phone saves it: tiles of 512 pixels, turned by a property and again in the EXIF.

    pillow-heif wrote both files from `quadrants`. Our own dependency can only decode.
    """
    data = (FILES / f"{name}.heic").read_bytes()
    pixels = shown(data)
    assert pixels.shape[:2] == size
    np.testing.assert_allclose(corners(pixels), CORNERS, atol=8)
    with pytest.raises(RequestError, match="truncated"):
        shown(data[:-40])


def test_arrays_in_every_layout():
    pixels = np.asarray(noise(1, 20, 10))
    forms = [
        pixels.transpose(2, 0, 1),
        pixels / 255,
        pixels.astype("f4"),
        pixels.astype("i8"),
        pixels.astype("u2") * 257,
        np.asfortranarray(pixels),
    ]
    for data in [pixels, *forms]:
        np.testing.assert_array_equal(shown(data), pixels)
    np.testing.assert_array_equal(shown(pixels[:, :, 0])[:, :, 2], pixels[:, :, 0])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "no known image format"),
        (b"\0\0\0\x18ftypisom\0\0\0\0", "a video"),
        (np.zeros((0, 5, 3), np.uint8), "no pixels"),
        (np.zeros((5, 5, 7), np.uint8), "shape"),
        (np.full((5, 5, 3), -2.0), "normalised"),
        (np.full((5, 5, 3), np.nan), "nan"),
        ({"url": "x"}, "dict"),
    ],
)
def test_what_is_no_image_is_named(data, message):
    with pytest.raises(RequestError, match=message):
        opened(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", FORMATS)
def test_truncated_files_are_refused_and_damaged_ones_never_crash(form):
    data = saved(noise(2, 200, 150), form)
    for length in (12, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(RequestError, match="truncated"):
            shown(data[:length])
    rng = random.Random(0)
    for _ in range(25):
        damaged = bytearray(data)
        damaged[rng.randrange(4, 120)] = rng.randrange(256)
        with suppress(RequestError):
            header = opened(bytes(damaged)).header
            if header.width * header.height < 1 << 20:
                shown(bytes(damaged))


def claiming(width, height):
    """A PNG whose header alone gives this size."""
    data = saved(noise(0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_the_pixel_limit_is_checked_first_and_admits_200_megapixels():
    assert opened(claiming(16320, 12240)).header.width == 16320
    with pytest.raises(RequestError, match="60000x60000, over the limit of 268,435,456 pixels"):
        opened(claiming(60_000, 60_000))


@pytest.mark.parametrize("form", FORMATS)
def test_opening_and_hashing_decode_nothing(form, tmp_path):
    path = tmp_path / "picture"
    path.write_bytes(saved(quadrants(), form))
    with Image.open(path) as lazy, pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load_prepare", lambda self: pytest.fail("decoded"))
        assert opened(lazy).digest() == opened(path.read_bytes()).digest()


def test_the_hash_sees_all_that_changes_the_pixels():
    plain = quadrants().convert("P")
    recolored, clear, flipped = plain.copy(), plain.copy(), plain.copy()
    recolored.putpalette([1, 2, 3] * 256)
    clear.info["transparency"] = plain.getpixel((0, 0))
    flipped.getexif()[0x0112] = 2
    zeros = [np.zeros(shape, np.uint8) for shape in [(4, 6, 3), (6, 4, 3)]]
    digests = {opened(each).digest() for each in [plain, recolored, clear, flipped, *zeros]}
    assert len(digests) == 6
    assert opened(plain.copy()).digest() in digests


def test_a_later_frame_that_the_caller_chose_is_used():
    blue = Image.new("RGB", (96, 64), "blue")
    animation = Image.open(
        io.BytesIO(saved(quadrants(), "GIF", save_all=True, append_images=[blue]))
    )
    animation.seek(1)
    assert shown(animation)[0, 0].tolist() == [0, 0, 255]


def test_a_huge_jpeg_is_decoded_smaller():
    item = opened(saved(quadrants(4800, 3200), "JPEG"))
    [picture] = item.decode(LAYOUT)
    assert (item.header.width, picture.size) == (4800, (2400, 1600))
    assert item.decode_bytes(LAYOUT) == 4 * 2400 * 1600
    np.testing.assert_allclose(corners(picture), CORNERS, atol=8)


def test_a_file_that_changes_while_queued_is_refused(tmp_path):
    path = tmp_path / "picture.png"
    noise(0).save(path)
    item = opened(MediaFile.from_path(path))
    noise(1, 70, 70).save(path)
    with pytest.raises(RequestError, match="changed"):
        list(item.decode(LAYOUT))


def test_an_image_whose_file_was_closed_too_early(tmp_path):
    noise(0).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(RequestError, match="closed before it was read"):
        opened(image)


def test_the_header_of_a_gif_allocates_no_canvas():
    data = saved(noise(0), "GIF", save_all=True, append_images=[noise(1)], disposal=2)
    before = Image.core.get_stats()["new_count"]
    opened(data)
    assert Image.core.get_stats()["new_count"] == before
