"""Takes the media out of chat messages, and leaves what the template needs in their place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from snugllm.config.multimodal import Modality
from snugllm.config.spelling import did_you_mean
from snugllm.errors import RequestError
from snugllm.media.fetch import MediaURL
from snugllm.media.processors.interface import Processor

Message = Mapping[str, Any]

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
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def split_chat(
    messages: Sequence[Message], processor: Processor | None, as_text: bool
) -> tuple[list[Message], dict[str, Any]]:
    """The messages for the template, and the media as fields of a prompt. Nothing is fetched."""
    data: dict[Modality, list[object]] = {}
    uuids: dict[Modality, list[object]] = {}
    result: list[Message] = []
    for message in messages:
        content = message.get("content")
        if not isinstance(content, list | tuple):
            result.append(message)
            continue
        parts = []
        for part in content:
            if (kind := _media_kind(part)) is None:
                parts.append(part)
                continue
            modality = _PARTS[kind]
            data.setdefault(modality, []).append(_source(part, kind))
            uuids.setdefault(modality, []).append(part.get("uuid"))
            parts.append({"type": modality})
        if processor is not None:
            parts = _with_placeholders(parts, processor, as_text)
        result.append({**message, "content": parts})
    return result, {"multi_modal_data": data, "multi_modal_uuids": uuids} if data else {}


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
    if kind in _TEXT_PARTS:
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


def _text(part: object) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
    return text if isinstance(text, str) else ""


def _with_placeholders(parts: list[Any], processor: Processor, as_text: bool) -> list[Any]:
    """A placeholder that the message's text already holds stands for an item, and is not added."""
    text = "".join(map(_text, parts))
    written = {modality: text.count(each) for modality, each in processor.placeholders.items()}
    result, joined, has_media = [], "", False
    after_text = False
    for part in parts:
        modality: Any = part.get("type") if isinstance(part, Mapping) else None
        if modality not in processor.placeholders:
            joined += "\n" * after_text + _text(part)
            after_text = True
            result.append(part)
            continue
        has_media = True
        if written[modality]:
            written[modality] -= 1
            continue
        placeholder = processor.chat_placeholders.get(modality, processor.placeholders[modality])
        joined += "\n" * after_text + placeholder
        after_text = False
        dropped = modality in processor.chat_as_text
        result.append({"type": "text", "text": placeholder} if dropped else part)
    return [{"type": "text", "text": joined}] if as_text and has_media else result
