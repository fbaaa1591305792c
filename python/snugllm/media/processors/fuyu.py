"""Fuyu reads a picture's patches as tokens, row by row, ahead of the text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from snugllm.arrays import Array
from snugllm.config.multimodal import Modality
from snugllm.config.section import Section
from snugllm.media.processors.interface import Header, Layout, Options, Processor, Slice, Tokenize
from snugllm.media.processors.pixels import BILINEAR, Pixels, cut_patches
from snugllm.media.processors.settings import bad_option, read_settings, whole_option

if TYPE_CHECKING:
    from PIL.Image import Image

    from snugllm.config import ModelConfig

_PATCH, _NEWLINE = "|SPEAKER|", "|NEWLINE|"
_SLICE_PATCHES = 512
_LONGEST_SIDE = 1 << 14


class FuyuProcessor(Processor):
    max_items: ClassVar[Mapping[Modality, int | None]] = {"image": 1}
    chat_placeholders: ClassVar[Mapping[Modality, str]] = {"image": ""}
    embedding_tokens: ClassVar[Mapping[Modality, str]] = {"image": _PATCH}

    def __init__(self, config: ModelConfig) -> None:
        settings = read_settings(config, "image_processor")
        size = settings.child("size")
        self._width = size.count("width", settings.count("target_width", 1920))
        self._height = size.count("height", settings.count("target_height", 1080))
        self._patch = Section(config.hf).count("patch_size", 30)
        self._padding = min(255, settings.count("padding_value", 1, least=0))
        self._pixels = Pixels(BILINEAR).overridden_by(settings)

    def defaults(self, modality: Modality) -> dict[str, Any]:
        return {
            "size": {"height": self._height, "width": self._width},
            "patch_size": {"height": self._patch, "width": self._patch},
        }

    def largest(self, modality: Modality, options: Options) -> Header:
        if set(options["patch_size"].values()) != {self._patch}:
            raise bad_option(f"patch_size must be {self._patch} a side, which the weights fix")
        width = whole_option(options["size"], "width", _LONGEST_SIDE)
        return Header(modality, width, whole_option(options["size"], "height", _LONGEST_SIDE))

    def layout(self, header: Header, options: Options) -> Layout:
        most, patch = self.largest("image", options), self._patch
        scale = min(1, most.width / header.width, most.height / header.height)
        size = (max(1, int(header.width * scale)), max(1, int(header.height * scale)))
        columns, rows = (-(-side // patch) for side in size)
        step = max(1, _SLICE_PATCHES // columns)
        counts = (columns * min(step, rows - first) for first in range(0, rows, step))
        return Layout(
            text=(_PATCH * columns + _NEWLINE) * rows,
            slices=tuple(Slice("vision", {"patches": count}, count) for count in counts),
            payload_shape=(rows * patch, columns * patch, 3),
            frame_size=size,
        )

    def preprocess(self, layout: Layout, decoded: Iterator[Image] | Array, payload: Array) -> None:
        width, height = layout.frame_size
        payload.fill(self._padding)
        picture = self._pixels.resize(next(iter(decoded)), layout.frame_size)
        payload[:height, :width] = np.asarray(picture)

    def encoder_inputs(self, layout: Layout, payload: Array, index: int) -> dict[str, Array]:
        columns = payload.shape[1] // self._patch
        height = layout.slices[0].num_embeddings // columns * self._patch
        patches = cut_patches(payload[index * height : (index + 1) * height], self._patch)
        return {"pixels": self._pixels.normalize(patches, channel_axis=3)}

    def build_prompt(
        self, prompt: str | Sequence[int], layouts: Sequence[Layout], tokenize: Tokenize
    ) -> list[int]:
        # These are pieces of the vocabulary, not special tokens, so a space may come before each.
        patch, newline, start, answer, text_only_start = (
            tokenize(piece)[-1] for piece in (_PATCH, _NEWLINE, "<s>", "<0x04>", "|ENDOFTEXT|")
        )
        ids = tokenize(prompt) if isinstance(prompt, str) else list(prompt)
        if ids[:1] == [text_only_start]:
            del ids[0]
        if ids[-1:] != [answer]:
            ids.append(answer)
        rows, columns = (side // self._patch for side in layouts[0].payload_shape[:2])
        return [*([patch] * columns + [newline]) * rows, start, *ids]
