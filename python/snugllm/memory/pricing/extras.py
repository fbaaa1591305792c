"""Weights that are no part of the checkpoint's model: adapters, and a pooler's dense layers."""

from snugllm.backends.interface import BackendSettings
from snugllm.config import ModelConfig
from snugllm.graph.model import Model


def adapter_bytes(model: Model, settings: BackendSettings) -> int:
    """Every slot, full. On the native backend a slot's pages are committed as it is filled."""
    room = model.adapters
    return room.num_slots * room.slot_bytes(settings.dtype) if room else 0


def dense_bytes(config: ModelConfig) -> int:
    """They stay on the host in float32."""
    layers = config.pooling.dense if config.pooling else ()
    return sum(4 * outputs * (inputs + 1) for outputs, inputs in (each.shape for each in layers))
