"""Decides whether an item that is larger than the plan's still fits within the planned peak."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from snugllm.config.sizes import format_size
from snugllm.errors import RequestError
from snugllm.media.footprint import item_bytes, largest_rows, planned_item
from snugllm.media.prompt import PromptItem
from snugllm.media.settings import MediaSettings

if TYPE_CHECKING:
    from snugllm.memory import MemoryPlan

_Rows = Mapping[str, Mapping[str, int]]
_OWN_OPTIONS = "this request's mm_processor_kwargs"


def borrowed_bytes(plan: MemoryPlan, settings: MediaSettings, item: PromptItem) -> int:
    """How much of the preprocessing cache must stand empty while the item is encoded."""
    needs, layout, source = plan.media, item.layout, item.source
    assert needs is not None
    largest = max(each.num_embeddings for each in layout.slices)
    if largest > needs.encoder_cache_rows:
        raise RequestError(
            f"it needs {largest:,} tokens from one run of the encoder, and the plan holds "
            f"{needs.encoder_cache_rows:,}. Start the engine with {_OWN_OPTIONS}."
        )
    decoding = 0 if isinstance(source, np.ndarray) else source.decode_bytes(layout)
    host = item_bytes(plan.model(), layout, decoding, item.header.height)
    borrowed = max(0, host - needs.item_bytes)

    rows = largest_rows(layout.slices)
    if _exceeds(rows, needs.encoder_rows):
        arena = max(0, plan.encoder_bytes(rows) - plan.encoder_bytes(needs.encoder_rows))
        if arena and plan.device != "cpu":
            cure = _hint(plan, settings, item, host) or _OWN_OPTIONS
            raise _refusal(item, f"{format_size(arena)} more GPU memory", cure)
        borrowed += arena * len(plan.ranks)
    if (missing := borrowed - plan.mm_processor_cache_bytes) > 0:
        gigabytes = math.ceil(borrowed / (1 << 30) * 1000) / 1000
        cures = (_hint(plan, settings, item, host), f"mm_processor_cache_gb={gigabytes:g}")
        raise _refusal(
            item, f"{format_size(missing)} more memory", " or with ".join(filter(None, cures))
        )
    return borrowed


def _exceeds(rows: _Rows, planned: _Rows) -> bool:
    return any(count > planned[name][key] for name in rows for key, count in rows[name].items())


def _hint(plan: MemoryPlan, settings: MediaSettings, item: PromptItem, host: int) -> str | None:
    """The limits whose plan would cover the item, if its own size as a hint does."""
    header, modality = item.header, item.header.modality
    limit = replace(
        settings.limits[modality],
        width=header.width or None,
        height=header.height or None,
        num_frames=len(item.layout.frames) if modality == "video" else None,
        length=header.num_samples or None,
    )
    layout, planned = planned_item(settings, modality, limit, plan.model(), plan.max_model_len)
    if host > planned or _exceeds(largest_rows(item.layout.slices), largest_rows(layout.slices)):
        return None
    limits = {name: each.to_dict() for name, each in {**settings.limits, modality: limit}.items()}
    return f"limit_mm_per_prompt={json.dumps(limits)}"


def _refusal(item: PromptItem, need: str, cure: str) -> RequestError:
    size = f"at {item.header.width}x{item.header.height} " if item.header.width else ""
    return RequestError(
        f"{size}it needs {need} than the plan can spare. Send a smaller one, or start the engine "
        f"with {cure}."
    )
