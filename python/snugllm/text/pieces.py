"""Builds a tokenizer from sentencepiece's BPE pieces, which have scores and no merges."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

SPACE = "▁"


class Kind(IntEnum):
    """As sentencepiece and GGUF both number them."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def tokenizer_of(
    texts: Sequence[str],
    scores: Sequence[float],
    kinds: Sequence[int],
    added: Mapping[int, AddedToken],
    byte_fallback: bool,
) -> Tokenizer:
    """The `added` tokens take over their ids."""
    kept = [id_ for id_ in range(len(texts)) if id_ not in added]
    vocab = {texts[id_]: id_ for id_ in kept}
    vocab.update((token.content, id_) for id_, token in added.items())
    unknown = (
        added[id_].content for id_ in sorted(added) if kinds[id_ : id_ + 1] == [Kind.UNKNOWN]
    )
    whole = [texts[id_] for id_ in kept if kinds[id_] == Kind.USER_DEFINED]
    normal = sorted((id_ for id_ in kept if kinds[id_] == Kind.NORMAL), key=lambda i: -scores[i])
    model = models.BPE(
        vocab,
        merges_of([texts[id_] for id_ in normal]),
        unk_token=next(unknown, None),
        fuse_unk=True,
        byte_fallback=byte_fallback,
        ignore_merges=bool(whole),
    )
    tokenizer = Tokenizer(model)
    if whole:
        longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    tokenizer.add_tokens([added[id_] for id_ in sorted(added)])
    return tokenizer


def mark_spaces(
    tokenizer: Tokenizer, first: Sequence[normalizers.Normalizer], adds_one: bool
) -> None:
    """sentencepiece writes spaces as a visible mark, and may put one before the text."""
    steps = list(first)
    undo = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_one:
        steps.append(normalizers.Prepend(SPACE))
        undo.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(undo)


def merges_of(best_first: Sequence[str]) -> list[tuple[str, str]]:
    """For a vocabulary that joins whichever neighbours make its best piece."""
    known = set(best_first)
    return [
        (text[:cut], text[cut:])
        for text in best_first
        for cut in range(1, len(text))
        if text[:cut] in known and text[cut:] in known
    ]
