"""Parses the engine's media arguments: limits, size hints and the cache's size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from numbers import Integral, Real
from typing import Any, Literal

from snugllm.config.spelling import did_you_mean
from snugllm.errors import ConfigError
from snugllm.record import record

Modality = Literal["image", "video", "audio"]

MODALITIES: tuple[Modality, ...] = ("image", "video", "audio")
DEFAULT_COUNT = 999

_FIELDS: dict[Modality, tuple[str, ...]] = {
    "image": ("count", "width", "height"),
    "video": ("count", "num_frames", "width", "height"),
    "audio": ("count", "length"),
}


@record
class MediaLimit:
    """How many items of one modality a prompt may hold, and the size to plan for."""

    count: int = DEFAULT_COUNT
    width: int | None = None
    height: int | None = None
    num_frames: int | None = None
    length: int | None = None
    """In samples at the model's rate."""

    def to_dict(self) -> dict[str, int]:
        """The form that `limit_mm_per_prompt` takes."""
        return {name: value for name, value in asdict(self).items() if value is not None}


def parse_limits(value: object, language_model_only: bool = False) -> dict[Modality, MediaLimit]:
    """A limit for every modality, from `limit_mm_per_prompt` in any of its forms."""
    given = {} if value is None else value
    if not isinstance(given, Mapping):
        raise ConfigError(
            f'limit_mm_per_prompt must be a mapping such as {{"image": 2}}, not {value!r}.'
        )
    for name in given:
        if name not in MODALITIES:
            raise ConfigError(unknown_key("limit_mm_per_prompt", name, MODALITIES))
    limits = {each: _parse_limit(each, given.get(each, {})) for each in MODALITIES}
    return dict.fromkeys(MODALITIES, MediaLimit(0)) if language_model_only else limits


def parse_cache_bytes(gigabytes: object) -> int | None:
    """`mm_processor_cache_gb` in bytes. None leaves the size to the memory plan."""
    if gigabytes is None:
        return None
    number = isinstance(gigabytes, Real) and not isinstance(gigabytes, bool)
    size = float(gigabytes) if number else math.nan  # type: ignore[arg-type]
    if not 0 <= size <= 1 << 20:
        raise ConfigError(
            f"mm_processor_cache_gb must be a number of GiB such as 0.5, or 0 for no cache, "
            f"not {gigabytes!r}."
        )
    return int(size * (1 << 30))


def unknown_key(where: str, key: object, known: Iterable[str]) -> str:
    """The message for a key that `where` does not take, with the nearest one that it does."""
    names = sorted(known)
    guess = did_you_mean(key, names)
    return f"{where} has no key {key!r:.80}.{guess} It takes: {', '.join(names) or 'nothing'}."


def _parse_limit(modality: Modality, value: Any) -> MediaLimit:
    if isinstance(value, MediaLimit):
        return value
    where = f"limit_mm_per_prompt[{modality!r}]"
    fields = value if isinstance(value, Mapping) else {"count": value}
    parsed = {}
    for name, number in fields.items():
        if name not in _FIELDS[modality]:
            raise ConfigError(unknown_key(where, name, _FIELDS[modality]))
        if number is None and name != "count":
            continue
        least = 0 if name == "count" else 1
        whole = isinstance(number, Integral) and not isinstance(number, bool)
        if not whole or not least <= int(number) < 1 << 31:
            raise ConfigError(
                f"{where} needs a whole number from {least} up as its {name}, not {number!r}."
            )
        parsed[name] = int(number)
    return MediaLimit(**parsed)
