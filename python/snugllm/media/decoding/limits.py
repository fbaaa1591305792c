"""The fixed limits on one item, which are checked before it is decoded."""

from collections.abc import Mapping

from snugllm.config.multimodal import Modality
from snugllm.errors import RequestError

MAX_BYTES: Mapping[Modality, int] = {"image": 512 << 20, "video": 32 << 30, "audio": 4 << 30}
MAX_PIXELS: Mapping[Modality, int] = {"image": 16384 * 16384, "video": 8192 * 8192}
MAX_SECONDS: Mapping[Modality, int] = {"video": 4 * 3600, "audio": 12 * 3600}
MAX_FRAMES = 1_000_000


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
