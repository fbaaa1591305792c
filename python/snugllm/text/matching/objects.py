"""Loosens what llguidance would refuse in an object's schema. The finished answer is checked."""

from __future__ import annotations

from typing import Any

_COUNTS = ("minProperties", "maxProperties")


def loosen_object(schema: dict[str, Any]) -> None:
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and len(patterns) > 1 and _overlap(patterns):
        either = "|".join(f"(?:{each})" for each in patterns)
        schema["patternProperties"] = {either: {"anyOf": list(patterns.values())}}
    # Where named properties are optional, it can count only to one.
    has_optional = any(it not in schema.get("required", ()) for it in schema.get("properties", ()))
    if has_optional and any(schema.get(key, 1) != 1 for key in _COUNTS):
        if schema.pop("minProperties", 0):
            schema["minProperties"] = 1
        schema.pop("maxProperties", None)


def _overlap(patterns: dict[str, Any]) -> bool:
    # Not from the package itself, which the worker leaves out.
    from llguidance._lib import LLMatcher

    keys = {"type": "object", "patternProperties": dict.fromkeys(patterns, True)}
    return "not disjoint" in LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(keys))
