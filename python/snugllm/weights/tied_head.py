"""Finds a head that was trained apart from the embedding to which config.json still ties it."""

import logging
from contextlib import ExitStack

import numpy as np

from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.model_config import untying_overrides
from snugllm.graph.model import Model
from snugllm.weights import find_source
from snugllm.weights.accounting import HEAD, open_checkpoint
from snugllm.weights.floats import convert, widen
from snugllm.weights.sources.checkpoint import Checkpoint
from snugllm.weights.sources.safetensors import SafetensorsSource
from snugllm.weights.storage import FLOAT_TYPES, row_batches
from snugllm.weights.tensor_file import StoredTensor

logger = logging.getLogger(__name__)


def untie_trained_head(args: EngineArgs, config: ModelConfig, model: Model) -> EngineArgs:
    """`args` itself, or else with the `hf_overrides` that make the model read its stored head."""
    if model.pools:
        return args
    (table,) = (spec for spec in model.head.weights.values() if spec.role != "vector")
    if table.role == "head" or not isinstance(find_source(config, args), SafetensorsSource):
        return args
    with ExitStack() as stack:
        if not _has_own_head(open_checkpoint(config, model, stack), table.tensor):
            return args
    logger.warning(
        "The config.json of %s ties the head to the embedding, but the checkpoint holds a head "
        "that differs. It is used. Set tie_word_embeddings to false there to correct the plan.",
        config.name,
    )
    return args.replace(hf_overrides=untying_overrides(config, args.hf_overrides or {}))


def _has_own_head(checkpoint: Checkpoint, embedding: str) -> bool:
    heads = [name for name in checkpoint if HEAD.fullmatch(name)]
    if len(heads) != 1 or embedding not in checkpoint:
        return False
    if not heads[0].endswith(".weight"):
        return True
    return _differ(checkpoint[heads[0]], checkpoint[embedding])


def _differ(head: StoredTensor, table: StoredTensor) -> bool:
    """A copy that was only rounded to bfloat16 does not."""
    kinds = {head.dtype, table.dtype}
    if head.shape != table.shape or len(head.shape) != 2:
        return True
    if len(kinds) > 1 and not kinds <= set(FLOAT_TYPES):
        return True
    for rows in row_batches(range(head.shape[0]), head.shape[1]):
        pair = [head.read(rows), table.read(rows)]
        if len(kinds) > 1:
            pair = [convert(it, "bfloat16") if "BF16" in kinds else widen(it) for it in pair]
        if not np.array_equal(pair[0].view(np.uint8), pair[1].view(np.uint8)):
            return True
    return False
