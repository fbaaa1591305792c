"""Turns pixels of any mode, depth and colour space into the 8-bit sRGB that a viewer shows."""

from __future__ import annotations

import io
from contextlib import suppress

import numpy as np
from PIL import Image

from snugllm.arrays import Array
from snugllm.errors import RequestError

Color = tuple[int, int, int]
WHITE: Color = (255, 255, 255)

_STRIP_PIXELS = 1 << 18
_TIFF_BITS_PER_SAMPLE = 258


def to_rgb(image: Image.Image, background: Color = WHITE) -> Image.Image:
    """Returns `image` itself if it is plain RGB, and never changes it.

    It works in strips, so that the result is the only other copy.
    """
    profile = _foreign_profile(image)
    if image.mode == "RGB" and profile is None and not image.has_transparency_data:
        return image
    white = _white_level(image)
    result = Image.new("RGB", image.size, background)
    transform = None
    step = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, step):
        strip = image.crop((0, top, image.width, min(top + step, image.height)))
        strip, alpha = _split_alpha(strip) if white is None else _narrow(strip, white)
        if profile is not None:
            from PIL import ImageCms

            try:
                transform = transform or ImageCms.buildTransform(
                    io.BytesIO(profile), ImageCms.createProfile("sRGB"), strip.mode, "RGB"
                )
                strip = transform.apply(strip)
            except ImageCms.PyCMSError:
                profile = None  # Viewers too ignore a profile that does not suit the pixels.
        result.paste(strip.convert("RGB"), (0, top), alpha)
    return result


def channels_last(array: Array) -> Array:
    """A `[height, width, channels]` view of a picture in either order, or with no channel axis."""
    if array.ndim == 2:
        return array[:, :, None]
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        return array.transpose(1, 2, 0)
    if array.ndim == 3 and 1 <= array.shape[2] <= 4:
        return array
    raise RequestError(
        f"its shape is {array.shape}, and must be (height, width), (height, width, channels) or "
        "(channels, height, width), with at most 4 channels."
    )


def array_white_level(array: Array) -> float:
    """The value that stands for white. Floats run to 1 or to 255, whichever they reach."""
    if array.dtype.kind == "b":
        return 1
    if array.dtype.kind == "u" and array.itemsize <= 2:
        return float(np.iinfo(array.dtype).max)
    low, high = float(array.min()), float(array.max())
    # Resampling overshoots a little; pixels that were already normalised go well past this.
    white = 1 if array.dtype.kind == "f" and high <= 1.25 else 255
    if not -0.25 * white <= low <= high <= 1.25 * white:
        raise RequestError(
            f"its values run from {low:g} to {high:g}. Pass pixels from 0 to 255, or floats from "
            "0 to 1, that have not been normalised."
        )
    return white


def from_array(pixels: Array, white: float) -> Image.Image:
    """A picture from `[height, width, channels]`."""
    if pixels.dtype != np.uint8:
        narrow = np.empty(pixels.shape, np.uint8)
        step = max(1, _STRIP_PIXELS // pixels.shape[1])
        for top in range(0, len(pixels), step):
            narrow[top : top + step] = _to_bytes(pixels[top : top + step], white)
        pixels = narrow
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _to_bytes(values: Array, white: float) -> Array:
    scaled = np.nan_to_num(values.astype(np.float32) * np.float32(255 / white))
    narrow: Array = np.rint(scaled).clip(0, 255).astype(np.uint8)
    return narrow


def _white_level(image: Image.Image) -> float | None:
    """For the grey modes deeper than 8 bits, which Pillow's own conversion would clip."""
    if image.mode.startswith("I;16"):
        bits = getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE, (16,))[0]
        return float(2**bits - 1)
    if image.mode not in ("I", "F"):
        return None
    high = float(np.max(image.getextrema()))
    levels = (1.25, 255, 65535) if image.mode == "F" else (255, 65535)
    return next((float(int(level)) for level in levels if high <= level), high)


def _narrow(strip: Image.Image, white: float) -> tuple[Image.Image, Image.Image | None]:
    values = np.asarray(strip)
    clear = strip.info.get("transparency")
    alpha = None if clear is None else Image.fromarray(values != clear)
    return Image.fromarray(_to_bytes(values, white)), alpha


def _split_alpha(strip: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    grey = strip.mode in ("1", "L", "LA", "La")
    if strip.has_transparency_data:
        strip = strip.convert("LA" if strip.mode == "La" else "RGBA")
        return strip.convert("L" if grey else "RGB"), strip.getchannel("A")
    return (strip if strip.mode == "CMYK" else strip.convert("L" if grey else "RGB")), None


def _foreign_profile(image: Image.Image) -> bytes | None:
    """The image's colour profile, unless it is sRGB or unreadable."""
    profile = image.info.get("icc_profile")
    if isinstance(profile, bytes) and profile:
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            name = ImageCms.getProfileDescription(io.BytesIO(profile)).lower()
            if "srgb" not in name or "linear" in name:
                return profile
    return None
