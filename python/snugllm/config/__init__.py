"""Engine arguments and model configuration."""

from snugllm.config.compilation import CompilationConfig, CompilationMode, CUDAGraphMode
from snugllm.config.engine_args import EngineArgs
from snugllm.config.files import ModelFiles
from snugllm.config.model_config import ModelConfig, load_model_config
from snugllm.config.pooling import PoolerConfig

__all__ = [
    "CUDAGraphMode",
    "CompilationConfig",
    "CompilationMode",
    "EngineArgs",
    "ModelConfig",
    "ModelFiles",
    "PoolerConfig",
    "load_model_config",
]
