"""The engine's media arguments and a request's overrides, checked against the processor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.multimodal import MODALITIES, MediaLimit, Modality, parse_limits, unknown_key
from snugllm.errors import ConfigError, RequestError
from snugllm.media.processors import load_processor
from snugllm.media.processors.interface import Options, Processor
from snugllm.record import record

SCOPES: Mapping[Modality, str] = {
    "image": "images_kwargs",
    "video": "videos_kwargs",
    "audio": "audio_kwargs",
}
_READ_KEYS: Mapping[Modality, tuple[str, ...]] = {
    "image": ("rgba_background_color",),
    "video": ("num_frames",),
    "audio": (),
}
_LARGEST_NUMBER = 1 << 31


@record
class ReadOptions:
    background: tuple[int, int, int] = (255, 255, 255)
    """What shows through transparent pixels."""
    max_frames: int | None = None
    """The processor chooses among at most this many of a clip's frames."""


@record
class MediaSettings:
    processor: Processor
    limits: Mapping[Modality, MediaLimit]
    """For each modality that the model takes, within the model's own limit."""
    options: Mapping[Modality, Options]
    reading: ReadOptions

    @property
    def active(self) -> list[Modality]:
        return [modality for modality, limit in self.limits.items() if limit.count]


def load_settings(args: EngineArgs, config: ModelConfig) -> MediaSettings | None:
    """None for a model that takes only text."""
    processor = load_processor(config)
    if processor is None:
        if args.mm_processor_kwargs:
            raise ConfigError(f"{config.name} takes only text. Remove mm_processor_kwargs.")
        return None
    asked = parse_limits(args.limit_mm_per_prompt, args.language_model_only)
    limits = {
        modality: replace(asked[modality], count=min(asked[modality].count, most or 1 << 31))
        for modality, most in processor.max_items.items()
    }
    if processor.window_samples and not limits["audio"].count:
        raise ConfigError(f"{config.name} cannot run without audio. Allow it an audio item.")
    try:
        defaults = {modality: processor.defaults(modality) for modality in limits}
        options = merge_options(defaults, args.mm_processor_kwargs)
        reading = merge_read_options(ReadOptions(), args.media_io_kwargs)
        for modality, each in options.items():
            processor.layout(processor.largest(modality, each), each)
    except RequestError as error:
        raise ConfigError(str(error)) from None
    return MediaSettings(processor, limits, options, reading)


def merge_options(base: Mapping[Modality, Options], given: object) -> dict[Modality, Options]:
    """Lays `mm_processor_kwargs` over `base`. A key within a scope wins over a plain one."""
    where = "mm_processor_kwargs"
    overrides = _mapping(where, given)
    scopes = [SCOPES[modality] for modality in base]
    known = {key for options in base.values() for key in options}
    for key in overrides:
        if key not in known and key not in scopes:
            raise RequestError(unknown_key(where, key, [*known, *scopes]), where)
    merged: dict[Modality, Options] = {}
    for modality, options in base.items():
        plain = {key: value for key, value in overrides.items() if key in options}
        scoped = f"{where}[{SCOPES[modality]!r}]"
        merged[modality] = _merge(
            scoped, _merge(where, options, plain), overrides.get(SCOPES[modality])
        )
    return merged


def merge_read_options(base: ReadOptions, given: object) -> ReadOptions:
    """Lays `media_io_kwargs` over `base`."""
    where = "media_io_kwargs"
    overrides = _mapping(where, given)
    values: dict[str, Any] = {}
    for modality, options in overrides.items():
        if modality not in MODALITIES:
            raise RequestError(unknown_key(where, modality, MODALITIES), where)
        inner = f"{where}[{modality!r}]"
        for key, value in _mapping(inner, options).items():
            if key not in _READ_KEYS[modality]:
                raise RequestError(unknown_key(inner, key, _READ_KEYS[modality]), where)
            values[key] = value
    if "rgba_background_color" in values:
        color = values["rgba_background_color"]
        triple = isinstance(color, list | tuple) and len(color) == 3
        if not triple or not all(_is_whole(each) and 0 <= each <= 255 for each in color):
            raise _wrong(where, "rgba_background_color", "three numbers from 0 to 255", color)
        base = replace(base, background=(int(color[0]), int(color[1]), int(color[2])))
    if "num_frames" in values:
        count = values["num_frames"]
        if not _is_whole(count) or not (count > 0 or count == -1):
            raise _wrong(where, "num_frames", "a positive whole number, or -1 for no limit", count)
        base = replace(base, max_frames=None if count == -1 else int(count))
    return base


def _mapping(where: str, given: object) -> Mapping[Any, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise RequestError(f"{where} must be a mapping, not {given!r:.80}.", _argument(where))
    return given


def _merge(where: str, base: Options, given: object) -> Options:
    merged = dict(base)
    for key, value in _mapping(where, given).items():
        if key not in base:
            raise RequestError(unknown_key(where, key, base), _argument(where))
        if value is not None:
            merged[key] = _checked(where, key, base[key], value)
    return merged


def _checked(where: str, key: str, default: object, value: Any) -> object:
    inner = f"{where}[{key!r}]"
    if isinstance(default, Mapping):
        return _merge(inner, default, value)
    if default is None and isinstance(value, Mapping):
        return _merge(inner, dict.fromkeys(map(str, value), 1), value)
    if isinstance(default, bool):
        if not isinstance(value, bool):
            raise _wrong(where, key, "true or false", value)
        return value
    number = isinstance(value, Real) and not isinstance(value, bool)
    if not number or not 0 < value < _LARGEST_NUMBER:
        raise _wrong(where, key, "a positive number", value)
    if value == math.floor(value):
        return float(value) if isinstance(default, float) else int(value)
    if isinstance(default, int):
        raise _wrong(where, key, "a positive whole number", value)
    return float(value)


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _wrong(where: str, key: str, expected: str, value: object) -> RequestError:
    return RequestError(
        f"In {where}, {key} must be {expected}, not {value!r:.80}.", _argument(where)
    )


def _argument(where: str) -> str:
    return where.partition("[")[0]
