"""Still images, from a file, a PIL image or an array."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import BinaryIO

from PIL import GifImagePlugin, Image, ImageFile

from snugllm.errors import RequestError
from snugllm.media.decoding.color import (
    WHITE,
    Color,
    array_white_level,
    channels_last,
    from_array,
    to_rgb,
)
from snugllm.media.decoding.file import MediaFile
from snugllm.media.decoding.item import (
    BUFFERED_BYTES_PER_PIXEL,
    PHOTO_SIZE,
    Item,
    array_digest,
    as_array,
)
from snugllm.media.decoding.limits import check_pixels
from snugllm.media.errors import damaged
from snugllm.media.processors.interface import Header, Layout

# Only these of Pillow's readers ever see a file. Naming one also gets past Pillow's own pixel
# limit, which is a setting of the whole process and lower than what phones produce.
_READERS = (
    ((b"\xff\xd8\xff",), "Jpeg"),
    ((b"\x89PNG",), "Png"),
    ((b"RIFF",), "WebP"),
    ((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "Tiff"),
    ((b"BM",), "Bmp"),
)
_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")
_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HASH_STEP_PIXELS = 1 << 18


def open_image(data: object, background: Color) -> Item:
    if isinstance(data, MediaFile):
        return _FileImage(data, background)
    if isinstance(data, Image.Image):
        file = file_behind(data)
        return _FileImage(file, background) if file else _LoadedImage(data, background)
    return _ArrayImage(data, background)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    """Applies an EXIF orientation, from 1 to 8."""
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation >= 5 else size


class _FileImage:
    def __init__(self, source: MediaFile, background: Color) -> None:
        self._source = source
        self._background = background
        with source.open() as file, _reading():
            image = _read_header(file)
            check_pixels("image", *image.size)
            self._orientation = _orientation(image)
        self.stored = (image.size, image.mode, self._orientation, image.info.get("icc_profile"))
        self.header = Header("image", *upright_size(image.size, self._orientation))
        self._format = image.format
        self._copied = self._orientation != 1 or not _is_plain(image)
        # A progressive JPEG keeps every 16-bit coefficient until its last scan.
        self._coefficient_bytes = 2 * len(image.getbands()) if "progressive" in image.info else 0

    def digest(self) -> bytes:
        return self._source.digest

    def decode_bytes(self, layout: Layout) -> int:
        num_pixels = self.header.width * self.header.height
        if self._format in BUFFERED_BYTES_PER_PIXEL:
            taken = BUFFERED_BYTES_PER_PIXEL[self._format] * num_pixels + 2 * self._source.num_bytes
        else:
            copy = 4 * num_pixels // self._reduction(layout) ** 2
            taken = copy + max(copy * self._copied, self._coefficient_bytes * num_pixels)
        return taken + self._source.open_bytes

    def decode(self, layout: Layout) -> Iterator[Image.Image]:
        with self._source.open() as file, _reading():
            image: Image.Image = _read_header(file)
            if (reduction := self._reduction(layout)) > 1:
                image.draft(None, (image.width // reduction, image.height // reduction))
            image.load()
            image = to_rgb(image, self._background)
        image = upright(image, self._orientation)
        yield image

    def _reduction(self, layout: Layout) -> int:
        """A JPEG larger than a usual photo is decoded at 1/2, 1/4 or 1/8 of its size.

        The rule ignores the memory at hand, so that a budget never changes the pixels.
        """
        width, height = self.header.width, self.header.height
        reduction = 1
        while (
            self._format == "JPEG"
            and reduction < 8
            and width * height > reduction**2 * PHOTO_SIZE[0] * PHOTO_SIZE[1]
            and width >= 2 * reduction * layout.frame_size[0]
            and height >= 2 * reduction * layout.frame_size[1]
        ):
            reduction *= 2
        return reduction


class _LoadedImage:
    def __init__(self, image: Image.Image, background: Color) -> None:
        check_pixels("image", *image.size)
        self._image = image
        self._background = background
        if _is_unloaded(image) and getattr(image, "fp", True) is None:
            raise RequestError("its file was closed before it was read. Call its load() first.")
        with _reading():
            image.load()
            image.getpixel((0, 0))
        self._orientation = _orientation(image)
        self.header = Header("image", *upright_size(image.size, self._orientation))

    def digest(self) -> bytes:
        image = self._image
        colors = (image.getpalette(None), *map(image.info.get, ("transparency", "icc_profile")))
        hasher = hashlib.sha256(repr((image.mode, image.size, self._orientation, colors)).encode())
        step = max(1, _HASH_STEP_PIXELS // image.width)
        for top in range(0, image.height, step):
            hasher.update(
                image.crop((0, top, image.width, min(top + step, image.height))).tobytes()
            )
        return hasher.digest()

    def decode_bytes(self, layout: Layout) -> int:
        num_copies = (self._orientation != 1) + (not _is_plain(self._image))
        return 4 * num_copies * self._image.width * self._image.height

    def decode(self, layout: Layout) -> Iterator[Image.Image]:
        with _reading():
            image = upright(to_rgb(self._image, self._background), self._orientation)
        yield image


class _ArrayImage:
    def __init__(self, data: object, background: Color) -> None:
        self._pixels = channels_last(as_array(data, "a PIL image, an array, a path or bytes"))
        height, width, _ = self._pixels.shape
        check_pixels("image", width, height)
        self._white = array_white_level(self._pixels)
        self._background = background
        self.header = Header("image", width, height)

    def digest(self) -> bytes:
        return array_digest(self._pixels)

    def decode_bytes(self, layout: Layout) -> int:
        return 8 * self.header.width * self.header.height

    def decode(self, layout: Layout) -> Iterator[Image.Image]:
        yield to_rgb(from_array(self._pixels, self._white), self._background)


class _FirstGifFrame(GifImagePlugin.GifImageFile):
    """Pillow would fill a whole canvas to dispose of the frame, while it reads the header."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, 0 if name == "disposal_method" else value)


def file_behind(image: Image.Image) -> MediaFile | None:
    """The file behind an image that was opened and not yet loaded, so that it stays unloaded."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in _FORMATS:
        return None
    if not _is_unloaded(image) or image.tell() != 0:
        return None
    try:
        if isinstance(image.fp, io.BytesIO):
            source = MediaFile.from_bytes(image.fp.getvalue())
        elif image.fp and os.path.samestat(os.fstat(image.fp.fileno()), os.stat(image.filename)):
            source = MediaFile.from_path(os.fsdecode(image.filename))
        else:
            return None
        item = _FileImage(source, WHITE)
    except (OSError, ValueError, AttributeError):
        return None
    seen = (image.size, image.mode, _orientation(image), image.info.get("icc_profile"))
    return source if item.stored == seen else None


def _read_header(file: BinaryIO) -> ImageFile.ImageFile:
    start = file.read(64)
    file.seek(0)
    if start.startswith(b"GIF8"):
        return _FirstGifFrame(file)
    for signatures, name in _READERS:
        if start.startswith(signatures) and (name != "WebP" or start[8:12] == b"WEBP"):
            reader = getattr(import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
            image: ImageFile.ImageFile = reader(file)
            return image
    brands = {start[at : at + 4] for at in range(8, 64, 4) if start[4:8] == b"ftyp"}
    if brands & {b"avif", b"avis"}:
        from PIL import AvifImagePlugin

        AvifImagePlugin.DEFAULT_MAX_THREADS = 1
        return AvifImagePlugin.AvifImageFile(file)
    if brands & _HEIF_BRANDS:
        import pi_heif  # type: ignore[import-untyped]

        pi_heif.options.DECODE_THREADS = 0
        heif: ImageFile.ImageFile = pi_heif.HeifImageFile(file)
        return heif
    found = "a video" if brands else "in no known image format" if start else "empty"
    raise RequestError(f"it is {found}. Send a JPEG, PNG, WebP, HEIC, AVIF, GIF, TIFF or BMP file.")


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":
        return 1  # Pillow turns these as it loads them.
    try:
        # PNG's own method would decode the pixels to look behind them.
        value = Image.Image.getexif(image).get(_ORIENTATION_TAG)
        return int(value) if value in _TURNS else 1
    except MemoryError:
        raise
    except Exception:
        return 1  # Viewers show a picture whose metadata is damaged.


def _is_unloaded(image: Image.Image) -> bool:
    return getattr(image, "_im", True) is None


def _is_plain(image: Image.Image) -> bool:
    return image.mode == "RGB" and not image.info.keys() & {"transparency", "icc_profile"}


@contextmanager
def _reading() -> Iterator[None]:
    """Pillow reports damage as many kinds of error, from OSError to SyntaxError."""
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise RequestError(f"it is too large for its format's reader: {error}") from None
    except Exception as error:
        raise damaged(error) from None
