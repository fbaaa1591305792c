"""Builds a tokenizer from a sentencepiece BPE model, for checkpoints with no tokenizer.json."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from snugllm.config.section import Section
from snugllm.errors import ModelError

if TYPE_CHECKING:
    from snugllm.config import ModelFiles

# Field numbers and enumerations of sentencepiece_model.proto.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_CHARACTER_MAP, _DUMMY_PREFIX, _TRIM_SPACES = 2, 3, 4
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_BPE = 2
_SPACE = "▁"


@dataclass
class _Piece:
    text: str
    score: float
    kind: int


def load_sentencepiece(files: ModelFiles) -> Tokenizer:
    """Reads tokenizer.model, and the added tokens, which may take over the ids of its pieces."""
    (path,) = files.fetch(["tokenizer.model"])
    try:
        pieces, trainer, normalizer = _parse(path.read_bytes())
    except (OSError, ValueError, IndexError, KeyError, TypeError, AttributeError, struct.error):
        raise ModelError(f"{path} is not a sentencepiece model. Download it again.") from None
    if trainer.get(_MODEL_TYPE) != _BPE or trainer.get(_SPACE_AS_SUFFIX):
        raise ModelError(
            f"{path} is a kind of sentencepiece model that snugllm does not convert. "
            "Save the tokenizer as tokenizer.json beside it."
        )
    settings = Section(files.json("tokenizer_config.json") or {}, "tokenizer_config.json")
    added = _added_tokens(files, settings)
    for id_, piece in enumerate(pieces):
        if piece.kind in (_UNKNOWN, _CONTROL):
            added.setdefault(id_, AddedToken(piece.text, special=True, normalized=False))

    kept = {id_: piece for id_, piece in enumerate(pieces) if id_ not in added}
    vocab = {piece.text: id_ for id_, piece in kept.items()}
    vocab.update((token.content, id_) for id_, token in added.items())
    unknown = (added[id_].content for id_, piece in enumerate(pieces) if piece.kind == _UNKNOWN)
    whole = [piece.text for piece in kept.values() if piece.kind == _USER_DEFINED]
    tokenizer = Tokenizer(
        models.BPE(
            vocab,
            _merges([piece for piece in kept.values() if piece.kind == _NORMAL]),
            unk_token=next(unknown, None),
            fuse_unk=True,
            byte_fallback=bool(trainer.get(_BYTE_FALLBACK)),
            ignore_merges=bool(whole),
        )
    )
    if whole:
        longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    tokenizer.add_tokens([added[id_] for id_ in sorted(added)])
    _set_spaces(tokenizer, normalizer)
    start = settings.get("bos_token", "<s>")
    start = start.get("content") if isinstance(start, dict) else start
    if settings.flag("add_bos_token", True) and isinstance(start, str) and start in vocab:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[start, "$A"], special_tokens=[(start, vocab[start])]
        )
    return tokenizer


def _parse(data: bytes) -> tuple[list[_Piece], dict[int, Any], dict[int, Any]]:
    pieces: list[_Piece] = []
    specs: dict[int, dict[int, Any]] = {}
    for number, value in _fields(data):
        if number == _PIECE:
            piece = dict(_fields(value))
            (score,) = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
            pieces.append(_Piece(piece[_TEXT].decode(), score, piece.get(_KIND, _NORMAL)))
        elif number in (_TRAINER, _NORMALIZER):
            specs[number] = dict(_fields(value))
    return pieces, specs[_TRAINER], specs[_NORMALIZER]


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protocol buffer's fields, each as its number and an integer or its bytes."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            position += 1
            value |= (message[position - 1] & 0x7F) << shift
            if message[position - 1] < 0x80:
                return value
        raise ValueError("an integer is too long")

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
            continue
        length = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        position += length
        if position > len(message):
            raise ValueError("a field is cut short")
        yield number, message[position - length : position]


def _merges(pieces: list[_Piece]) -> list[tuple[str, str]]:
    """sentencepiece joins whichever neighbours make the piece with the highest score."""
    known = {piece.text for piece in pieces}
    return [
        (text[:cut], text[cut:])
        for text in (piece.text for piece in sorted(pieces, key=lambda piece: -piece.score))
        for cut in range(1, len(text))
        if text[:cut] in known and text[cut:] in known
    ]


def _added_tokens(files: ModelFiles, settings: Section) -> dict[int, AddedToken]:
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


def _set_spaces(tokenizer: Tokenizer, spec: dict[int, Any]) -> None:
    """sentencepiece writes spaces as a visible mark, and may put one before the text."""
    steps: list[normalizers.Normalizer] = []
    undo: list[decoders.Decoder] = [
        decoders.Replace(_SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    if spec.get(_CHARACTER_MAP):
        steps.append(normalizers.Precompiled(spec[_CHARACTER_MAP]))
    if spec.get(_TRIM_SPACES, True):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.get(_DUMMY_PREFIX, True):
        steps.append(normalizers.Prepend(_SPACE))
        undo.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(undo)
