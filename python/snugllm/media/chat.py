"""Takes the media out of chat messages, and leaves what the template needs in their place."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from snugllm.config.multimodal import Modality
from snugllm.config.spelling import did_you_mean
from snugllm.errors import RequestError
from snugllm.media.fetch import MediaURL
from snugllm.media.processors.interface import Processor
from snugllm.media.settings import SCOPES
from snugllm.text.control_tokens import Spliced
from snugllm.text.messages import TEXT_PARTS, text_part
from snugllm.text.messages import Message as Message

_PARTS: Mapping[str, Modality] = {
    "image_url": "image",
    "input_image": "image",
    "image_pil": "image",
    "image": "image",
    "video_url": "video",
    "video": "video",
    "audio_url": "audio",
    "input_audio": "audio",
    "audio": "audio",
}
# What a part may hold that is no setting of the processor. The decoder finds the format itself.
_NO_SETTINGS = frozenset(
    (*_PARTS, "type", "url", "data", "uuid", "format", "mime_type", "media_type", "filename")
).union(("name", "cache_control"))
# `detail="low"`, in the terms of each processor. OpenAI's is 512 x 512 pixels.
_LOW_DETAIL = {
    "max_pixels": 512 * 512,
    "do_image_splitting": False,
    "do_pan_and_scan": False,
    "max_dynamic_patch": 1,
}


def split_chat(
    messages: Sequence[Message],
    processor: Processor | None,
    as_text: bool,
    writable: Collection[str] = (),
) -> tuple[list[Message], dict[str, Any]]:
    """The messages for the template, and the media as fields of a prompt. Nothing is fetched."""
    data: dict[Modality, list[object]] = {}
    uuids: dict[Modality, list[object]] = {}
    settings: dict[Modality, list[dict[str, Any]]] = {}
    result: list[Message] = []
    for message in messages:
        content = message.get("content")
        if not isinstance(content, list | tuple):
            result.append(message)
            continue
        parts, has_media = [], False
        for part in content:
            if (kind := _media_kind(part)) is None:
                parts.append(part)
                continue
            modality, has_media = _PARTS[kind], True
            data.setdefault(modality, []).append(_source(part, kind))
            uuids.setdefault(modality, []).append(part.get("uuid"))
            settings.setdefault(modality, []).append(_settings(part, kind))
            parts.append({"type": modality})
        if processor is not None and has_media:
            parts = _with_placeholders(parts, processor, as_text, writable)
        result.append({**message, "content": parts})
    if not data:
        return result, {}
    fields: dict[str, Any] = {"multi_modal_data": data, "multi_modal_uuids": uuids}
    for modality, each in settings.items():
        known = (
            processor.defaults(modality) if processor and modality in processor.max_items else None
        )
        if known is not None and (shared := _shared_settings(modality, each, known)):
            fields.setdefault("mm_processor_kwargs", {})[SCOPES[modality]] = shared
    return result, fields


def plain_text(messages: Sequence[Message]) -> str:
    """All the text of a conversation whose media have been taken out."""
    texts: list[str] = []
    for message in messages:
        content = message.get("content") or ()
        texts += [content] if isinstance(content, str) else map(_text, content)
    return "\n".join(filter(None, texts))


def _media_kind(part: object) -> str | None:
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type") or next((key for key in _PARTS if key in part), "text")
    if kind in TEXT_PARTS:
        return None
    if not isinstance(kind, str) or kind not in _PARTS:
        raise RequestError(
            f"A message part cannot be of type {kind!r:.60}.{did_you_mean(kind, _PARTS)} "
            f"Use text or one of {', '.join(_PARTS)}.",
            "messages",
        )
    return kind


def _source(part: Mapping[str, Any], kind: str) -> object:
    """A part may come from a remote client, so none of its strings is ever taken for a path."""
    field = "image_url" if kind == "input_image" else kind
    value = part.get(field, part.get("url"))
    if isinstance(value, Mapping):
        value = value.get("data" if kind == "input_audio" else "url")
    if value is None or (isinstance(value, str) and not value):
        if part.get("uuid") is not None:
            return None
    elif isinstance(value, str):
        encoded = kind == "input_audio" and not value.startswith("data:")
        return MediaURL(f"data:;base64,{value}" if encoded else value)
    elif kind in ("image_pil", "image", "video", "audio"):
        return value
    inner = '{"data": "<base64>"}' if kind == "input_audio" else '{"url": "..."}'
    raise RequestError(
        f'A part of type {kind} must hold its media, as in {{"{field}": '
        f"{inner if field.endswith(('_url', '_audio')) else '...'}}}.",
        "messages",
    )


def _settings(part: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """Such as `max_pixels`, beside a part's URL or beside its type."""
    inner = part.get("image_url" if kind == "input_image" else kind)
    given = {**part, **inner} if isinstance(inner, Mapping) else part
    return {
        key: each for key, each in given.items() if key not in _NO_SETTINGS and each is not None
    }


def _shared_settings(
    modality: Modality, parts: list[dict[str, Any]], known: Collection[str]
) -> dict[str, Any]:
    """A processor takes one set for all the items of a modality."""
    is_low = {part.pop("detail", None) == "low" for part in parts} == {True}
    for part in parts:
        for key in part.keys() | parts[0].keys():
            if key not in known:
                takes = f"only {', '.join(known)}" if known else "no settings"
                raise RequestError(
                    f"A part has {key!r:.60}, but for {modality} this model takes {takes}. "
                    "Leave it out.",
                    "messages",
                )
            if part.get(key) != parts[0].get(key):
                raise RequestError(
                    f"{key} must be the same on every {modality} part of a conversation. "
                    "Give it on each, or once in mm_processor_kwargs.",
                    "messages",
                )
    low = {key: each for key, each in _LOW_DETAIL.items() if key in known} if is_low else {}
    return low | parts[0]


def _text(part: object) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
    return text if isinstance(text, str) else ""


def _with_placeholders(
    parts: list[Any], processor: Processor, as_text: bool, writable: Collection[str]
) -> list[Any]:
    """A `writable` placeholder in the text of its item's message stands for the item."""
    kinds: list[Any] = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
    unplaced = {
        placeholder: kinds.count(modality)
        for modality, placeholder in processor.placeholders.items()
        if placeholder in writable
    }
    before = dict(unplaced)
    texts = [_spliced(_text(part), unplaced) for part in parts]
    written = {placeholder: count - unplaced[placeholder] for placeholder, count in before.items()}
    result, joined, after_text = [], [""], False
    for part, modality, text in zip(parts, kinds, texts, strict=True):
        if modality not in processor.placeholders:
            result.append(text_part(text) if text.pieces[1:] else part)
        elif written.get(placeholder := processor.placeholders[modality]):
            written[placeholder] -= 1
            continue
        else:
            text = Spliced.of(("", processor.chat_placeholders.get(modality, placeholder), ""))
            result.append(text_part(text) if modality in processor.chat_as_text else part)
        joined[-1] += "\n" * after_text + text.pieces[0]
        joined += text.pieces[1:]
        after_text = modality not in processor.placeholders
    return [text_part(Spliced.of(joined))] if as_text else result


def _spliced(text: str, unplaced: dict[str, int]) -> Spliced:
    """Takes the first placeholders in a text as ours, while their items last."""
    pieces, done = [], 0
    for match in re.finditer("|".join(map(re.escape, unplaced)), text) if unplaced else ():
        if unplaced[match[0]]:
            unplaced[match[0]] -= 1
            pieces += [text[done : match.start()], match[0]]
            done = match.end()
    return Spliced.of([*pieces, text[done:]])
