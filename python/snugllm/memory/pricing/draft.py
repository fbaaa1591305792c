"""A draft model's sizes, which follow from the target's."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from snugllm._native import blocks_needed
from snugllm.errors import ConfigError
from snugllm.memory.estimate import Sizes

if TYPE_CHECKING:
    from snugllm.backends.interface import BackendSettings
    from snugllm.config import EngineArgs, ModelConfig
    from snugllm.graph.model import Model
    from snugllm.memory.pricing.costs import Costs

# Its traced model, its scheduler and what comparing the vocabularies leaves behind.
DRAFT_RUNTIME_BYTES = 4 << 20
# A CPU has no rows to spare beside more sequences than this.
_MOST_CPU_SEQUENCES = 16
# The target's streams wait for one such step while the draft reads a prompt.
_MOST_CPU_STEP_TOKENS = 256
# Embeddings are padded by different amounts within one family.
_MOST_PADDING = 0.01


class DraftPlan(NamedTuple):
    args: EngineArgs
    config: ModelConfig
    model: Model
    settings: BackendSettings


def require_usable(draft: Costs, target: Costs) -> None:
    name, sizes = draft.config.name, (draft.model.vocab_size, target.model.vocab_size)
    if abs(sizes[0] - sizes[1]) > _MOST_PADDING * sizes[1]:
        raise ConfigError(
            f"The draft model {name} has another vocabulary than {target.config.name}: "
            f"{sizes[0]:,} tokens, not {sizes[1]:,}. Choose a draft of the same family, "
            "or the method 'ngram'."
        )
    if draft.model.state_floats or draft.model.encoders:
        raise ConfigError(
            f"{name} cannot be a draft model, which needs to be a text decoder with no recurrent "
            "state. Choose another, or the method 'ngram' or 'mtp'."
        )


def draft_sizes(draft: Costs, sizes: Sizes) -> Sizes:
    """Its cache holds as many tokens as the target's."""
    length = min(sizes.max_model_len, draft.config.max_position)
    length = min(length, draft.args.max_model_len or length)
    sequences, step = sizes.max_num_seqs, sizes.max_num_batched_tokens
    if not draft.target.on_cuda:
        sequences, step = min(sequences, _MOST_CPU_SEQUENCES), min(step, _MOST_CPU_STEP_TOKENS)
    shape = {"block_size": draft.block_size, "num_tokens": length, "max_num_batched_tokens": step}
    bounds = (
        [blocks_needed(group, num_seqs=count, **shape) for count in (1, sequences)]
        for group in draft.model.kv_groups
    )
    most = max(sizes.num_blocks, default=0)
    return replace(
        Sizes(length, sequences, step, min(sizes.logits_rows, sequences), 0),
        num_blocks=tuple(max(least, min(most, usable)) for least, usable in bounds),
    )
