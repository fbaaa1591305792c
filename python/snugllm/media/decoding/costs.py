"""What decoding takes in memory, for the planner and the decoders alike."""

from snugllm.media.processors.interface import Header

PHOTO_SIZE = (4096, 3072)
CLIP_SIZE = (1920, 1080)
"""The sources that are planned for when there is no size hint."""

PHOTO_BYTES_PER_PIXEL = 8
"""Pillow keeps 4 bytes a pixel, and turning or converting a picture makes a second copy."""
BUFFERED_BYTES_PER_PIXEL = {"WEBP": 16, "TIFF": 12}
"""These formats pass through whole-picture buffers of their own, and hold the file too."""
HINTED_BYTES_PER_PIXEL = 20

WORST_VIDEO_BITS_PER_PIXEL = 32

AUDIO_DECODER_BYTES = 8 << 20

_VIDEO_DECODER_BYTES = 8 << 20
_REFERENCE_FRAMES = 18


def video_bytes(header: Header, bits_per_pixel: int = 12) -> int:
    """A codec's reference frames, and one frame on its way to upright RGB."""
    per_pixel = _REFERENCE_FRAMES * bits_per_pixel // 8 + 16
    return _VIDEO_DECODER_BYTES + per_pixel * header.width * header.height
