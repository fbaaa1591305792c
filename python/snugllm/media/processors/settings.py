"""Reads a checkpoint's preprocessing settings, and checks the options that override them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from snugllm.config.files import read_json
from snugllm.config.section import Section
from snugllm.errors import RequestError

if TYPE_CHECKING:
    from snugllm.config import ModelConfig
    from snugllm.media.processors.interface import Options

_COMBINED = "processor_config.json"
_SEPARATE = "preprocessor_config.json"
_VIDEO = "video_preprocessor_config.json"


def read_settings(
    config: ModelConfig, part: Literal["image_processor", "video_processor", "feature_extractor"]
) -> Section:
    """transformers 5 keeps every part in one file. Before it, each had its own."""
    combined = Section(config.files.json(_COMBINED) or {}, _COMBINED)
    if combined.has(part):
        return combined.child(part)
    if part == "video_processor":
        own = config.files.json(_VIDEO)
        return Section(own, _VIDEO) if own else read_settings(config, "image_processor")
    path = config.files.first(_SEPARATE)
    return Section(read_json(path) if path else {}, _SEPARATE)


def bad_option(problem: str) -> RequestError:
    return RequestError(f"mm_processor_kwargs: {problem}.", "mm_processor_kwargs")


def whole_option(options: Options, name: str, most: int, least: int = 1) -> int:
    value = options[name]
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not least <= value <= most or value != int(value):
        raise bad_option(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)
