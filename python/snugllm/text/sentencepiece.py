"""Builds a tokenizer from a sentencepiece BPE model, for checkpoints with no tokenizer.json."""

from __future__ import annotations

from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, processors

from snugllm.config import ModelFiles
from snugllm.config.section import Section
from snugllm.errors import ModelError
from snugllm.text.listed_tokens import added_tokens
from snugllm.text.pieces import mark_spaces, tokenizer_of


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
    added = added_tokens(files, settings)
    for id_, piece in enumerate(pieces):
        if piece.type in (piece.UNKNOWN, piece.CONTROL):
            added.setdefault(id_, AddedToken(piece.piece, special=True, normalized=False))

    texts, scores, kinds = (
        [getattr(each, key) for each in pieces] for key in ("piece", "score", "type")
    )
    tokenizer = tokenizer_of(texts, scores, kinds, added, trainer.byte_fallback)
    _set_spaces(tokenizer, model.normalizer_spec)
    start = settings.get("bos_token", "<s>")
    start = start.get("content") if isinstance(start, dict) else start
    start_id = tokenizer.token_to_id(start) if isinstance(start, str) else None
    if settings.flag("add_bos_token", True) and start_id is not None:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[start, "$A"], special_tokens=[(start, start_id)]
        )
    return tokenizer


def _set_spaces(tokenizer: Tokenizer, spec: Any) -> None:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    mark_spaces(tokenizer, steps, spec.add_dummy_prefix)
