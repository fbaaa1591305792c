"""Builds a tokenizer from a sentencepiece BPE model, for checkpoints with no tokenizer.json."""

from __future__ import annotations

import re
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto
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

from snugllm.config import ModelFiles
from snugllm.config.section import Section
from snugllm.errors import ModelError

_SPACE = "▁"


def load_sentencepiece(files: ModelFiles) -> Tokenizer:
    """Reads tokenizer.model, and the added tokens, which may take over the ids of its pieces."""
    (path,) = files.fetch(["tokenizer.model"])
    try:
        model = ModelProto.FromString(path.read_bytes())
        # The normalizer comes last, and a file that is cut between two fields still parses.
        if not model.HasField("normalizer_spec"):
            raise DecodeError
    except (OSError, DecodeError):
        raise ModelError(f"{path} is not a sentencepiece model. Download it again.") from None
    pieces, trainer = model.pieces, model.trainer_spec
    if trainer.model_type != trainer.BPE or trainer.treat_whitespace_as_suffix:
        raise ModelError(
            f"{path} is a kind of sentencepiece model that snugllm does not convert. "
            "Save the tokenizer as tokenizer.json beside it."
        )
    settings = Section(files.json("tokenizer_config.json") or {}, "tokenizer_config.json")
    added = _added_tokens(files, settings)
    for id_, piece in enumerate(pieces):
        if piece.type in (piece.UNKNOWN, piece.CONTROL):
            added.setdefault(id_, AddedToken(piece.piece, special=True, normalized=False))

    kept = {id_: piece for id_, piece in enumerate(pieces) if id_ not in added}
    vocab = {piece.piece: id_ for id_, piece in kept.items()}
    vocab.update((token.content, id_) for id_, token in added.items())
    unknown = (added[id_].content for id_, each in enumerate(pieces) if each.type == each.UNKNOWN)
    whole = [piece.piece for piece in kept.values() if piece.type == piece.USER_DEFINED]
    tokenizer = Tokenizer(
        models.BPE(
            vocab,
            _merges([piece for piece in kept.values() if piece.type == piece.NORMAL]),
            unk_token=next(unknown, None),
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=bool(whole),
        )
    )
    if whole:
        longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    tokenizer.add_tokens([added[id_] for id_ in sorted(added)])
    _set_spaces(tokenizer, model.normalizer_spec)
    start = settings.get("bos_token", "<s>")
    start = start.get("content") if isinstance(start, dict) else start
    if settings.flag("add_bos_token", True) and isinstance(start, str) and start in vocab:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[start, "$A"], special_tokens=[(start, vocab[start])]
        )
    return tokenizer


def _merges(pieces: list[Any]) -> list[tuple[str, str]]:
    """sentencepiece joins whichever neighbours make the piece with the highest score."""
    known = {piece.piece for piece in pieces}
    return [
        (text[:cut], text[cut:])
        for text in (piece.piece for piece in sorted(pieces, key=lambda piece: -piece.score))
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


def _set_spaces(tokenizer: Tokenizer, spec: Any) -> None:
    """sentencepiece writes spaces as a visible mark, and may put one before the text."""
    steps: list[normalizers.Normalizer] = []
    undo: list[decoders.Decoder] = [
        decoders.Replace(_SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
        undo.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(undo)
