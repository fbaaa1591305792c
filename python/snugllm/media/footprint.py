"""The memory that media take: what the plan reserves, and what one real item needs of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.multimodal import MediaLimit, Modality
from snugllm.errors import ConfigError, RequestError
from snugllm.graph.model import Model
from snugllm.graph.stages import stages_of
from snugllm.media.decoding import item
from snugllm.media.decoding.process import SPARE_BYTES
from snugllm.media.processors.interface import Header, Layout, Slice
from snugllm.media.settings import MediaSettings, load_settings
from snugllm.record import record

_MIB = 1 << 20
# Resident once imported and used: Pillow with its codecs, and FFmpeg.
_PILLOW_BYTES = 16 * _MIB
_FFMPEG_BYTES = 40 * _MIB
# The decoder process's own interpreter and numpy, whose code it shares with the engine's.
_PROCESS_BYTES = 16 * _MIB + SPARE_BYTES
_MAX_ENCODER_CACHE_BYTES = 256 * _MIB
_ENCODER_CACHE_SHARE_OF_BUDGET = 1 / 32
# Processors work within this many pictures of `frame_size`, at Pillow's 4 bytes a pixel.
_RESIZED_COPIES = 3
_SPECTROGRAM_BYTES = 24 * _MIB


@record
class ModalityLimit:
    """The largest item that the plan reserves for."""

    modality: str
    count: int
    max_pixels: int | None
    """Of a picture or a frame, once resized."""
    max_tokens: int
    item_bytes: int
    """Its size in the preprocessing cache."""


@record
class MediaNeeds:
    encoder_rows: Mapping[str, Mapping[str, int]]
    """For each encoder, the row counts of its largest run."""
    encoder_cache_rows: int
    encoder_cache_bytes: int
    item_bytes: int
    """For the one item that is being decoded or encoded."""
    library_bytes: int
    min_step_tokens: int
    limits: Sequence[ModalityLimit]

    @property
    def working_bytes(self) -> int:
        return self.item_bytes + self.library_bytes


def active_modalities(args: EngineArgs, config: ModelConfig) -> frozenset[str]:
    settings = load_settings(args, config)
    return frozenset(settings.active if settings else ())


def media_needs(
    args: EngineArgs, config: ModelConfig, model: Model, max_model_len: int
) -> MediaNeeds | None:
    """None when no modality is on."""
    settings = load_settings(args, config)
    if settings is None or not settings.active:
        return None
    limits, slices, item_sizes = [], [], []
    prompt_rows = largest_output = 0
    for modality, limit in settings.limits.items():
        if not limit.count:
            limits.append(ModalityLimit(modality, 0, None, 0, 0))
            continue
        options = settings.options[modality]
        largest = settings.processor.largest(modality, options)
        layout, num_bytes = planned_item(settings, modality, limit, model, max_model_len)
        slices += [_within(each, max_model_len) for each in layout.slices]
        item_sizes.append(num_bytes)
        num_tokens = min(layout.num_embeddings, max_model_len)
        prompt_rows += limit.count * num_tokens
        # Hints do not shrink this floor: the scheduler could never serve an item above it.
        unhinted = settings.processor.layout(largest, options).slices
        outputs = (each.num_embeddings for each in (*unhinted, *layout.slices))
        largest_output = min(max(largest_output, *outputs), max_model_len)
        pixels = math.prod(layout.frame_size) or None
        limits.append(
            ModalityLimit(modality, limit.count, pixels, num_tokens, payload_bytes(layout))
        )

    row_bytes = 4 * model.media_width
    most_bytes = _MAX_ENCODER_CACHE_BYTES
    if args.memory_budget:
        most_bytes = min(most_bytes, int(args.memory_budget * _ENCODER_CACHE_SHARE_OF_BUDGET))
    cache_rows = max(largest_output, min(prompt_rows, max_model_len, most_bytes // row_bytes))
    active = set(settings.active)
    codecs = _PILLOW_BYTES * (active != {"audio"}) + _FFMPEG_BYTES * (active != {"image"})
    return MediaNeeds(
        encoder_rows=largest_rows(slices),
        encoder_cache_rows=cache_rows,
        encoder_cache_bytes=cache_rows * row_bytes,
        item_bytes=max(item_sizes),
        library_bytes=_PROCESS_BYTES + codecs,
        min_step_tokens=largest_output if settings.processor.bidirectional else 1,
        limits=tuple(limits),
    )


def media_savings(args: EngineArgs, config: ModelConfig) -> list[dict[str, Any]]:
    """Changes of arguments that shrink the media's share, mildest first."""
    settings = load_settings(args, config)
    if settings is None or not {"image", "video"} & set(settings.active):
        return []
    given = dict(args.limit_mm_per_prompt or {})

    def hinted(side: int) -> dict[str, Any]:
        hints = {}
        for modality in settings.active:
            limit = settings.limits[modality]
            width, height = (min(each or side, side) for each in (limit.width, limit.height))
            hints[modality] = replace(limit, width=width, height=height).to_dict()
        return given | hints

    steps = [hinted(1024), hinted(512)]
    if {"image", "video"} <= set(settings.active):
        steps += [given | {"video": 0}, hinted(512) | {"video": 0}]
    steps.append(given | dict.fromkeys(settings.active, 0))
    return [{"limit_mm_per_prompt": each} for each in steps]


def payload_bytes(layout: Layout) -> int:
    return math.prod(layout.payload_shape) * (1 if layout.payload_type == "uint8" else 4)


def largest_rows(slices: Iterable[Slice]) -> dict[str, dict[str, int]]:
    rows: dict[str, dict[str, int]] = {}
    for each in slices:
        counts = rows.setdefault(each.encoder, {})
        for name, count in each.num_rows.items():
            counts[name] = max(counts.get(name, 0), count)
    return rows


def item_bytes(model: Model, layout: Layout, decode_bytes: int, source_height: int) -> int:
    """The host memory of one item: its payload, beside decoding it or running one slice."""
    width, height = layout.frame_size
    # Pillow resizes the rows first, so the source's height meets the new width.
    resizing = 4 * width * (_RESIZED_COPIES * height + source_height)
    if not width:
        resizing = _SPECTROGRAM_BYTES
    running = 0
    for name, rows in largest_rows(layout.slices).items():
        program = model.encoders[name]
        floats = sum(rows[each.rows.name] * each.width for each in program.float_inputs.values())
        output = rows[program.output.rows.name] * program.output.width if program.output else 0
        # Stages pass on the residual stream, and parts of the output that are ready early.
        first = next(iter(stages_of(model, name).values())).output
        carried = rows[first.rows.name] * first.width if first else 0
        running = max(running, 8 * (floats + output + carried))
    return payload_bytes(layout) + max(decode_bytes + resizing, running)


def planned_item(
    settings: MediaSettings, modality: Modality, limit: MediaLimit, model: Model, max_model_len: int
) -> tuple[Layout, int]:
    """The layout and `item_bytes` of the item that the hints describe.

    What they leave out is as large as the model allows.
    """
    options = settings.options[modality]
    largest = settings.processor.largest(modality, options)
    header = replace(
        largest,
        width=limit.width or largest.width,
        height=limit.height or largest.height,
        num_samples=min(limit.length or largest.num_samples, largest.num_samples),
    )
    try:
        layout = settings.processor.layout(header, options)
        if modality == "video":
            # No more frames than the context holds.
            count = limit.num_frames or len(layout.frames)
            fitting = len(layout.frames) * max_model_len // layout.num_embeddings + 1
            header = replace(header, num_frames=min(count, fitting), fps=None)
            layout = settings.processor.layout(header, options)
    except RequestError as error:
        raise ConfigError(f"The size hint in limit_mm_per_prompt[{modality!r}]: {error}") from None
    return layout, item_bytes(model, layout, *_decoding(header, limit))


def _decoding(header: Header, limit: MediaLimit) -> tuple[int, int]:
    """The bytes that decoding the planned item's source takes, and that source's height.

    A hinted size holds in any format. Otherwise the plan is for what a phone usually saves.
    """
    hinted = limit.width or limit.height
    if header.modality == "audio":
        return item.audio_bytes(header), 0
    if header.modality == "video":
        if hinted:
            return item.video_bytes(header, item.WORST_VIDEO_BITS_PER_PIXEL), header.height
        return item.video_bytes(Header("video", *item.CLIP_SIZE)), max(item.CLIP_SIZE)
    if hinted:
        return item.HINTED_BYTES_PER_PIXEL * header.width * header.height, header.height
    return item.PHOTO_BYTES_PER_PIXEL * math.prod(item.PHOTO_SIZE), max(item.PHOTO_SIZE)


def _within(piece: Slice, max_model_len: int) -> Slice:
    """A slice whose output is longer than the context never runs."""
    if piece.num_embeddings <= max_model_len:
        return piece
    rows = {
        name: -(-count * max_model_len // piece.num_embeddings) + 1
        for name, count in piece.num_rows.items()
    }
    return Slice(piece.encoder, rows, max_model_len)
