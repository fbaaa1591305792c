"""Runs programs with torch: on CUDA with Triton kernels and graphs, or on torch's CPU device.

`footprint`, `layout` and `probe` serve the planner, so neither they nor this file import torch.
"""

from typing import TYPE_CHECKING, Any

from snugllm.errors import ConfigError

if TYPE_CHECKING:
    from snugllm.backends.torch.backend import TorchBackend

__all__ = ["TorchBackend"]


def __getattr__(name: str) -> Any:
    if name != "TorchBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from snugllm.backends.torch.backend import TorchBackend
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ConfigError(
            'The torch backend needs torch. Install it with pip install "snugllm[torch]", or use '
            'device="cpu" with the native backend.'
        ) from error
    return TorchBackend
