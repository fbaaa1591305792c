"""Builds BERT's tokenizer from vocab.txt, for checkpoints with no tokenizer.json."""

from __future__ import annotations

from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from tokenizers.pre_tokenizers import BertPreTokenizer

from snugllm.config import ModelFiles
from snugllm.config.section import Section
from snugllm.config.text_files import read_text
from snugllm.errors import ModelError
from snugllm.text.listed_tokens import added_tokens, named_tokens, other_special_tokens

_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "pad", "sep", "cls", "mask")}
_CLASSES = {
    f"{name}Tokenizer{end}": None for name in ("Bert", "DistilBert") for end in ("", "Fast")
}


def load_word_pieces(files: ModelFiles, path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by their names."""
    settings = Section(files.json("tokenizer_config.json") or {}, "tokenizer_config.json")
    # Others, such as the Japanese, split words by rules that no file holds.
    settings.choice("tokenizer_class", _CLASSES, "BertTokenizer")
    lines = read_text(path).removesuffix("\n").split("\n")
    vocabulary = {line: id_ for id_, line in enumerate(lines)}
    added, named = added_tokens(files, settings), named_tokens(files, _TOKENS)
    vocabulary.update((token.content, id_) for id_, token in added.items())
    unknown, last, first = needed = [named.get(f"{it}_token", "") for it in ("unk", "sep", "cls")]
    if not all(each in vocabulary for each in needed):
        raise ModelError(f"{path} lacks one of {', '.join(needed)}. Download or copy it again.")
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
        strip_accents=settings.flag("strip_accents") if settings.has("strip_accents") else None,
        lowercase=settings.flag("do_lower_case", True),
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = BertPreTokenizer(), decoders.WordPiece()
    ends = ((text, vocabulary[text]) for text in (last, first))
    tokenizer.post_processor = processors.BertProcessing(*ends)
    special = {it for it in (*named.values(), *other_special_tokens(files)) if it in vocabulary}
    # Of the tokens in added_tokens.json, BERT takes only these as special.
    is_plain = not settings.has("added_tokens_decoder")
    added = {id_: AddedToken(it.content) if is_plain else it for id_, it in added.items()}
    added |= {vocabulary[it]: AddedToken(it, special=True, normalized=False) for it in special}
    tokenizer.add_tokens([added[id_] for id_ in sorted(added)])
    return tokenizer, {name: text for name, text in named.items() if text in vocabulary}
