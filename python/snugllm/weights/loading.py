"""Opens a published checkpoint: finds it, downloads what is needed and checks every tensor."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.sizes import format_size
from snugllm.errors import ModelError
from snugllm.graph.footprint import weight_bytes
from snugllm.graph.model import Model
from snugllm.graph.weights import WeightFormat
from snugllm.weights.accounting import account, find_tied_embedding, settle_storages
from snugllm.weights.progress import Progress
from snugllm.weights.quantizer import Quantizer
from snugllm.weights.reader import CheckpointReader
from snugllm.weights.recipe import Recipe
from snugllm.weights.sources.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


@contextmanager
def open_checkpoint(
    model: Model, config: ModelConfig, args: EngineArgs, num_threads: int
) -> Iterator[CheckpointReader]:
    recipe = Recipe.of(config, args)
    planned = recipe.storages(model)
    with closing(Checkpoint(config, model.renames)) as checkpoint:
        checkpoint.open()
        find_tied_embedding(model, checkpoint)
        storages = settle_storages(model, checkpoint, recipe.scheme, planned)
        quantized = recipe.scheme is not None
        tensors = account(model, checkpoint, storages, title=config.name, quantized=quantized)
        formats = recipe.formats(model, storages)
        if storages != planned:
            _report_growth(model, recipe.formats(model, planned), formats, args)
        if args.kv_cache_dtype.startswith("fp8") and any(".k_scale" in n for n in checkpoint):
            logger.info("The checkpoint's KV cache scales are not used.")
        quantizer = Quantizer(model, recipe.method, num_threads) if recipe.method else None
        # Several ranks' bars would overwrite each other.
        progress = Progress(len(formats), wanted=args.tensor_parallel_size == 1)
        reader = CheckpointReader(checkpoint, tensors, storages, formats, quantizer, progress)
        with closing(reader):
            yield reader


def _report_growth(
    model: Model,
    planned: Mapping[str, WeightFormat],
    found: Mapping[str, WeightFormat],
    args: EngineArgs,
) -> None:
    """The plan knows only config.json. A budget must not be passed because that was wrong."""
    specs = [model.weights[name] for name in found]
    growth = sum(weight_bytes(s, found[s.name]) - weight_bytes(s, planned[s.name]) for s in specs)
    if growth <= 0:
        return
    names = [s.tensor for s in specs if planned[s.name].quantized and not found[s.name].quantized]
    message = (
        f"{len(names)} of the checkpoint's layers, such as {names[0]}, are not quantized although "
        f"config.json says so. The weights take {format_size(growth)} more than planned. List "
        "them in quantization_config (ignore, modules_to_not_convert or dynamic)"
    )
    if args.memory_budget is not None or args.gpu_memory_utilization is not None:
        raise ModelError(f"{message}, or load without a memory budget.")
    logger.warning("%s to correct the plan.", message)
