"""Reads a published checkpoint's quantization_config, and refuses what cannot be decoded."""

import re
from dataclasses import replace

from snugllm.config import ModelConfig
from snugllm.errors import ConfigError, ModelError
from snugllm.graph.weights import ScaleType
from snugllm.weights.schemes import awq, compressed_tensors, fp8, gptq, mxfp4
from snugllm.weights.schemes.scheme import Scheme, Settings, UnsupportedError

__all__ = ["Scheme", "read_scheme"]

_SIDE_FILES = ("quantize_config.json", "quant_config.json")
_CURE = (
    "Use a compressed-tensors, FP8, MXFP4, AWQ or GPTQ checkpoint with 4- or 8-bit weights, or "
    "the unquantized model with quantization='int4', 'int8' or 'fp8'."
)


def read_scheme(config: ModelConfig, requested: str | None) -> Scheme | None:
    """None for an unquantized checkpoint. `requested` is the `quantization` argument."""
    settings = _find_settings(config, requested)
    if settings is None:
        return None
    method = "an unnamed method"
    try:
        method = _stated_method(settings) or method
        scheme = _parse(method, settings, config)
    except UnsupportedError as error:
        detail = f", with {error}" if error.args else ""
        raise ModelError(
            f"{config.name} is quantized by {method}{detail}, which snugllm does not read. {_CURE}"
        ) from None
    except (KeyError, TypeError, AttributeError, ValueError, re.error) as error:
        raise ModelError(
            f"The quantization_config of {config.name} is malformed ({error!r}). "
            "Correct config.json or fetch it again."
        ) from error
    if scheme.storages and requested not in (None, method):
        raise ConfigError(
            f"quantization={requested!r} contradicts {config.name}, which is already quantized "
            f"by {method}. Leave quantization unset, or start from the unquantized model."
        )
    return replace(scheme, method=method)


def _find_settings(config: ModelConfig, requested: str | None) -> Settings | None:
    keys = ("quantization_config", "compression_config")
    found = [
        section[key] for section in (config.hf, config.text) for key in keys if section.get(key)
    ]
    # Early AWQ and GPTQ checkpoints keep their settings in a file of their own. The hub is asked
    # for it only on request, so that planning any other model needs no further download.
    if not found and (config.files.is_local or requested in ("awq", "gptq")):
        found = list(filter(None, map(config.files.json, _SIDE_FILES)))
    return found[0] if found else None


def _stated_method(settings: Settings) -> str | None:
    if method := settings.get("quant_method"):
        return str(method).strip().lower().replace("compressed_tensors", "compressed-tensors")
    if "config_groups" in settings:
        return "compressed-tensors"
    if "w_bit" in settings or "zero_point" in settings:
        return "awq"
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    return "gptq" if "desc_act" in settings else None


def _parse(method: str, settings: Settings, config: ModelConfig) -> Scheme:
    if method == "compressed-tensors":
        return compressed_tensors.parse(settings)
    if method == "fp8":
        return fp8.parse(settings)
    if method == "mxfp4":
        return mxfp4.parse(settings)
    if method not in ("awq", "gptq"):
        raise UnsupportedError
    # These two store scales in float16 or in the model's own type.
    stored = config.hf.get("dtype") or config.hf.get("torch_dtype")
    scale_type: ScaleType = "float16" if stored == "float16" else "float32"
    parse = awq.parse if method == "awq" else gptq.parse
    return parse(settings, scale_type)
