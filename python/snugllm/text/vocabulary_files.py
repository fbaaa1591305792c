"""Tokenizers of checkpoints whose vocabulary file also decides their special tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snugllm.config import ModelFiles
from snugllm.text.chat_template import find_templates

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def load_other(
    files: ModelFiles, with_templates: bool
) -> tuple[Tokenizer, dict[str, str], dict[str, str]] | None:
    """The tokenizer, its named tokens and its templates, from one of the lesser files.

    None for a checkpoint that has a better file, or none.
    """
    path = files.vocabulary()
    templates: dict[str, str] = {}
    if path and path.name == "tekken.json":
        from snugllm.text.tekken import load_tekken

        backend, named, templates = load_tekken(files)
    elif path and path.name == "vocab.json":
        from snugllm.text.byte_pairs import load_byte_pairs

        backend, named = load_byte_pairs(files)
    elif path and path.name == "vocab.txt":
        from snugllm.text.word_pieces import load_word_pieces

        backend, named = load_word_pieces(files, path)
    else:
        return None
    if with_templates:
        templates |= find_templates(files, files.json("tokenizer_config.json") or {})
    return backend, named, templates
