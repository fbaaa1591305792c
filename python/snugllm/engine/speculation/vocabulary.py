"""Refuses a draft model whose tokens are not the target's."""

import filecmp

from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.gguf.model import GgufFile
from snugllm.errors import ConfigError, ModelError
from snugllm.text.tokenizer import Tokenizer, load_tokenizer


def require_same_vocabulary(tokenizer: Tokenizer, args: EngineArgs, config: ModelConfig) -> None:
    """Added tokens may differ, as they do between a family's sizes and its fine-tunes."""
    assert config.draft
    paths = [
        None if isinstance(files, GgufFile) else files.first("tokenizer.json")
        for files in (
            config.tokenizer_files(args),
            config.draft[1].tokenizer_files(config.draft[0]),
        )
    ]
    if paths[0] and paths[1] and filecmp.cmp(paths[0], paths[1], shallow=False):
        return
    try:
        other = load_tokenizer(*config.draft)
    except ModelError:
        return  # It brings none, and the plan has compared the sizes.
    for token_id in range(min(tokenizer.vocab_size, other.vocab_size)):
        own, theirs = (each.backend.id_to_token(token_id) for each in (tokenizer, other))
        is_added = token_id in tokenizer.added_ids or token_id in other.added_ids
        if own and theirs and own != theirs and not is_added:
            raise ConfigError(
                f"The draft model {config.draft[1].name} has another vocabulary than "
                f"{config.name}: its token {token_id} is {theirs!r}, not {own!r}. Choose a draft "
                "of the same family, or the method 'ngram'."
            )
