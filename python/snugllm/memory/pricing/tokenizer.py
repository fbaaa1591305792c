"""Predicts what a tokenizer takes from the shape of its file, without building it.

The coefficients bound the `tokenizers` library's RSS on the vocabularies of SmolLM2, Whisper,
Llama 3, Qwen2 and Gemma, with merges saved both as strings and as pairs, and on XLM-RoBERTa's.
"""

import os
import re
from collections.abc import Sized
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.files import read_json
from snugllm.config.gguf.model import MERGES, GgufFile
from snugllm.errors import ModelError
from snugllm.record import record

_LIBRARY_BYTES = 7 << 20
_SENTENCEPIECE_BYTES = 7 << 20
_TYPICAL_STRING_BYTES = 25
# A GGUF vocabulary passes through Python's objects, a few of whose pages stay.
_GGUF_ENTRY_BYTES = 400
_GGUF_LEFT_BYTES = 6 << 20
# A unigram model's vocabulary is a list. It becomes a trie, with a hash table at each node.
_UNIGRAM = re.compile(rb'"vocab"\s*:\s*\[')
_NODE_BYTES, _PIECE_BYTES = 360, 150


@record
class TokenizerReserve:
    resident_bytes: int
    loading_bytes: int
    """The peak while its file is parsed, which is over before any weight is read."""


def reserve_for_tokenizer(
    args: EngineArgs, config: ModelConfig, vocab_size: int
) -> TokenizerReserve:
    if args.skip_tokenizer_init:
        return TokenizerReserve(0, 0)
    files = config.tokenizer_files(args)
    if isinstance(files, GgufFile):
        values = config.gguf.values if config.gguf and files == config.gguf.first else {}
        num_merges = (
            len(values[MERGES]) if isinstance(values.get(MERGES), Sized) else 2 * vocab_size
        )
        entries = vocab_size + num_merges
        resident_bytes = _LIBRARY_BYTES + _GGUF_LEFT_BYTES + 72 * entries + 150 * vocab_size
        return TokenizerReserve(resident_bytes, resident_bytes + _GGUF_ENTRY_BYTES * entries)
    if path := files.path("tokenizer.json"):
        status = path.stat()
        file_bytes = status.st_size
        strings, pairs, nodes = _count_values(path, status.st_mtime_ns, file_bytes)
        if nodes:
            resident_bytes = _LIBRARY_BYTES + _NODE_BYTES * nodes + _PIECE_BYTES * pairs
            return TokenizerReserve(resident_bytes, resident_bytes + file_bytes + 100 * pairs)
    else:
        # As costly as any that is published: two merges for each token, saved as pairs.
        strings, pairs = 5 * vocab_size, 2 * vocab_size
        file_bytes = strings * _TYPICAL_STRING_BYTES
    library_bytes = _LIBRARY_BYTES + (0 if path else _SENTENCEPIECE_BYTES)
    entries = max(0, strings - pairs)  # tokens and merges
    return TokenizerReserve(
        library_bytes + 78 * entries + 150 * min(vocab_size, entries) + 12 * pairs,
        library_bytes + file_bytes + 212 * strings + 160 * pairs,
    )


@lru_cache(maxsize=4)
def _count_values(path: Path, *version: int) -> tuple[int, int, int]:
    """Roughly how many strings and how many lists a JSON file has, and its trie's nodes, if any."""
    quotes = brackets = 0
    is_unigram, end = False, b""
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 16):
                quotes += chunk.count(b'"')
                brackets += chunk.count(b"[")
                is_unigram, end = is_unigram or bool(_UNIGRAM.search(end + chunk)), chunk[-64:]
        nodes = _count_prefixes(path) if is_unigram else 0
    except (OSError, ModelError, LookupError, TypeError, ValueError, AttributeError):
        nodes = 0  # Loading the tokenizer explains it.
    return quotes // 2, brackets, nodes


def _count_prefixes(path: Path) -> int:
    """Parsing takes a fifth of what the trie will."""
    pieces = sorted(piece.encode() for piece, _ in read_json(path)["model"]["vocab"])
    shared = map(os.path.commonprefix, pairwise(pieces))
    return sum(map(len, pieces)) - sum(map(len, shared))
