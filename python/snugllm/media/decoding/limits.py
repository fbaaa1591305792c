"""The limits on one item."""

from collections.abc import Callable, Mapping

from snugllm.config.multimodal import Modality
from snugllm.errors import RequestError

MAX_BYTES: Mapping[Modality, int] = {"image": 512 << 20, "video": 32 << 30, "audio": 4 << 30}
MAX_PIXELS: Mapping[Modality, int] = {"image": 16384 * 16384, "video": 8192 * 8192}
MAX_SECONDS: Mapping[Modality, int] = {"video": 4 * 3600, "audio": 12 * 3600}
MAX_FRAMES = 1_000_000

on_progress: Callable[[], object] = bool
"""Called for each packet of a clip or a recording, whose number the limits above bound."""


def cpu_seconds(num_bytes: int, num_pixels: int = 0) -> float:
    """How long a decoder may take over a picture, or between two packets."""
    return 5 + num_bytes / 5e6 + num_pixels / 2e6


def check_bytes(modality: Modality, num_bytes: int, limit: int | None = None) -> None:
    limit = limit or MAX_BYTES[modality]
    if num_bytes > limit:
        raise RequestError(f"it is larger than the limit of {limit >> 20:,} MiB. Compress it.")


def check_pixels(modality: Modality, width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise RequestError(f"it has no pixels ({width}x{height}).")
    if width * height > MAX_PIXELS[modality]:
        raise RequestError(
            f"it is {width}x{height}, over the limit of {MAX_PIXELS[modality]:,} pixels. "
            "Scale it down."
        )


def check_seconds(modality: Modality, seconds: float) -> None:
    if seconds > MAX_SECONDS[modality]:
        raise RequestError(
            f"it lasts longer than the limit of {MAX_SECONDS[modality] // 3600} hours. "
            "Cut it into parts."
        )
