"""The added and special tokens that a checkpoint lists beside its vocabulary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from snugllm.config import ModelFiles
from snugllm.config.section import Section

if TYPE_CHECKING:
    from tokenizers import AddedToken

_NAMES = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "pad", "sep", "cls", "mask"))


def named_tokens(files: ModelFiles, defaults: Mapping[str, str]) -> dict[str, str]:
    """By names such as `eos_token`. A name that is listed as null has no default."""
    listed = {**defaults, **_listed(files)}
    return {name: text for name in _NAMES if (text := _content(listed.get(name)))}


def other_special_tokens(files: ModelFiles) -> list[str]:
    listed, tokens = _listed(files), list[object]()
    for each in map(listed.get, ("additional_special_tokens", "extra_special_tokens")):
        tokens += each.values() if isinstance(each, dict) else each if type(each) is list else ()
    return [*filter(None, map(_content, tokens))]


def added_tokens(files: ModelFiles, settings: Section) -> dict[int, AddedToken]:
    """By id, from added_tokens.json and `settings`, which is tokenizer_config.json."""
    from tokenizers import AddedToken

    listed = Section(files.json("added_tokens.json") or {}, "added_tokens.json")
    added = {
        listed.count(text, least=0): AddedToken(text, special=True, normalized=False)
        for text in listed.values
    }
    described = settings.child("added_tokens_decoder")
    for id_ in described.values:
        token = described.child(id_)
        if not id_.isdecimal() or not isinstance(token.get("content"), str):
            raise described.invalid(id_, "a token's id, with the token's content")
        flags = {key: token.flag(key) for key in ("special", "lstrip", "rstrip", "single_word")}
        added[int(id_)] = AddedToken(token.get("content"), normalized=False, **flags)
    return added


def _listed(files: ModelFiles) -> dict[str, Any]:
    settings = files.json("tokenizer_config.json") or {}
    if "added_tokens_decoder" in settings:
        return settings
    return settings | (files.json("special_tokens_map.json") or {})


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
