"""Recognises a folder of packed weights or sharded state, whose manifest supplies a default."""

import os
from contextlib import suppress
from pathlib import Path

from snugllm.config.files import read_json
from snugllm.errors import ModelError

PACKED, PROGRAMS = "packed.json", "programs.json"
PROGRAMS_TOKENIZER = "programs.tokenizer.json"
MANIFEST = "sharded_state.json"
"""That of sharded state in its first format, which is only read."""
MARKER = "snugllm_sharded_state"
"""A key of config.json, so that no other model's hub repository is asked for a manifest."""
VOCABULARY = "vocabulary.gguf"
"""A GGUF file without its tensors. Where it holds the tokenizer, it is `MARKER`'s value."""


def saved_rank_count(model: object) -> int | None:
    """If `model` is such a folder. Loading explains a damaged manifest."""
    if not isinstance(model, str | os.PathLike):
        return None
    for path in (Path(os.path.expanduser(model), name) for name in (PACKED, MANIFEST)):
        with suppress(ModelError):
            count = read_json(path).get("tensor_parallel_size") if os.path.isfile(path) else None
            if isinstance(count, int) and count > 0:
                return count
    return None
