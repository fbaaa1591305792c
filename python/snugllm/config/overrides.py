"""Lays `hf_overrides` over config.json, whichever version of transformers wrote that."""

from collections.abc import Mapping
from typing import Any

_TEXT_SECTIONS = ("text_config", "llm_config")
_ROPE_KEYS = ("rope_theta", "rope_parameters", "rope_scaling")
_FULL = "full_attention"
# These may lie in such an object, but are no part of the scaling that an override replaces.
_UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_QUERY_SCALING = ("llama_4_scaling_beta", "original_max_position_embeddings")


def text_sections(config: Mapping[str, Any]) -> list[str]:
    """The keys under which it keeps a text model's settings. The first is the one that counts."""
    return [key for key in _TEXT_SECTIONS if isinstance(config.get(key), dict)]


def merged(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Sections such as `text_config` are merged. Any other value is replaced whole."""
    result = dict(config)
    for key, value in overrides.items():
        section = key.endswith("_config") and key != "quantization_config"
        if section and isinstance(value, Mapping) and isinstance(config.get(key), dict):
            value = merged(config[key], value)
        result[key] = value
    return result


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Rope's settings reach the text model, under either of their spellings."""
    result = merged(config, overrides)
    name = next(iter(text_sections(config)), "")
    given = {**overrides, **_mapping(overrides, name)}
    given = {key: given[key] for key in _ROPE_KEYS if key in given}
    rope = _rope({**config, **_mapping(config, name)}, given)
    return merged(result, {name: rope} if name and rope else rope)


def _rope(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Where each kind of layer has settings of its own, those that attend to all are meant."""
    by_layer = _mapping(stored, "rope_parameters")
    is_layered = _FULL in by_layer
    old = {
        **(_mapping(by_layer, _FULL) if is_layered else by_layer),
        **_mapping(stored, "rope_scaling"),
    }
    own = {**_mapping(given, "rope_parameters"), **_mapping(given, "rope_scaling")}
    if not own and given.get("rope_scaling", True) is None:
        own = {"rope_type": "default"}
    if not given or not (old or own) or _FULL in own:
        return dict(given)
    if own.keys() & {"rope_type", "type"}:
        kept = (*_UNSCALED, *_QUERY_SCALING) if _QUERY_SCALING[0] in old else _UNSCALED
        old = {key: old[key] for key in kept if key in old}
    new = {**old, **{key: given[key] for key in given.keys() & {"rope_theta"}}, **own}
    if is_layered:
        return {**given, "rope_parameters": {**by_layer, _FULL: new}, "rope_scaling": None}
    return {**given, "rope_parameters": new if by_layer else None, "rope_scaling": new}


def _mapping(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return value if isinstance(value := config.get(key), Mapping) else {}
