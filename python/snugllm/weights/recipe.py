"""Decides, from config.json and the engine arguments alone, how each matrix will be held."""

import math
from dataclasses import dataclass

from snugllm.config import EngineArgs, ModelConfig
from snugllm.errors import ConfigError
from snugllm.graph.model import Model
from snugllm.graph.weights import FloatType, WeightFormat
from snugllm.weights import quantizer
from snugllm.weights.modules import describe_modules
from snugllm.weights.schemes import Scheme, read_scheme
from snugllm.weights.storage import Storage


@dataclass(frozen=True)
class Recipe:
    dtype: FloatType
    scheme: Scheme | None
    """How the checkpoint says that it is quantized."""
    method: str | None
    """How to quantize it while loading."""

    @classmethod
    def of(cls, config: ModelConfig, args: EngineArgs) -> "Recipe":
        scheme = read_scheme(config, args.quantization)
        if args.quantization is None or (scheme and scheme.storages):
            return cls(config.dtype, scheme, None)
        if args.quantization not in quantizer.METHODS:
            raise ConfigError(
                f"quantization={args.quantization!r} reads checkpoints that are already quantized, "
                f"and {config.name} is not. Use 'int4', 'int8' or 'fp8' to quantize while loading."
            )
        return cls(config.dtype, scheme, args.quantization)

    def storages(self, model: Model) -> dict[str, Storage]:
        """The matrices that the checkpoint should hold quantized."""
        if self.scheme is None:
            return {}
        assigned = {
            name: self.scheme.assign(each) for name, each in describe_modules(model).items()
        }
        return {name: storage for name, storage in assigned.items() if storage}

    def formats(self, model: Model, storages: dict[str, Storage]) -> dict[str, WeightFormat]:
        floats = WeightFormat(self.dtype)
        formats = {name: floats for name, spec in model.weights.items() if spec.role != "vector"}
        if self.method:
            return formats | quantizer.load_time_formats(model, self.method)
        return formats | {name: storage.form for name, storage in storages.items()}

    @property
    def column_alignment(self) -> int | None:
        if self.method:
            return quantizer.column_alignment(self.method)
        forms = [storage.form for storage in self.scheme.storages] if self.scheme else []
        if any(form.reordered for form in forms):
            return None
        return math.lcm(*(form.group_size or 1 for form in forms))
