"""Turns a prompt with media into tokens and undecoded items, or refuses it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from snugllm._native import MediaCache, media_key
from snugllm.arrays import Array, Ints
from snugllm.config.multimodal import MODALITIES, Modality, unknown_key
from snugllm.errors import RequestError
from snugllm.media import uuids
from snugllm.media.decoding.item import Item
from snugllm.media.errors import naming
from snugllm.media.placeholders import Expander, TooLong, rotary_positions
from snugllm.media.processors.interface import Header, Layout, Options
from snugllm.media.reader import FileItem, Reader, listed
from snugllm.media.settings import MediaSettings, ReadOptions, merge_options, merge_read_options
from snugllm.record import record

if TYPE_CHECKING:
    from snugllm.text.tokenizer import Tokenizer

_MAX_UUID_LENGTH = 1024
_MAX_COUNTED_EXCESS = 1 << 16


@dataclass(eq=False)
class PromptItem:
    """An image, a clip or a piece of audio, which is decoded only when a step needs it."""

    name: str
    """For messages, such as `Image 2`."""
    header: Header
    layout: Layout
    source: Item | FileItem | Array
    """Or the cached payload of an item that was given by its uuid, pinned until it is done."""
    key: bytes = b""
    number: int = 0
    """Its place among the pieces of a recording."""
    is_kept: bool = True
    """Whether its payload goes into the preprocessing cache."""
    borrowed_bytes: int = 0
    """What it needs beyond the plan's item, which the preprocessing cache makes way for."""
    looked_up: bool = False
    """Whether it has counted as a hit or a miss of the preprocessing cache."""
    is_heard: bool = False
    """Whether a pass over this piece has been started."""

    def slice_key(self, index: int) -> bytes:
        return media_key(self.key, str(index).encode())


@dataclass(frozen=True, eq=False)
class Pass:
    """One of the sequences that a completion runs, in turn."""

    token_ids: Ints
    piece: PromptItem | None = None
    """What cross attention reads."""
    choices: Sequence[int] | None = None
    """If set, it only picks the likeliest of these tokens, and adds nothing to the output."""
    mask: Callable[[], Ints] | None = None
    """Gives the tokens that may come next, as `Step.token_masks` holds them."""


@dataclass(frozen=True, eq=False)
class MediaPrompt:
    token_ids: Ints
    slices: Sequence[tuple[PromptItem, int, Ints]] = ()
    """In prompt order: an item, one of its slices, and the positions that take its output."""
    bidirectional: bool = False
    rotary_positions: Ints | None = None
    pieces: Sequence[PromptItem] = ()
    """For cross attention: what the encoder reads for each of the sequences, in turn."""

    def passes(self) -> Generator[Pass, int, None]:
        yield Pass(self.token_ids)

    def scheduler_arguments(self, piece: PromptItem | None) -> dict[str, Any]:
        """For `Scheduler.add`."""
        if piece is not None:
            return {"cross_key": piece.slice_key(0)}
        spans = [(item.slice_key(i), where, self.bidirectional) for item, i, where in self.slices]
        return {"media": spans, "rotary_positions": self.rotary_positions}


@record
class MediaPreparer:
    """Keeps no state of its own, so that any thread may call it."""

    settings: MediaSettings
    reader: Reader
    cache: MediaCache
    tokenizer: Tokenizer | None
    max_model_len: int
    num_position_axes: int
    price: Callable[[PromptItem], int]
    """An item's `borrowed_bytes`. Refuses one that cannot fit."""

    def prepare(
        self, prompt: str | Sequence[int], fields: Mapping[str, Any], add_special_tokens: bool
    ) -> MediaPrompt | None:
        settings = self.settings
        options = merge_options(settings.options, fields.get("mm_processor_kwargs"))
        reading = merge_read_options(settings.reading, fields.get("media_io_kwargs"))
        given = given_items(fields)
        for modality, entries in given.items():
            self.check_count(modality, len(entries))
        if not given:
            return None
        if self.tokenizer is None:
            raise RequestError("Media need the tokenizer, which skip_tokenizer_init left out.")
        expander = Expander(settings.processor, self.tokenizer, self.max_model_len)

        items: dict[Modality, list[PromptItem]] = {}
        named: dict[bytes, list[PromptItem]] = {}
        scope, num_embeddings = ascii(fields.get("cache_salt")), 0
        for modality, entries in given.items():
            for index, (data, uuid) in enumerate(entries):
                name = f"{modality.capitalize()} {index + 1}"
                alias = _key(b"uuid", uuid, modality, scope, options[modality], reading)
                with naming(name, modality):
                    if data is None:
                        pieces = self._recall(name, alias if uuid else None, options[modality])
                    else:
                        pieces = self._open(name, modality, data, options[modality], reading)
                if uuid is not None and data is not None:
                    named[alias] = pieces
                items.setdefault(modality, []).extend(pieces)
                num_embeddings += sum(each.layout.num_embeddings for each in pieces)
                # Counting goes on past the context, for the message, but not without end.
                if num_embeddings > self.max_model_len + _MAX_COUNTED_EXCESS:
                    raise self._too_long([item for each in items.values() for item in each], None)
        every = [item for each in items.values() for item in each]
        if num_embeddings >= self.max_model_len:
            raise self._too_long(every, None)
        layouts = {m: [item.layout for item in each[: len(given[m])]] for m, each in items.items()}
        try:
            token_ids, order, positions = expander.expand(prompt, layouts, add_special_tokens)
        except TooLong:
            raise self._too_long(every, None) from None
        if len(token_ids) >= self.max_model_len:
            raise self._too_long(every, len(token_ids))
        for item in every:
            modality = item.header.modality
            with naming(item.name, modality):
                item.borrowed_bytes = self.price(item)
                if not isinstance(item.source, np.ndarray):
                    details = (item.header, scope, options[modality], reading)
                    item.key = _key(item.source.digest(), *details)
        for alias, pieces in named.items():
            uuids.remember(self.cache, alias, [(each.key, each.header) for each in pieces])
            for each in pieces:
                each.is_kept = True
        if settings.processor.window_samples:
            return MediaPrompt(token_ids, pieces=every)
        return self._placed([items[m][i] for m, i in order], token_ids, positions)

    def _open(
        self, name: str, modality: Modality, data: object, options: Options, reading: ReadOptions
    ) -> list[PromptItem]:
        layout = self.settings.processor.layout
        pieces = self.reader.open(modality, data, options, reading).pieces
        # A long recording would fill the cache as it went, for what takes a moment to make again.
        is_kept = len(pieces) == 1
        return [
            PromptItem(name, each.header, layout(each.header, options), each, b"", number, is_kept)
            for number, each in enumerate(pieces)
        ]

    def _recall(self, name: str, alias: bytes | None, options: Options) -> list[PromptItem]:
        if alias is None:
            raise RequestError("it is None and has no uuid. Give its data.")
        found, pieces = uuids.recall(self.cache, alias), []
        for number, (key, header, payload) in enumerate(found):
            layout = self.settings.processor.layout(header, options)
            if payload is None and header.sound.is_silent:
                # Silence is never decoded, so it is never cached.
                payload = np.broadcast_to(np.zeros(1, layout.payload_type), layout.payload_shape)
            if payload is not None:
                pieces.append(
                    PromptItem(name, header, layout, payload, key, number, looked_up=True)
                )
        if not pieces or len(pieces) < len(found):
            raise RequestError("its uuid is not in the media cache. Send its data with the uuid.")
        return pieces

    def _placed(self, items: Sequence[PromptItem], token_ids: Ints, positions: Ints) -> MediaPrompt:
        slices, spans = [], []
        bidirectional = self.settings.processor.bidirectional
        start = 0
        for item in items:
            spans.append((item.layout, positions[start : start + item.layout.num_embeddings]))
            for index, each in enumerate(item.layout.slices):
                slices.append((item, index, positions[start : start + each.num_embeddings]))
                start += each.num_embeddings
        rotary = rotary_positions(len(token_ids), spans, self.num_position_axes)
        return MediaPrompt(token_ids, slices, bidirectional, rotary)

    def check_count(self, modality: Modality, count: int) -> None:
        processor = self.settings.processor
        if modality not in processor.max_items:
            takes = " and ".join(processor.max_items)
            raise RequestError(f"This model takes no {modality}, only {takes}.", modality)
        limit, own = self.settings.limits[modality].count, processor.max_items[modality]
        if count <= limit:
            return
        cure = (
            f'Send fewer, or start the engine with limit_mm_per_prompt={{"{modality}": {count}}}.'
        )
        if own is not None and count > own:
            cure = f"The model itself takes at most {own}, so send them in separate prompts."
        raise RequestError(
            f"At most {limit} {modality}(s) may be provided in one prompt (limit_mm_per_prompt), "
            f"and this one has {count}. {cure}",
            modality,
        )

    def _too_long(self, items: Sequence[PromptItem], num_tokens: int | None) -> RequestError:
        counts = [item.layout.num_embeddings for item in items]
        total = (
            f"{num_tokens}" if num_tokens else f"at least {max(sum(counts), self.max_model_len)}"
        )
        message = (
            f"The prompt is too long: it has {total} tokens, but this model's maximum context "
            f"length is {self.max_model_len} tokens (max_model_len), output included."
        )
        if not any(counts):
            return RequestError(f"{message} Shorten the prompt.", "prompt")
        each = ", ".join(map(str, counts[:12])) + ", ..." * (len(counts) > 12)
        keys = {key for item in items for key in self.settings.options[item.header.modality]}
        return RequestError(
            f"{message} Its media take {sum(counts)} ({each}). Raise max_model_len, send fewer or "
            f"smaller items, or shrink them with mm_processor_kwargs ({', '.join(sorted(keys))}).",
            "prompt",
        )


def given_items(fields: Mapping[str, Any]) -> dict[Modality, list[tuple[object, str | None]]]:
    """Each modality that has items, with each item's data and uuid."""
    data, named = (_by_modality(fields, name) for name in ("multi_modal_data", "multi_modal_uuids"))
    given: dict[Modality, list[tuple[object, str | None]]] = {}
    for modality in MODALITIES:
        ids = named.get(modality)
        ids = [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]
        items = (
            [None] * len(ids) if data.get(modality) is None else listed(modality, data[modality])
        )
        if ids and len(ids) != len(items):
            raise RequestError(
                f"multi_modal_uuids has {len(ids)} entries for {len(items)} {modality} item(s). "
                "Give one for each item, with None where it has no uuid.",
                "multi_modal_uuids",
            )
        for uuid in ids:
            if uuid is not None and not (
                isinstance(uuid, str) and 0 < len(uuid) <= _MAX_UUID_LENGTH
            ):
                raise RequestError(
                    f"A uuid is a string of 1 to {_MAX_UUID_LENGTH} characters, not {uuid!r:.60}.",
                    "multi_modal_uuids",
                )
        if items:
            given[modality] = list(zip(items, ids or [None] * len(items), strict=True))
    return given


def _by_modality(fields: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = fields.get(name)
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise RequestError(f'{name} must be a mapping such as {{"image": ...}}.', name)
    for key in value:
        if key not in MODALITIES:
            raise RequestError(unknown_key(name, key, MODALITIES), name)
    return value


def _key(content: bytes, *details: object) -> bytes:
    return media_key(content, ascii(details).encode())
