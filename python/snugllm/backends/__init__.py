"""Backends run a traced model. Each is imported only when it is chosen."""

from importlib.util import find_spec

from snugllm.backends.interface import BackendSettings, Collectives, LocalBackend
from snugllm.errors import ConfigError
from snugllm.graph.model import Model


def create_backend(
    model: Model, settings: BackendSettings, collectives: Collectives | None = None
) -> LocalBackend:
    """One rank's backend. The torch one joins its ranks through torch's default process group."""
    if settings.backend == "torch":
        # A worker under Ray may lack what the machine that made the plan has.
        if find_spec("torch") is None:
            raise ConfigError('This rank needs torch. Run pip install "snugllm[torch]" there.')
        from snugllm.backends.torch.backend import TorchBackend

        return TorchBackend(model, settings)
    from snugllm.backends.cpu import CpuBackend

    return CpuBackend(model, settings, collectives)
