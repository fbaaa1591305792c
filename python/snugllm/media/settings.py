"""A model's processor together with the engine's media arguments, checked against each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.multimodal import MediaLimit, Modality, parse_limits
from snugllm.errors import ConfigError, RequestError
from snugllm.media.options import (
    ReadOptions,
    default_options,
    merge_options,
    merge_read_options,
)
from snugllm.media.processors import load_processor
from snugllm.media.processors.interface import Options, Processor


@dataclass(frozen=True)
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
        options = merge_options(default_options(processor), args.mm_processor_kwargs)
        reading = merge_read_options(ReadOptions(), args.media_io_kwargs)
        for modality, each in options.items():
            processor.layout(processor.largest(modality, each), each)
    except RequestError as error:
        raise ConfigError(str(error)) from None
    return MediaSettings(processor, limits, options, reading)
