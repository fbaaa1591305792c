"""Lays `hf_overrides` over config.json, whichever version of transformers wrote that."""

from collections.abc import Mapping
from typing import Any

TEXT_SECTIONS = ("text_config", "llm_config")
_ROPE_OBJECTS = ("rope_parameters", "rope_scaling")
# These may lie in such an object, but are no part of the scaling that an override replaces.
_UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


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
    name = next((key for key in TEXT_SECTIONS if isinstance(config.get(key), dict)), "")
    given = {**overrides, **_mapping(overrides, name)}
    given = {key: given[key] for key in ("rope_theta", *_ROPE_OBJECTS) if key in given}
    rope = _rope({**config, **_mapping(config, name)}, given)
    return merged(result, {name: rope} if name and rope else rope)


def _rope(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    found = {**_mapping(stored, "rope_parameters"), **_mapping(stored, "rope_scaling")}
    kept = {key: found[key] for key in _UNSCALED if key in found}
    base = {key: given[key] for key in given.keys() & {"rope_theta"}}
    is_replaced = any(key in given for key in _ROPE_OBJECTS)
    changes = dict(given)
    for key in _ROPE_OBJECTS if given else ():
        own, old = _mapping(given, key), _mapping(stored, key)
        if own:
            changes[key] = own if "full_attention" in own else {**kept, **base, **own}
        elif key in given and given[key] is not None:
            continue
        elif "full_attention" in old:
            changes[key] = {**old, "full_attention": {**_mapping(old, "full_attention"), **base}}
        elif old and not is_replaced:
            changes[key] = {**old, **base}
        elif old:
            is_superseded = key == "rope_scaling" and _mapping(given, "rope_parameters")
            changes[key] = None if is_superseded else kept | base or None
    return changes


def _mapping(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return value if isinstance(value := config.get(key), Mapping) else {}
