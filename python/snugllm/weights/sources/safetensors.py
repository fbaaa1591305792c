"""A published checkpoint as a source: how each matrix will be held, and how it is opened."""

import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack

from snugllm.config import EngineArgs, ModelConfig
from snugllm.config.sizes import format_size
from snugllm.errors import ConfigError, ModelError
from snugllm.graph.footprint import weight_bytes
from snugllm.graph.model import Model
from snugllm.graph.weights import WeightFormat
from snugllm.weights.accounting import (
    account,
    find_tied_embedding,
    open_checkpoint,
    settle_storages,
)
from snugllm.weights.modules import describe_modules
from snugllm.weights.precision import METHODS, load_time_formats
from snugllm.weights.quantizer import Quantizer
from snugllm.weights.reader import CheckpointReader
from snugllm.weights.schemes import read_scheme
from snugllm.weights.sources import Reader, Source
from snugllm.weights.storage import Storage

logger = logging.getLogger(__name__)


class SafetensorsSource(Source):
    def __init__(self, config: ModelConfig, args: EngineArgs) -> None:
        self._config, self._args = config, args
        self._scheme = scheme = read_scheme(config, args.quantization)
        self.quantization = args.quantization or (scheme.method if scheme else None)
        forms = [storage.form for storage in scheme.storages] if scheme else []
        # How to quantize while loading.
        self._method = None if forms else args.quantization
        if self._method and self._method not in METHODS:
            raise ConfigError(
                f"quantization={args.quantization!r} reads checkpoints that are already quantized, "
                f"and {config.name} is not. Use 'int4', 'int8' or 'fp8' to quantize while loading."
            )
        forms = [METHODS[self._method]] if self._method else forms
        alignment = math.lcm(*(form.group_size or 1 for form in forms))
        self.column_alignment = None if any(form.reordered for form in forms) else alignment

    def formats(self, model: Model) -> dict[str, WeightFormat]:
        return self._formats(model, self._stated_storages(model))

    def open(self, model: Model, num_threads: int, stack: ExitStack) -> Reader:
        config, args, planned = self._config, self._args, self._stated_storages(model)
        checkpoint = open_checkpoint(config, model, stack)
        find_tied_embedding(model, checkpoint)
        storages = settle_storages(model, checkpoint, self._scheme, planned)
        quantized = self._scheme is not None
        tensors = account(model, checkpoint, storages, title=config.name, quantized=quantized)
        formats = self._formats(model, storages)
        if storages != planned:
            _report_growth(model, self._formats(model, planned), formats, args)
        if args.kv_cache_dtype.startswith("fp8") and any(".k_scale" in n for n in checkpoint):
            logger.info("The checkpoint's KV cache scales are not used.")
        quantizer = Quantizer(model, self._method, num_threads) if self._method else None
        return CheckpointReader(formats, tensors, storages, quantizer)

    def _stated_storages(self, model: Model) -> dict[str, Storage]:
        """The matrices that the checkpoint should hold quantized, by config.json."""
        if self._scheme is None:
            return {}
        modules = describe_modules(model).items()
        return {name: found for name, each in modules if (found := self._scheme.assign(each))}

    def _formats(self, model: Model, storages: Mapping[str, Storage]) -> dict[str, WeightFormat]:
        floats = WeightFormat(self._config.dtype)
        formats = {name: floats for name, spec in model.weights.items() if spec.role != "vector"}
        if self._method:
            return formats | load_time_formats(model, self._method)
        return formats | {name: storage.form for name, storage in storages.items()}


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
