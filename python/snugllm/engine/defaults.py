"""The sampling settings that apply when a request gives none."""

from __future__ import annotations

from typing import Any

from snugllm.config import EngineArgs, ModelConfig, ModelFiles
from snugllm.config.model_config import read_generation_config
from snugllm.config.spelling import did_you_mean
from snugllm.errors import ConfigError, RequestError
from snugllm.record import record
from snugllm.sampling_params import SamplingParams

_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "max_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


@record
class SamplingDefaults:
    values: dict[str, Any]
    """Arguments of `SamplingParams`: only those that the generation config sets."""
    max_tokens_cap: int | None
    """A `max_new_tokens` that the operator chose, which also caps every request to a server."""


def load_sampling_defaults(args: EngineArgs, config: ModelConfig) -> SamplingDefaults:
    chosen = dict(args.override_generation_config or {})
    for key in chosen:
        if key not in _KEYS:
            hint = did_you_mean(key, _KEYS) or f" It takes {', '.join(_KEYS)}."
            raise ConfigError(f"override_generation_config has no key {key!r}.{hint}")
    if args.generation_config not in ("auto", "vllm"):
        files = ModelFiles(args.generation_config, None, args.hf_token, args.download_dir)
        found = read_generation_config(files)
        if found is None:
            raise ConfigError(
                f"{files.name} has no generation_config.json. Set generation_config to 'auto', "
                "'vllm', or a folder that holds that file."
            )
        chosen = {**found, **chosen}
    merged = {**config.generation, **chosen} if args.generation_config == "auto" else chosen
    values = {
        "max_tokens" if key == "max_new_tokens" else key: merged[key]
        for key in _KEYS
        if merged.get(key) is not None
    }
    try:
        SamplingParams(**values)
    except RequestError as error:
        raise ConfigError(
            f"In the generation config, {error} Correct it with override_generation_config, "
            "or set generation_config='vllm' to do without the file."
        ) from None
    return SamplingDefaults(values, chosen.get("max_new_tokens"))
